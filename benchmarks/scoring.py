"""Times multiple-choice scoring against lm-eval's hf backend, from requests as text to their log-probabilities.

Each round takes other documents, and starts with an empty prefix cache. The peer gets the dtype and the batch size
that are quickest for it in a trial. The more documents a round has, the more of them share the few-shot examples.
"""

from functools import partial
from itertools import chain, cycle, islice
from typing import NamedTuple

import peers
from harness import alternate, report, timed

from tokenseam import LLM, TokenseamLM
from tokenseam.runtimes.torch.model import choose_device


class Row(NamedTuple):
    task: str
    shots: int
    documents: int
    batch_sizes: tuple[int, ...]
    trial_requests: int


ROWS = {"arc": Row("arc_easy", 0, 40, (1, 8, 32), 32), "mmlu": Row("mmlu_anatomy", 5, 40, (1, 4), 16)}


def measure(row, llm, model, args):
    count = args.documents or row.documents
    documents = cycle(peers.lm_eval_documents([row.task], row.shots, count * args.rounds, args.data)[row.task])
    rounds = {number: list(chain.from_iterable(islice(documents, count))) for number in range(1, args.rounds + 1)}

    # The peer batches requests of like length, so its trial is a run of them from the middle.
    by_length = sorted(chain.from_iterable(rounds.values()), key=lambda request: len(request.args[0]))
    trial = by_length[max(len(by_length) - row.trial_requests, 0) // 2 :][: row.trial_requests]
    sized = {
        size: partial(peers.lm_eval_hf(args.model, model, size).loglikelihood, disable_tqdm=True)
        for size in args.batch_sizes or row.batch_sizes
    }
    theirs = sized[peers.fastest("lm-eval's batch size", {size: partial(sized[size], trial) for size in sized})]
    ours = TokenseamLM(llm, progress=False).loglikelihood
    ours(trial)

    before = llm.stats
    contenders = {
        "tokenseam": peers.cold(llm, timed(lambda number: ours(rounds[number]))),
        "lm-eval hf": timed(lambda number: theirs(rounds[number])),
    }
    report(f"{row.task}, {row.shots}-shot, {count} documents", alternate(contenders, args.rounds, warm_up=False))
    computed, asked = llm.stats.computed_tokens - before.computed_tokens, llm.stats.prompt_tokens - before.prompt_tokens
    print(f"  tokenseam ran {computed:,} of the {asked:,} tokens in the requests")


def main():
    parser = peers.options(__doc__, ROWS)
    parser.add_argument("--documents", type=int, help="in each round; the default is 40")
    parser.add_argument("--batch-sizes", type=int, nargs="+", help="to try for lm-eval")
    parser.add_argument("--backend", default="auto", help="tokenseam's; with torch, the peer gets the same device")
    peers.add_data_option(parser)
    args = parser.parse_args()

    llm = LLM(args.model, args.backend, threads=args.threads)
    device = choose_device() if llm.backend == "torch" else "cpu"
    peers.describe(args.model, llm.dtype, args.threads, f"tokenseam on {llm.backend} ({device})")
    model = peers.fastest_transformers_model(args.model, args.threads, (2, 32))
    if str(device) != "cpu":
        model = peers.transformers_model(args.model, args.threads, llm.dtype).to(device)
    for name in args.rows:
        measure(ROWS[name], llm, model, args)


if __name__ == "__main__":
    main()
