"""What the engine must equal: one sequence at a time, with no cache, batch or draft."""

from tokenseam.engine.sampling import adjust, sample
from tokenseam.runtimes.logprobs import logprobs_of
from tokenseam.watcher import Verdict


def generate(model, prompt, sampling, watcher, index=0):
    verdict, rewinds = Verdict.GO_ON, 0
    while verdict is not Verdict.STOP:
        ids = prompt + watcher.token_ids
        logits = adjust(model(ids), sampling, ids, len(prompt), watcher.mask())
        token = sample(logits, sampling, (index, len(watcher.token_ids), rewinds))
        if token is None:
            break
        verdict = watcher.push(token)
        rewinds += verdict is Verdict.REWIND
    return watcher.token_ids


def logprobs(model, ids, start, top=0):
    return [logprobs_of(model(ids[:position]), [ids[position]], top)[0] for position in range(start, len(ids))]


def beam_search(model, prompt, width, max_tokens, stop_id, length_penalty=1.0):
    """The best (score, ids), by transformers' rules."""
    live, finished = [(0.0, [])], []
    for length in range(1, max_tokens + 1):
        candidates = []
        for total, ids in live:
            logits = model(prompt + ids)
            values = logprobs_of(logits, range(len(logits)), 0)
            candidates += [(total + each.value, [*ids, token]) for token, each in enumerate(values)]
        live = []
        for rank, (total, ids) in enumerate(sorted(candidates, reverse=True)[: 2 * width]):
            if ids[-1] != stop_id and length < max_tokens:
                live.append((total, ids))
            elif rank < width:
                finished.append((total / length**length_penalty, ids))
        live, finished = live[:width], sorted(finished, reverse=True)[:width]
        if not live or (len(finished) == width and live[0][0] / length**length_penalty <= finished[-1][0]):
            break
    return finished
