"""A small vocabulary, ways to drive a watcher without an engine, and fake models to drive it in every mode."""

import numpy as np
from fakes import fake_llm

from tokenseam.job import join_results
from tokenseam.params import SamplingParams
from tokenseam.text.reply import Reply
from tokenseam.text.table import TokenTable
from tokenseam.text.watch.rules import compile_rules
from tokenseam.text.watch.watcher import TextWatcher
from tokenseam.watcher import Verdict

SPECIALS = ["<eos>", "<pad>", "<call>"]
EOS, PAD, CALL = range(3)


class ToyCodec:
    """Three special tokens, the given pieces, then every byte."""

    stop_token_ids = frozenset([EOS])
    end_of_answer = None

    def __init__(self, pieces=(), dummy_space=False):
        spelled = [as_bytes(piece) for piece in [*SPECIALS, *pieces]] + [bytes([byte]) for byte in range(256)]
        tokens = list(dict.fromkeys(spelled))
        specials = frozenset(range(len(SPECIALS)))
        self.table = TokenTable(tokens, specials, specials, dummy_space)
        self._ids = {data: token for token, data in enumerate(tokens)}

    def require_stop_ids(self):
        return self.stop_token_ids

    def ids(self, *pieces):
        return [self._ids[as_bytes(piece)] for piece in pieces]

    def encode_literal(self, text):
        data, ids = text.encode(), []
        while data:
            piece = next(data[:n] for n in range(12, 0, -1) if self._ids.get(data[:n], 0) >= len(SPECIALS))
            ids.append(self._ids[piece])
            data = data[len(piece) :]
        return ids


def as_bytes(piece):
    return piece.encode() if isinstance(piece, str) else piece


def watch(codec, prompt="Say: ", reply=None, max_tokens=100, **options):
    rules = compile_rules(codec, SamplingParams(**options), codec.stop_token_ids, calls=reply and reply.calls)
    prompt_ids = codec.encode_literal(prompt) if isinstance(prompt, str) else prompt
    return TextWatcher(rules, prompt_ids, max_tokens, reply or Reply())


def allows(watcher, token):
    mask = watcher.mask()
    return mask is None or bool(token < len(mask) and mask[token])


def feed(watcher, ids):
    """Push ids that the mask must allow, up to the first verdict other than GO_ON."""
    verdict = Verdict.GO_ON
    for token in ids:
        assert allows(watcher, token), f"id {token} is masked after {watcher.token_ids}"
        if (verdict := watcher.push(token)) is not Verdict.GO_ON:
            break
    return verdict


def stream(watcher, ids):
    """The text that is taken after each id."""
    pieces = []
    for token in ids:
        verdict = feed(watcher, [token])
        pieces.append(watcher.take()[0])
        if verdict is Verdict.STOP:
            break
    return pieces


MODES = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1, "seed": 1},
    "beams": {"num_beams": 3},
    "groups": {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1},
    "draft": {"temperature": 0},
    "lookup": {"temperature": 0},
}


def llm_in(mode, codec, model):
    """The draft is the model itself, so its guesses are accepted in long runs."""
    return fake_llm(codec, model, model if mode == "draft" else None, mode == "lookup")


def generate(llm, mode, prompt, reply=None, **options):
    """The first output, and the pieces in which it was streamed."""
    params = SamplingParams(**{"max_tokens": 40, **MODES[mode], **options})
    pieces = list(llm._stream([llm._pipeline.prepare(prompt, params, reply=reply or Reply())]))
    llm._pipeline.engine.check_integrity()
    return join_results(pieces)[0].outputs[0], [piece.outputs[0] for piece in pieces]


def scripted_model(codec, prompt, scripts):
    """Writes the first of the `scripts` that it is allowed to, and then ends."""
    size, end = len(codec.table.token_bytes), min(codec.stop_token_ids)
    junk = np.linspace(-900, -800, size, dtype=np.float32)

    def logits_of(ids):
        written, logits = ids[len(prompt) :], junk.copy()
        logits[end] = -700
        for rank, script in reversed(list(enumerate(scripts))):
            if script[: len(written)] == written:
                logits[[*script, end][len(written)]] = -30 * rank
        return logits

    return logits_of


class Performance:
    """A scripted model's output. Scripts and prompt are text or ids."""

    def __init__(self, mode, codec, *scripts, prompt="Say:", reply=None, **options):
        prompt, *scripts = (
            codec.encode_literal(each) if isinstance(each, str) else each for each in (prompt, *scripts)
        )
        if mode == "lookup":
            prompt = [*prompt, *scripts[0], *prompt]
        llm = llm_in(mode, codec, scripted_model(codec, prompt, scripts))
        self.output, self.pieces = generate(llm, mode, prompt, reply, **options)
        self.stats = llm.stats
        self.ending = (self.output.text, self.output.finish_reason, self.output.stop_reason)


def spelled(codec, *pieces):
    """The id of each piece, in a real vocabulary."""
    return [codec.table.token_bytes.index(as_bytes(piece)) for piece in pieces]
