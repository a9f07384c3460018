"""What a model costs to keep and to run: the size of its weights, and how fast it generates."""

import time
from contextlib import closing

from tokenseam.checkpoint.gguf_metadata import require_gguf_file
from tokenseam.checkpoint.gguf_names import shards
from tokenseam.checkpoint.ir import MODEL_BIN
from tokenseam.checkpoint.weights import weight_paths
from tokenseam.llm import LLM
from tokenseam.params import SamplingParams
from tokenseam.runtimes.backends import IR, WEIGHTS
from tokenseam.runtimes.loading import choose_format

_MOST_TOKENS = 12
_FEWEST_STEPS = 4
_ENOUGH_SECONDS = 0.2


def size_bytes(llm: LLM) -> int:
    """Of the files that it runs from. An adapter counts as its base, into which it is merged."""
    checkpoint = llm.codec.files.model
    kind = choose_format(checkpoint, llm.backend)
    if kind == WEIGHTS:
        paths = weight_paths(checkpoint)
    else:
        paths = list(map(checkpoint.path, [MODEL_BIN] if kind == IR else shards(require_gguf_file(checkpoint))))
    return sum(path.stat().st_size for path in paths)


def tokens_per_second(llm: LLM) -> float | None:
    """Of one short output, by the step least disturbed. No id repeats, so that prompt lookup cannot flatter it."""
    most = min(_MOST_TOKENS, llm.max_model_len - 1)
    params = SamplingParams(temperature=0, max_tokens=most, ignore_eos=True, no_repeat_ngram_size=1)
    steps: list[float] = []
    with closing(llm.generate_stream([[0]], params)) as pieces:
        next(pieces)
        before = time.perf_counter()
        for piece in pieces:
            now, count = time.perf_counter(), len(piece.outputs[0].token_ids)
            steps += [(now - before) / max(count, 1)] * count
            before = now
            if len(steps) >= _FEWEST_STEPS and sum(steps) > _ENOUGH_SECONDS:
                break
    return 1 / min(steps) if steps else None
