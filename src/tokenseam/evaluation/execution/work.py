"""The model as an evaluation sees it: in this process or on workers, it takes ids and returns answers."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple, TypeAlias

from tokenseam.engine.interface import Engine
from tokenseam.llm import LLM
from tokenseam.params import SamplingParams
from tokenseam.runtimes.backends import BACKENDS
from tokenseam.text.codec import Codec

Ids: TypeAlias = "array[int]"
"""Ids in an array take four bytes each, where a list takes up to forty."""


class EncodedRequest(NamedTuple):
    """Choices to score after a context, or the options with which to continue it."""

    context: Ids
    choices: tuple[Ids, ...] = ()
    params: SamplingParams | None = None

    @property
    def size(self) -> int:
        return len(self.choices) or 1


Answer: TypeAlias = list[Any]
"""An answer as it is stored: a [log-probability, is greedy] for each choice, or [text, ids, finish reason]."""
AnswerFunction: TypeAlias = Callable[[Sequence[EncodedRequest], Callable[[int], object]], Iterator[tuple[int, Answer]]]
"""Takes work of one kind, sorted by context, and a progress callback. Yields indexes and answers as they finish."""


@dataclass(frozen=True)
class EvaluatedModel:
    codec: Codec
    facts: dict[str, Any]
    """All that decides an answer besides the weights: the backend and its versions, the dtype, window and codec."""
    answer: AnswerFunction
    vocab_size: int
    engine: Engine | None = None
    """Only where the model runs in this process, and so can give logits."""
    threads: int | None = None

    @property
    def window(self) -> int:
        return int(self.facts["max_model_len"])


def codec_facts(codec: Codec) -> dict[str, Any]:
    tokens = b"".join(len(token).to_bytes(4) + token for token in codec.table.token_bytes)
    template = codec.chat_template
    return {
        "revision": codec.files.model.commit,
        "vocabulary_sha256": hashlib.sha256(tokens).hexdigest(),
        "chat_template_sha256": template and hashlib.sha256(template.encode()).hexdigest(),
        "stop_token_ids": sorted(codec.stop_token_ids),
        "tokenseam_version": version("tokenseam"),
    }


def compact(ids: Sequence[int]) -> Ids:
    return array("I", ids)


def local_model(llm: LLM, threads: int | None = None) -> EvaluatedModel:
    packages = BACKENDS[llm.backend].packages if llm.backend in BACKENDS else ()
    facts: dict[str, Any] = {"backend": llm.backend, "dtype": llm.dtype, "max_model_len": llm.max_model_len}
    facts["backend_versions"] = {package: version(package) for package in packages}
    facts |= codec_facts(llm.codec)
    engine = llm._pipeline.engine
    local = engine if llm.backend in BACKENDS else None
    return EvaluatedModel(llm.codec, facts, partial(_answer, llm), engine.vocab_size, local, threads)


def _answer(
    llm: LLM, work: Sequence[EncodedRequest], on_progress: Callable[[int], object]
) -> Iterator[tuple[int, Answer]]:
    params = [each.params for each in work if each.params]
    if not params:
        with closing(llm.score_stream(((each.context, each.choices) for each in work), on_progress)) as finished:
            for index, scores in finished:
                yield index, [[float(score.logprob), bool(score.is_greedy)] for score in scores]
        return
    texts: dict[int, Answer] = {}
    with closing(llm.generate_stream([each.context for each in work], params)) as pieces:
        for piece in pieces:
            for output in piece.outputs:
                answer = texts.setdefault(piece.prompt_index, ["", []])
                answer[0] += output.text
                answer[1] += output.token_ids
                if output.finish_reason:
                    on_progress(1)
                    yield piece.prompt_index, [*texts.pop(piece.prompt_index), output.finish_reason]
