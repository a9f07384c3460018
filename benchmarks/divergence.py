"""Compares GGUF files with their source by KL divergence, with `tokenseam eval` and with llama.cpp's llama-perplexity.

llama-perplexity saves the source's logits once, and then runs each file against them. It scores the second half of
each chunk. tokenseam gets the very ids that it saved, with the same half as labels. Both are timed as whole commands.
llama-perplexity is spared its warm-up, its trial load to fit the memory, and text and cache that it would not use.

Both engines round a quantized model's activations to 8 bits, which is most of Q8_0's divergence. A llama.cpp that is
built with BLAS does not, for batches of 32 or more. "-ub 16" makes it, for comparing the figures but not the times.
"""

import argparse
import json
import os
import re
import shlex
import struct
import subprocess
import sys
import tempfile
import time
from array import array
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from engines import exported
from harness import alternate, report

ROWS = ["time", "memory"]
EXPORTED = ["16-bit.gguf", "q8_0.gguf", "q4_k_m.gguf", "q4_0.gguf"]
FIGURES = {
    "KL mean": r"Mean +KLD: +(\S+)",
    "median": r"Median +KLD: +(\S+)",
    "99th": r"99\.0% +KLD: +(\S+)",
    "top-1 %": r"Same top p: +(\S+)",
    "perplexity": r"Mean PPL\(Q\) +: +(\S+)",
}


class Finished(NamedTuple):
    out: str
    err: str
    seconds: float
    cpu_seconds: float
    peak_mib: float


def run(*command):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        start = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=out, stderr=err) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0), err.seek(0)
        if status:
            raise SystemExit(f"{command[0]} failed:\n{err.read()[-2000:]}")
        return Finished(out.read(), err.read(), seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def llama_perplexity(args, folder):
    """The run that saves the source's logits, and then one for each file."""
    common = [
        args.llama_perplexity,
        "-c",
        args.context,
        "-t",
        args.threads,
        "--kl-divergence-base",
        folder / "base.kld",
    ]
    common += ["--no-warmup", "-fit", "off", "-b", min(args.chunks, 4) * args.context, *shlex.split(args.program_flags)]
    saving = run(*common, "-m", args.source, "-f", folder / "start.txt", "--chunks", args.chunks)
    return [saving, *(run(*common, "-m", file, "--kl-divergence") for file in args.files)]


def saved_chunks(args, folder):
    from tokenseam import Codec

    with (folder / "base.kld").open("rb") as file:
        _, context, _, count = struct.unpack("<8siii", file.read(20))
        ids = array("i", file.read(4 * context * count)).tolist()
    # llama-perplexity puts BOS in place of each chunk's first id, where the vocabulary has one.
    bos = Codec.load(args.source).encode("")[:1]
    return [bos + ids[start + len(bos) : start + context] for start in range(0, len(ids), context)]


def tokenseam_eval(args, folder, chunks, files):
    unscored = args.context // 2 + 1
    rows = [{"input_ids": ids, "labels": [-100] * unscored + ids[unscored:]} for ids in chunks]
    (folder / "ids.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["--against", args.source, "--dataset", folder / "ids.jsonl", "--threads", args.threads, "--json"]
    return run(sys.executable, "-m", "tokenseam", "eval", *files, *options)


def print_figures(args, ours, theirs):
    results = json.loads(ours.out)
    for file, own, comparison, peer in zip(
        args.files, results["runs"][1:], results["comparisons"], theirs, strict=True
    ):
        (found,) = comparison["divergences"]
        figures = [found[f"kl_divergence{name}"] for name in ("", "_median", "_p99")]
        figures += [100 * found["top1_agreement"], own["results"]["ids"]["perplexity,none"]]
        pairs = [
            f"{name} {figure:.5g} / {float(re.search(pattern, peer.out + peer.err)[1]):.5g}"
            for figure, (name, pattern) in zip(figures, FIGURES.items(), strict=True)
        ]
        print(f"{file.name}, {found['tokens']:,} tokens, tokenseam / llama-perplexity: {', '.join(pairs)}", flush=True)


def compare_times(args, folder):
    from tokenseam import Codec

    # llama-perplexity encodes its whole file, and wants at least two chunks.
    codec = Codec.load(args.source)
    ids = codec.encode((folder / "text.txt").read_text())
    (folder / "start.txt").write_text(codec.decode(ids[: (max(args.chunks, 2) + 1) * args.context]))
    runs = {"tokenseam": [], "llama-perplexity": []}

    def contender(name, commands, round_number):
        runs[name].append(commands())
        return sum(each.seconds for each in runs[name][-1])

    def ours():
        return [tokenseam_eval(args, folder, saved_chunks(args, folder), args.files)]

    # The peer goes first, since the ids are its own.
    commands = {"llama-perplexity": partial(llama_perplexity, args, folder), "tokenseam": ours}
    seconds = alternate({name: partial(contender, name, each) for name, each in commands.items()}, args.rounds, False)
    print_figures(args, runs["tokenseam"][-1][0], runs["llama-perplexity"][-1][1:])
    work = f"{len(args.files)} files and their source, {args.chunks} × {args.context} tokens"
    report(work, {name: seconds[name] for name in runs})
    report("processor time", {name: [sum(x.cpu_seconds for x in each) for each in runs[name]] for name in runs})


def compare_memory(args, folder):
    from tokenseam import Codec

    ids, context = Codec.load(args.source).encode((folder / "text.txt").read_text()), args.context
    chunks = [ids[start : start + context] for start in range(0, len(ids) - context + 1, context)]
    if len(chunks) < 10 * args.memory_chunks:
        raise SystemExit(f"the text has only {len(chunks)} chunks: give --text a longer one")
    counts = args.memory_chunks, 10 * args.memory_chunks
    few, many = (tokenseam_eval(args, folder, chunks[:count], args.files[-1:]).peak_mib for count in counts)
    tokens = counts[1] * context
    print(f"peak memory at {tokens:,} tokens over that at a tenth: {many / few:.3f}× ({many:.0f} MiB, {few:.0f} MiB)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, nargs="?", help="the 16-bit GGUF file")
    parser.add_argument("files", type=Path, nargs="*", help="its quantizations")
    parser.add_argument("--exports", type=Path, metavar="DIR", help=f"in their place, one with {', '.join(EXPORTED)}")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--llama-perplexity", default="llama-perplexity", metavar="PATH")
    parser.add_argument("--program-flags", default="", metavar="FLAGS", help='as in --program-flags="-ub 16"')
    parser.add_argument("--text", type=Path, metavar="FILE", help="such as wiki.test.raw; the default is the manual")
    parser.add_argument("--context", type=int, default=512, help="the tokens in a chunk")
    parser.add_argument("--chunks", type=int, default=2)
    parser.add_argument("--memory-chunks", type=int, default=1, help="for memory, which also runs ten times as many")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False), help="for both")
    args = parser.parse_args()
    if args.source is None:
        args.source, *args.files = (exported(args.exports, name) for name in EXPORTED)
    if not args.files:
        parser.error("name at least one file after the source")
    pages = [args.text] if args.text else sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "text.txt").write_text("".join(page.read_text() for page in pages))
        # This compiles any kernel that is not cached yet, and brings the files into memory for both.
        tokenseam_eval(argparse.Namespace(**vars(args) | {"context": 4}), folder, [[1, 2, 3, 4]], args.files)
        if "time" in args.rows:
            compare_times(args, folder)
        if "memory" in args.rows:
            compare_memory(args, folder)


if __name__ == "__main__":
    main()
