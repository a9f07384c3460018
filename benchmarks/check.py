"""A whole `tokenseam check` in the base install, against only importing transformers and loading AutoTokenizer.

    python benchmarks/check.py [MODEL ...] [--rounds N]

Each run is a new process, timed from start to exit. The check's cannot import transformers or openvino-tokenizers, as
in the base install. The warm-up round fills the Hub's cache, and the reported ones stay offline.
"""

import os
import subprocess
import sys

from harness import alternate, models_and_rounds, report, timed

BASE_INSTALL = "sys.modules.update(dict.fromkeys(['transformers', 'torch', 'openvino_tokenizers']))"
SCRIPTS = {
    "tokenseam check": f"{BASE_INSTALL}; from tokenseam.cli import main; main(['check', sys.argv[1]])",
    "AutoTokenizer": "import transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1]); print('loaded')",
}


def in_new_process(script, model):
    def work(round_number):
        # Without cached bytecode, the peer's far larger imports would be compiled in every round.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | ({"HF_HUB_OFFLINE": "1"} if round_number else {})
        command = [sys.executable, "-c", f"import sys; {script}", model]
        # A check that finds an error exits with 1, so its report is what shows that it ran.
        if not subprocess.run(command, env=environment, stdout=subprocess.PIPE).stdout:
            raise SystemExit(f"a run on {model} failed")

    return timed(work)


def main():
    models, rounds = models_and_rounds(__doc__)
    for model in models:
        contenders = {name: in_new_process(script, model) for name, script in SCRIPTS.items()}
        report(f"check {model}", alternate(contenders, rounds))


if __name__ == "__main__":
    main()
