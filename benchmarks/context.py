"""Times the prefill of a long context, and decode steps at its end, against our own openvino backend.

Each backend reads the context once. They take turns piece by piece, and the prefix cache holds what came before.
"""

import random
import time
from functools import partial

import engines
import peers
from harness import alternate, report

from tokenseam import SamplingParams

PIECE = 500


def stream_times(llm, prompt, cached, tokens):
    """The seconds until the first token, and those of each later step."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    before, start, ends = llm.stats, time.perf_counter(), {}
    for _ in llm.generate_stream(prompt, params):
        ends.setdefault(llm.stats.generated_tokens, time.perf_counter())
    ends.pop(before.generated_tokens, None)
    if (found := llm.stats.cached_tokens - before.cached_tokens) != cached:
        raise SystemExit(f"{llm.backend} had {found} tokens in its cache, not {cached}, so the times do not compare")
    first, last = min(ends), max(ends)
    return ends[first] - start, (ends[last] - ends[first]) / max(last - first, 1)


def prefill_piece(llm, context, number):
    return stream_times(llm, context[: number * PIECE], (number - 1) * PIECE, 1)[0]


def decode_step(llm, context, steps, number):
    # Each round parts from the context with an id of its own.
    return stream_times(llm, [*context, 100 + number], len(context), steps + 1)[1]


def main():
    parser = peers.options(__doc__, ["prefill", "decode"])
    parser.set_defaults(rounds=30)
    parser.add_argument("--tokens", type=int, default=8000, help="of context")
    parser.add_argument("--steps", type=int, default=4, help="in each round of decoding")
    parser.add_argument("--weights", choices=engines.WEIGHTS, default="16-bit")
    args = parser.parse_args()
    load = partial(engines.load_llm, args.model, args.weights, args.threads, args.tokens + 512)
    llms = {backend: load(backend) for backend in ("native", "openvino")}
    context = random.Random(0).choices(range(1000, 30_000), k=args.tokens)
    for llm in llms.values():
        print(f"{args.model}, {args.threads} threads, {llm.backend} in {llm.dtype}", flush=True)
        engines.ours(llm)([context[:PIECE]], 2)
        llm.reset_prefix_cache()

    pieces = -(-args.tokens // PIECE)
    costs = alternate({name: partial(prefill_piece, llm, context) for name, llm in llms.items()}, pieces, warm_up=False)
    if "prefill" in args.rows:
        ours, theirs = map(sum, costs.values())
        ratios = " ".join(f"{other / mine:.2f}" for mine, other in zip(*costs.values(), strict=True))
        print(f"prefill of {args.tokens:,}: {theirs / ours:.2f}×; native {ours:.4g} s, openvino {theirs:.4g} s")
        print(f"  each piece of {PIECE}: {ratios}", flush=True)
    if "decode" in args.rows:
        contenders = {name: partial(decode_step, llm, context, args.steps) for name, llm in llms.items()}
        report(f"a step after {args.tokens:,} tokens", alternate(contenders, args.rounds))


if __name__ == "__main__":
    main()
