"""The ids of a data set's rows, to learn from or to generate from."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise

from tokenseam.dataset.rows import Row
from tokenseam.errors import TokenseamError
from tokenseam.text.codec import Codec
from tokenseam.text.examples import IGNORED, TrainingExample


def examples_of(codec: Codec, row: Row) -> list[TrainingExample]:
    """The first id of an example is never learned, as nothing comes before it."""
    with _at(row):
        if row.input_ids is not None and row.labels is not None:
            ids, labels = _known(codec, row.input_ids), row.labels
            bounds = pairwise(accumulate(row.lengths or [len(ids)], initial=0))
            return [
                {"input_ids": ids[start:end], "labels": [IGNORED, *labels[start + 1 : end]]} for start, end in bounds
            ]
        if row.messages is not None:
            return codec.encode_training_chat(row.messages, row.tools, template_kwargs=row.template_kwargs)
        if row.text is not None:
            return [codec.encode_training_text(row.text)]
        if row.prompt is None or row.completion is None:
            raise TokenseamError("the prompt has nothing to learn: add a completion")
        return [codec.encode_training_text(row.completion, row.prompt)]


def prompt_ids(codec: Codec, row: Row) -> list[int]:
    with _at(row):
        if row.messages is not None:
            return codec.encode_chat(row.messages, row.tools, template_kwargs=row.template_kwargs)
        if row.input_ids is not None:
            return _known(codec, row.input_ids)
        return codec.encode(row.prompt or row.text or "")


def _known(codec: Codec, ids: list[int]) -> list[int]:
    if (largest := max(ids)) >= (size := len(codec.table.token_bytes)):
        raise TokenseamError(
            f"the id {largest} is beyond this model's {size:,} tokens: tokenize the row for this model"
        )
    return ids


@contextmanager
def _at(row: Row) -> Iterator[None]:
    try:
        yield
    except TokenseamError as error:
        raise TokenseamError(f"{row.place}: {error}") from error
