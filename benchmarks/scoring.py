"""Times multiple-choice scoring against lm-eval's fastest backend, from requests as text to their log-probabilities.

Each round takes other documents, and starts with an empty prefix cache. For each task, a trial picks lm-eval's backend
and batch size. The more documents a round has, the more of them share the few-shot examples.

With `--against openvino`, the native backend is timed against our own openvino backend in 16 bits instead.
"""

import json
import statistics
import sys
import tempfile
from functools import partial
from itertools import chain, cycle, islice
from typing import NamedTuple

import engines
import hardware
import peers
from harness import alternate, report, timed
from lm_eval_peer import Peer

from tokenseam import LLM, TokenseamLM


class Row(NamedTuple):
    task: str
    shots: int
    documents: int
    batch_sizes: tuple[int, ...]
    trial_documents: int


ROWS = {
    "arc": Row("arc_easy", 0, 40, (8, 32), 8),
    "arc-5": Row("arc_challenge", 5, 8, (1, 4), 1),
    "mmlu": Row("mmlu_anatomy", 0, 40, (1, 8), 8),
    "mmlu-5": Row("mmlu_anatomy", 5, 40, (1, 4), 4),
}


def start_peers(args, dtype, device, config_file):
    start = partial(Peer, threads=args.threads, pretrained=args.model)
    started = {"hf": start(sys.executable, "hf", dtype=dtype, device=str(device))}
    if args.optimum_python:
        settings = engines.genai_settings("16-bit", args.threads)
        json.dump(settings, config_file, default=lambda each: each.get_type_name())
        config_file.flush()
        folder = str(engines.ir_folder(args.exports))
        started["openvino"] = start(args.optimum_python, "openvino", pretrained=folder, ov_config=config_file.name)
    if args.vllm_python:
        options = {"dtype": dtype, "batch_size": "auto", "max_model_len": 2048, "enforce_eager": True}
        started["vllm"] = start(args.vllm_python, "vllm", **options)
    return started


def quickest_peer(started, row, documents):
    """Its name, and its seconds as a function of the requests."""
    # lm-eval batches requests of like length, so the trial is a run of documents from the middle.
    by_length = sorted(documents, key=lambda requests: len(requests[0].args[0]))
    trial = list(chain(*by_length[max(len(by_length) - row.trial_documents, 0) // 2 :][: row.trial_documents]))
    seconds = {}
    for backend, peer in started.items():
        peer.seconds(trial[:1], None)
        for size in [None] if backend == "vllm" else row.batch_sizes:
            name = f"lm-eval {backend}" + f" in batches of {size}" * bool(size)
            seconds[name, partial(peer.seconds, batch_size=size)] = peer.seconds(trial, size)
    print(f"trial: {', '.join(f'{name} {value:.3g} s' for (name, _), value in seconds.items())}", flush=True)
    return min(seconds, key=seconds.get)


def requests_by_round(row, args):
    """The documents in a round, all documents, and each round's requests."""
    count = args.documents or row.documents
    documents = peers.lm_eval_documents([row.task], row.shots, count * args.rounds, args.data)[row.task]
    endless = cycle(documents)
    return count, documents, {number: list(chain(*islice(endless, count))) for number in range(1, args.rounds + 1)}


def against_own_backend(args):
    load = partial(engines.plain_llm, args.model, threads=args.threads)
    ours, peer = {f"native {weights}": load("native", weights) for weights in args.weights}, f"{args.against} 16-bit"
    llms = ours | {peer: engines.settled(load(args.against))}
    print(f"{args.model}, {args.threads} threads. {', '.join(f'{name} in {llm.dtype}' for name, llm in llms.items())}")
    for row in (ROWS[name] for name in args.rows):
        count, documents, rounds = requests_by_round(row, args)
        contenders = {}
        for name, llm in llms.items():
            score = TokenseamLM(llm, progress=False).loglikelihood
            score(documents[0])
            contenders[name] = peers.cold(llm, timed(lambda number, score=score, rounds=rounds: score(rounds[number])))
        costs = alternate(contenders, args.rounds, warm_up=False)
        for name in ours:
            report(f"{row.task}, {row.shots}-shot, {count} documents", {name: costs[name], peer: costs[peer]})


def measure(row, llm, started, limits, args):
    count, documents, rounds = requests_by_round(row, args)
    name, theirs = quickest_peer(started, row, documents)
    ours = TokenseamLM(llm, progress=False).loglikelihood
    ours(documents[0])

    before = llm.stats
    contenders = {
        "tokenseam": peers.cold(llm, timed(lambda number: ours(rounds[number]))),
        name: lambda number: theirs(rounds[number]),
    }
    costs = alternate(contenders, args.rounds, warm_up=False)
    report(f"{row.task}, {row.shots}-shot, {count} documents", costs)
    computed, asked = llm.stats.computed_tokens - before.computed_tokens, llm.stats.prompt_tokens - before.prompt_tokens
    print(f"  tokenseam ran {computed:,} of the {asked:,} tokens in the requests")
    if limits:
        # The layers' matrices alone: attention and the head would raise the share.
        shape = engines.shape_of(args.model)
        flops = 2 * computed * (shape.parameters - shape.hidden_size * shape.vocab_size)
        share = flops / limits.flops / (args.rounds * statistics.mean(costs["tokenseam"]))
        print(f"  at {share:.0%} of the machine's arithmetic peak", flush=True)


def against_lm_eval(args):
    from tokenseam.runtimes.torch.model import choose_device

    llm = engines.settled(LLM(args.model, args.backend, threads=args.threads))
    device = str(choose_device()) if llm.backend == "torch" else "cpu"
    peers.describe(args.model, llm.dtype, args.threads, f"tokenseam on {llm.backend} ({device})")
    dtype, limits = llm.dtype, None
    if device == "cpu":
        dtype = str(peers.fastest_transformers_model(args.model, args.threads, (2, 32)).dtype).removeprefix("torch.")
        limits = hardware.measure(args.threads, llm.dtype)
        print(f"The machine's limits: {limits}")
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config_file:
        started = start_peers(args, dtype, device, config_file)
        for peer in started.values():
            peer.seconds([], None)
        for name in args.rows:
            measure(ROWS[name], llm, started, limits, args)
        for peer in started.values():
            peer.close()


def main():
    parser = peers.options(__doc__, ROWS, exported=True)
    parser.add_argument("--documents", type=int, help="in each round; the default is 8 for arc-5, and else 40")
    parser.add_argument("--backend", default="auto", help="tokenseam's; with torch, the peer gets the same device")
    parser.add_argument("--optimum-python", help="one with lm-eval and optimum-intel, to try the openvino backend")
    parser.add_argument("--vllm-python", help="one with lm-eval and vLLM, to try the vllm backend")
    parser.add_argument("--against", choices=["openvino"], help="time native against this backend, and not lm-eval")
    parser.add_argument(
        "--weights", nargs="+", choices=engines.WEIGHTS, default=list(engines.WEIGHTS), help="native's, with --against"
    )
    peers.add_data_option(parser)
    args = parser.parse_args()
    (against_own_backend if args.against else against_lm_eval)(args)


if __name__ == "__main__":
    main()
