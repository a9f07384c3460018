"""The sentences and figures that the table and the page share."""

import json
from collections.abc import Iterator

from tokenseam.evaluation.comparison import Change, Comparison, RequestToken
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import Interval, ModelRun
from tokenseam.text.eval_prompts import Deviation

SEPARATE = (
    "Results marked SEPARATE encode each context and continuation apart, a known fault, on purpose. "
    "They are not the model's scores."
)
_CAUSES = {
    Deviation.MERGED_SEAM: "one token spans the seam between context and continuation",
    Deviation.BOS: "BOS is where the model was trained to find it",
    Deviation.CONTROL_TEXT: "content that spells a control token stays text",
    Deviation.LEADING_SPACE: "an output keeps its leading space",
    Deviation.AUTO_TOKENIZER: "AutoTokenizer gives other ids than the model's vocabulary file",
}
_MOST_TASKS_NAMED = 5


def heading(evaluation: Evaluation) -> str:
    first, last = (run.results["config"] for run in (evaluation.runs[0], evaluation.runs[-1]))
    return str(last["model"]) + ("" if first["model"] == last["model"] else f" against {first['model']}")


def conditions(run: ModelRun) -> list[str]:
    config = run.results["config"]
    limit = config["limit"]
    share = limit and (f"{limit * 100:g}%" if limit < 1 else limit)
    said = {
        f"limited to {share} of each task's documents": limit,
        f"as chats dated {config['template_date']}": config["apply_chat_template"],
        "with a system instruction": config["system_instruction"],
    }
    return [text for text, applies in said.items() if applies]


def has_separate(evaluation: Evaluation) -> bool:
    return any(run.results["config"]["pair_encoding"] != "joint" for run in evaluation.runs)


def request_notes(run: ModelRun) -> Iterator[str]:
    requests = run.results["requests"]
    total = sum(counts["total"] for counts in requests.values())

    def counted(name: str) -> tuple[int, str]:
        found = {task: counts[name] for task, counts in requests.items() if counts.get(name)}
        named = [f"{task} {count:,}" for task, count in found.items()]
        where = f"in {len(named)} tasks" if len(named) > _MOST_TASKS_NAMED else ", ".join(named)
        return sum(found.values()), f" ({where})" if found else ""

    cut, where = counted("cut")
    window = run.results["config"]["max_model_len"]
    yield f"{cut:,} of {total:,} requests were cut to fit the window of {window} tokens{where}."
    for cause, reason in _CAUSES.items():
        count, where = counted(cause)
        if count:
            yield f"{count:,} differ from lm-eval's on purpose, as {reason}{where}."
    if any(counts.get(Deviation.AUTO_TOKENIZER, 0) is None for counts in requests.values()):
        yield "Those that AutoTokenizer would split otherwise are not counted: that needs transformers to load it."
    if reused := counted("reused")[0]:
        yield f"{reused:,} answers were kept from an earlier run."


def ids_note(comparison: Comparison) -> str:
    vocabulary = "" if comparison.same_vocabulary else " The vocabularies differ."
    if not (first := comparison.first_difference):
        return f"The ids were identical to the baseline's in all {comparison.requests:,} requests.{vocabulary}"
    only_the_cut = bool(first.token and first.baseline and first.token.id == first.baseline.id)
    return (
        f"The ids differ from the baseline's in {comparison.requests_with_other_ids:,} of {comparison.requests:,} "
        f"requests.{vocabulary} The first is in {first.task}, document {first.doc_id}, at token {first.position}, "
        f"after {_quoted(first.after)}: {_token(first.token, only_the_cut)} where the baseline has "
        f"{_token(first.baseline, only_the_cut)}."
    )


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign}.4f}" if abs(value) < 1e5 else f"{value:{sign}.4g}"


def span(interval: Interval | None, sign: str = "") -> str:
    return " to ".join(number(end, sign) for end in interval) if interval else ""


def flipped(change: Change) -> str:
    return "" if change.lost is None else f"{change.lost} lost, {change.gained} gained"


def gap(change: Change) -> str:
    return "" if change.logprob_gap is None else f"{change.logprob_gap:.3g}"


def _token(token: RequestToken | None, with_part: bool) -> str:
    if token is None:
        return "nothing more"
    part = (" scored" if token.is_scored else " as context") if with_part else ""
    return f"{token.id} {_quoted(token.text)}{part}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
