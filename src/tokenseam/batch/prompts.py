"""Turns a data set's row into a job for the engine."""

from dataclasses import dataclass, replace
from datetime import date
from typing import NamedTuple

from tokenseam.batch.reply_file import digest
from tokenseam.dataset.rows import Row
from tokenseam.errors import TokenseamError
from tokenseam.job import Job
from tokenseam.params import SamplingParams
from tokenseam.pipeline import Pipeline
from tokenseam.reply_fields import ReplyFields
from tokenseam.text.examples import learned_spans


class RowJob(NamedTuple):
    job: Job
    reply_fields: ReplyFields | None
    seed: int | None


@dataclass(frozen=True)
class RowOptions:
    params: SamplingParams
    as_chat: bool
    """Whether a plain prompt is a user's message."""
    system: str | None
    """For the chats that have no system message."""
    today: date


def prepare_row(pipeline: Pipeline, row: Row, number: int, options: RowOptions) -> RowJob:
    """A row that ends with an answer, as one for training does, is answered afresh."""
    row = row.without_answer()
    params = replace(options.params, seed=_row_seed(options.params.seed, number))
    text = row.text if row.prompt is None else row.prompt
    messages = [{"role": "user", "content": text}] if options.as_chat and text is not None else row.messages
    if messages is not None:
        if options.system is not None and not any(each["role"] in ("system", "developer") for each in messages):
            messages = [{"role": "system", "content": options.system}, *messages]
        variables = {"now": options.today, **(row.template_kwargs or {})}
        chat = {"messages": messages, "tools": row.tools, "continue_final_message": False, "template_kwargs": variables}
        return RowJob(*pipeline.prepare_chat(chat, params, number), params.seed)
    if text is not None:
        if options.system is not None:
            raise TokenseamError("--system is a chat message, and this row is no chat: add --chat")
        ids = pipeline.encode(text)
    elif options.as_chat or options.system is not None:
        raise TokenseamError("this row holds ids, which run as they are: leave --chat and --system out")
    elif len(row.lengths or ()) > 1:
        raise TokenseamError("this row packs several examples: give each a row of its own")
    else:
        # Ids that are learned from the very start are a plain text, not a prompt and its answer.
        answers = [start for start, _ in learned_spans(row.labels or []) if start > 1]
        ids = (row.input_ids or [])[: max(answers, default=None)]
    return RowJob(pipeline.prepare(ids, params, number), None, params.seed)


def _row_seed(seed: int | None, number: int) -> int | None:
    """With one seed for all, equal prompts would get equal replies. It has 31 bits, which every server takes."""
    return None if seed is None else int(digest([seed, number]), 16) % 2**31
