"""Generated replies as the page shows them, each with why it ended."""

from typing import Any, NamedTuple

from tokenseam.evaluation.scores import ModelRun, Sample

EXAMPLES = 3
_PROMPT_CHARACTERS = 600
_REPLY_CHARACTERS = 1200


class ShownReply(NamedTuple):
    text: str
    answer: str | None
    """What the task's filter took from the text, if that is not the text itself."""
    finish_reason: str | None
    """None in a folder from a release that did not record it."""


class Example(NamedTuple):
    doc_id: int
    prompt: str
    reply: ShownReply
    expected: str


class TaskReplies(NamedTuple):
    """How one run's replies to one task ended."""

    task: str
    total: int
    cut: int
    examples: list[Example]


def reply_in(sample: Sample) -> ShownReply | None:
    """The sample's first reply. None if it only scored text."""
    for at, responses in enumerate(sample.get("resps", ())):
        if isinstance(text := responses[0], str):
            answer = _as_text(sample["filtered_resps"][at])
            reason = next(iter(sample.get("finish_reasons", ())), None)
            return ShownReply(_shortened(text), None if answer.strip() == text.strip() else _shortened(answer), reason)
    return None


def task_replies(run: ModelRun) -> list[TaskReplies]:
    """For each task that generated, with examples that begin with the replies that were cut."""
    found = []
    for task, counts in run.results["requests"].items():
        if counts.get("generated"):
            # A document has one sample for each filter, all with the same reply.
            samples = {sample["doc_id"]: sample for sample in reversed(run.samples.get(task, ()))}
            ranked = sorted(samples.values(), key=lambda s: ("length" not in s.get("finish_reasons", ()), s["doc_id"]))
            examples = [
                Example(sample["doc_id"], prompt_end(sample["arguments"][0][0]), reply, expected_text(sample))
                for sample in ranked[:EXAMPLES]
                if (reply := reply_in(sample))
            ]
            found.append(TaskReplies(task, counts["generated"], counts["hit_max_tokens"], examples))
    return found


def expected_text(sample: Sample) -> str:
    return _shortened(_as_text(sample["target"]))


def prompt_end(text: str) -> str:
    """A long prompt is mostly examples, and its question comes last."""
    return text if len(text) <= _PROMPT_CHARACTERS else f"…{text[-_PROMPT_CHARACTERS:]}"


def _as_text(value: Any) -> str:
    return " | ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _shortened(text: str) -> str:
    """Both ends are kept, since a reply's answer is often its last line."""
    if len(text) <= _REPLY_CHARACTERS + 100:
        return text
    half = _REPLY_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
