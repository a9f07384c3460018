"""The time to a first encoding: `Codec.load` against importing transformers and loading AutoTokenizer.

    python benchmarks/text.py [MODEL ...] [--rounds N]

Each run is a new process, timed from before its first import. The warm-up round fills the Hub's cache, and the
reported ones stay offline.
"""

import os
import subprocess
import sys

from harness import alternate, models_and_rounds, report

LOADERS = {
    "tokenseam": "from tokenseam import Codec; Codec.load(sys.argv[1]).encode('Hello')",
    "transformers": "import transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1]).encode('Hello')",
}


def in_new_process(loader, model):
    script = f"import sys, time; start = time.perf_counter(); {loader}; print(time.perf_counter() - start)"

    def contender(round_number):
        # Without cached bytecode, the peer's far larger imports would be compiled in every round.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | ({"HF_HUB_OFFLINE": "1"} if round_number else {})
        return float(subprocess.check_output([sys.executable, "-c", script, model], env=environment))

    return contender


def main():
    models, rounds = models_and_rounds(__doc__)
    for model in models:
        contenders = {name: in_new_process(loader, model) for name, loader in LOADERS.items()}
        report(f"load {model}", alternate(contenders, rounds))


if __name__ == "__main__":
    main()
