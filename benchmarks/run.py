"""Prints the hardware and the versions, then runs all benchmarks or the named ones, each in a process of its own.

Each runs at its default size here. For other sizes run the script itself, which has --help.
"""

import argparse
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import distributions
from pathlib import Path

import peers
import psutil

# Each benchmark, and the options of this script that it takes.
BENCHMARKS = {
    "score_parity": ["data"],
    "scoring": ["data", "exports", "optimum-python"],
    "evaluation": ["data"],
    "pair_encoding": ["data"],
    "generation": ["exports"],
    "startup": ["exports"],
    "footprint": ["exports"],
    "decoding": ["exports"],
    "context": [],
    "sharing": [],
    "quantization": ["data"],
    "divergence": ["exports", "llama-perplexity"],
    "ban_leaks": [],
    "text": [],
    "check": [],
    "streaming": [],
    "server_load": [],
    "server_throughput": [],
    "repeatability": ["exports", "llama-server"],
    "agent_chat": ["exports", "llama-server"],
}
PACKAGES = [
    "tokenseam",
    "llvmlite",
    "openvino",
    "openvino-genai",
    "torch",
    "transformers",
    "lm-eval",
    "llama-cpp-python",
]


def print_machine():
    import openvino

    core = openvino.Core()
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    print(
        f"{core.get_property('CPU', 'FULL_DEVICE_NAME').strip()}, {psutil.cpu_count(logical=False)} cores, "
        f"{'with' if has_bfloat16 else 'no'} bfloat16 arithmetic, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()} {platform.machine()}, load {psutil.getloadavg()[0]:.1f}"
    )
    installed = {re.sub(r"[_.]", "-", each.name.lower()): each.version for each in distributions()}
    versions = ", ".join(f"{name} {installed.get(name, 'missing')}" for name in PACKAGES)
    print(f"Python {platform.python_version()}, {versions}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--exports", type=Path, metavar="DIR", help=peers.EXPORTS)
    parser.add_argument("--optimum-python", help="as for scoring.py")
    parser.add_argument("--llama-server", metavar="PATH", help="as for agent_chat.py")
    parser.add_argument("--llama-perplexity", metavar="PATH", help="as for divergence.py")
    peers.add_data_option(parser)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}: choose from {', '.join(BENCHMARKS)}")
    names = args.names or list(BENCHMARKS)
    need_exports = {"generation", "startup", "decoding", "divergence", "repeatability", "agent_chat"}
    if args.exports is None and need_exports & set(names):
        parser.error(f"--exports is needed: {peers.EXPORTS}")

    print_machine()
    failed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        given = {option: getattr(args, option.replace("-", "_")) for option in BENCHMARKS[name]}
        options = [f"--{option}={value}" for option, value in given.items() if value]
        start = time.perf_counter()
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *options]).returncode:
            failed.append(name)
        print(f"({time.perf_counter() - start:.0f} s)", flush=True)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
