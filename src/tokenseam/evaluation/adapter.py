"""Answers lm-eval's three kinds of request with an `LLM`. Each kind is handed to the engine in one call."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from tokenseam.errors import TokenseamError
from tokenseam.llm import LLM
from tokenseam.params import SamplingParams

# The generation_kwargs that mean the same to transformers and to SamplingParams.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_DECODING = ("repetition_penalty", "no_repeat_ngram_size", "num_beams", "length_penalty")


class Adapter(LM):  # type: ignore[misc]
    def __init__(self, llm: LLM, progress: bool = True) -> None:
        super().__init__()
        self._llm = llm
        self._progress = progress
        self.requests: Counter[str] = Counter()
        """How many requests each task has made."""
        self.cut_requests: Counter[str] = Counter()
        """How many of them lost the start of their context to fit the window."""

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        # Only one document's choices share a cut, so that no score depends on which other documents are run.
        questions = [
            (context, [request.args[1] for request in choices])
            for (_, _, context), choices in groupby(requests, lambda each: (each.task_name, each.doc_id, each.args[0]))
        ]
        with self._bar("Scoring", len(requests)) as bar:
            scores = [score for choices in self._llm.score_choices(questions, bar.update) for score in choices]
        for request, score in zip(requests, scores, strict=True):
            self._count(request, cut=score.dropped_tokens > 0)
        return [(score.logprob, score.is_greedy) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        codec = self._llm.codec
        documents = []
        for request in requests:
            start, ids = codec.encode_pair("", request.args[0])
            bos = start if codec.encode("")[:1] == start else []
            documents.append(list(rolling_windows(start, ids, self._llm.max_model_len, bos)))
            self._count(request, cut=False)
        pairs = [pair for windows in documents for pair in windows]
        with self._bar("Scoring windows", len(pairs)) as bar:
            scores = iter(self._llm.score(pairs, bar.update) if pairs else ())
        return [sum(score.logprob for score in islice(scores, len(windows))) for windows in documents]

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        params = [_params(request.args[1], DEFAULT_OTHER_SEED + number) for number, request in enumerate(requests)]
        prompts = [self._prompt(request, each.max_tokens or 0) for request, each in zip(requests, params, strict=True)]
        texts = [""] * len(requests)
        with self._bar("Generating", len(requests)) as bar:
            for piece in self._llm.generate_stream(prompts, params):
                for output in piece.outputs:
                    texts[piece.prompt_index] += output.text
                    bar.update(output.finish_reason is not None)
        return texts

    def _prompt(self, request: Instance, max_tokens: int) -> list[int]:
        codec, window = self._llm.codec, self._llm.max_model_len
        if max_tokens >= window:
            raise TokenseamError(
                f"{request.task_name} generates up to {max_tokens} tokens, which leaves no room for a prompt in the "
                f"window of {window}: raise --max-model-len, or use a model with a longer window"
            )
        ids = codec.encode(request.args[0])
        # A scored continuation's last token takes no place in the window, and a generated one does.
        fitted = codec.fit_choices(ids, [range(max_tokens + 1)], window)
        self._count(request, cut=len(fitted) < len(ids))
        return fitted

    def _count(self, request: Instance, cut: bool) -> None:
        self.requests[request.task_name] += 1
        self.cut_requests[request.task_name] += cut

    def _bar(self, work: str, total: int) -> Any:
        return tqdm(desc=work, total=total, disable=not self._progress, mininterval=0.2 if sys.stderr.isatty() else 30)


def rolling_windows(
    start: list[int], ids: list[int], window: int, bos: list[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """(context, continuation) pairs that score each id once: lm-eval's windows, except that each begins with `bos`."""
    if ids:
        yield start, ids[:window]
    step = window - len(bos)
    for first in range(window, len(ids), step):
        end = min(first + step, len(ids))
        yield bos + ids[end - step - 1 : first], ids[first:end]


def _params(generation_kwargs: Mapping[str, Any], seed: int) -> SamplingParams:
    given = dict(normalize_gen_kwargs(dict(generation_kwargs)))
    if unknown := given.keys() - {"until", "max_gen_toks", "do_sample", *_SAMPLING, *_DECODING}:
        raise TokenseamError(
            f"the task sets {', '.join(sorted(unknown))} in generation_kwargs, which is not supported: "
            "run a copy of the task's YAML without it"
        )
    names = _DECODING + _SAMPLING if given["do_sample"] else _DECODING
    options: dict[str, Any] = {"temperature": 0.0} | {name: given[name] for name in names if name in given}
    stop = [text for text in given["until"] if text]
    return SamplingParams(max_tokens=given["max_gen_toks"], stop=stop, seed=seed, **options)
