"""One of lm-eval's backends in a process of its own, since some need an environment of their own.

`Peer` starts this file with that environment's Python, and sends it the requests to time.
"""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

QUIET = {"OPENVINO_TELEMETRY_OPTOUT": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
# tokenseam lowers it, which a peer should not inherit.
ONEDNN_DEFAULT = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "1024"}


class Peer:
    def __init__(self, python, backend, threads, **arguments):
        self._process = subprocess.Popen(
            [python, __file__, backend, json.dumps(arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | QUIET | ONEDNN_DEFAULT | {"OMP_NUM_THREADS": str(threads)},
        )

    def seconds(self, requests, batch_size):
        print(json.dumps([[request.args for request in requests], batch_size]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit("lm-eval failed, for the reason above")
        return float(reply)

    def close(self):
        self._process.communicate()


def main():
    # Libraries print to standard output too, so the replies get a copy of it, and they get standard error.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import lm_eval.models  # noqa: F401  It registers the backends.
    from lm_eval.api.registry import get_model

    model = get_model(sys.argv[1])(**json.loads(sys.argv[2]))
    for line in sys.stdin:
        pairs, batch_size = json.loads(line)
        if batch_size:
            model.batch_size_per_gpu = batch_size
        requests = [SimpleNamespace(args=tuple(pair)) for pair in pairs]
        start = time.perf_counter()
        model.loglikelihood(requests, disable_tqdm=True)
        print(time.perf_counter() - start, file=replies, flush=True)


if __name__ == "__main__":
    main()
