"""An evaluation's results as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import count
from typing import Any

from tokenseam.evaluation.comparison import Comparison, Flip
from tokenseam.evaluation.intervals import Interval, Z, is_binary, proportion_interval
from tokenseam.evaluation.report import formatting
from tokenseam.evaluation.report.formatting import number
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import Measure, ModelRun, Sample

MAX_FLIPS = 200
_PROMPT_CHARACTERS = 600
_COLOURS = 6
_FACTS = {
    "model": "model",
    "revision": "revision",
    "backend": "backend",
    "dtype": "dtype",
    "pair_encoding": "pair encoding",
    "vocabulary_sha256": "vocabulary",
    "chat_template_sha256": "chat template",
}


class _Html(str):
    """Markup. Any other string is text, and is escaped."""


def _tag(name: str, *children: str | Iterable[str], **attributes: object) -> _Html:
    flat = [each for child in children for each in ([child] if isinstance(child, str) else child)]
    written = "".join(
        f' {key.strip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    inside = "".join(each if isinstance(each, _Html) else escape(each) for each in flat)
    return _Html(f"<{name}{written}>{inside}</{name}>")


def as_html(evaluation: Evaluation) -> str:
    baseline, title = evaluation.runs[0], formatting.heading(evaluation)
    parts = [at for at, measure in enumerate(baseline.measures) if measure.is_part]
    wholes = [at for at, measure in enumerate(baseline.measures) if not measure.is_part]
    body = [
        _tag("h1", title),
        _tag("p", ", ".join(["Evaluated by tokenseam", *formatting.conditions(baseline)]), ".", class_="quiet"),
        *([_tag("p", formatting.SEPARATE, class_="alarm")] if formatting.has_separate(evaluation) else []),
        _tag("h2", "Scores"),
        _scores(evaluation, wholes),
        _tag("p", "Bars are 95% intervals. Those of differences are paired by document.", class_="quiet")
        if evaluation.comparisons
        else _tag("p", "Bars are 95% intervals.", class_="quiet"),
        *([_tag("details", _tag("summary", "The groups' members"), _scores(evaluation, parts))] if parts else []),
        _tag("h2", "What was run"),
        _tag("div", map(_run, evaluation.runs, [None, *evaluation.comparisons], count()), class_="runs"),
    ]
    for run, comparison in zip(evaluation.runs[1:], evaluation.comparisons, strict=True):
        body += _flips(baseline, run, comparison)
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    head = _Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    )
    page = _tag(
        "html", _tag("head", head, _tag("title", title), _tag("style", _Html(style))), _tag("body", body), lang="en"
    )
    return f"<!doctype html>\n{page}\n"


def _scores(evaluation: Evaluation, shown: Sequence[int]) -> _Html:
    heads = [_tag("th", "task"), _tag("th", "run"), _tag("th", "score", class_="figure"), _tag("th")]
    if evaluation.comparisons:
        heads += [_tag("th", "difference", class_="figure"), _tag("th"), _tag("th", "answers", class_="figure")]
        heads.append(_tag("th", "log-prob gap", class_="figure"))
    groups = (_tag("tbody", _measure_rows(evaluation, at)) for at in shown)
    return _tag("div", _tag("table", _tag("thead", _tag("tr", heads)), groups, class_="scores"), class_="wide")


def _measure_rows(evaluation: Evaluation, at: int) -> Iterator[_Html]:
    runs, measure = evaluation.runs, evaluation.runs[0].measures[at]
    scores = [(run.score(measure), _score_interval(run, measure)) for run in runs]
    changes = [comparison.changes[at] for comparison in evaluation.comparisons]
    ends = _ends(scores)
    axis = (min(0, *ends), _round_up(max(*ends, 1)))
    reach = _round_up(max(map(abs, _ends((change.difference, change.interval) for change in changes))))
    direction = " · lower is better" if runs[0].higher_is_better(measure) is False else ""
    name = _tag("th", measure.name, _tag("small", measure.title, direction), rowspan=len(runs), scope="rowgroup")
    for index, (run, (score, interval), change) in enumerate(zip(runs, scores, [None, *changes], strict=True)):
        cells = [
            _tag("td", _swatch(index), run.label, class_="label"),
            _figure(number(score), formatting.span(interval)),
            _tag("td", _bar(score, interval, axis, index), class_="chart"),
        ]
        if change:
            outputs = "" if change.changed_outputs is None else f"{change.changed_outputs} outputs changed"
            cells += [
                _figure(number(change.difference, "+"), formatting.span(change.interval, "+")),
                _tag("td", _bar(change.difference, change.interval, (-reach, reach), index), class_="chart narrow"),
                _figure(formatting.flipped(change), outputs),
                _figure(formatting.gap(change), ""),
            ]
        elif changes:
            cells += [_tag("td", "baseline", class_="figure quiet"), _tag("td", colspan=3)]
        yield _tag("tr", [] if index else name, cells)


def _score_interval(run: ModelRun, measure: Measure) -> Interval | None:
    values = [value for task in measure.tasks for value in run.values(measure, task).values()]
    if measure.by_size and not any(measure.tasks.values()) and is_binary(values):
        return proportion_interval(values)
    score, stderr = run.score(measure), run.stderr(measure)
    return None if stderr is None else (score - Z * stderr, score + Z * stderr)


def _ends(points: Iterable[tuple[float, Interval | None]]) -> list[float]:
    return [0, *(end for value, interval in points for end in (value, *(interval or ())) if math.isfinite(end))]


def _round_up(value: float) -> float:
    """To one digit, for the end of an axis."""
    unit = 10.0 ** math.floor(math.log10(value or 1))
    return math.ceil((value or 1) / unit) * unit


def _bar(value: float, interval: Interval | None, axis: Interval, colour: int) -> _Html:
    def x(point: float) -> str:
        return f"{(point - axis[0]) / (axis[1] - axis[0]) * 100:.2f}%"

    marks = [_tag("line", x1=0, x2="100%", y1=12, y2=12, class_="axis")]
    for tick, anchor in ((axis[0], "start"), ((axis[0] + axis[1]) / 2, "middle"), (axis[1], "end")):
        marks.append(_tag("line", x1=x(tick), x2=x(tick), y1=6, y2=18, class_="axis" if tick else "zero"))
        marks.append(_tag("text", f"{tick:.3g}", x=x(tick), y=31, text_anchor=anchor))
    if interval and math.isfinite(interval[1] - interval[0]):
        marks.append(_tag("line", x1=x(interval[0]), x2=x(interval[1]), y1=12, y2=12, class_="interval"))
    if math.isfinite(value):
        marks.append(_tag("circle", cx=x(value), cy=12, r=5))
    return _tag("svg", marks, class_=f"run{colour % _COLOURS}", aria_hidden="true")


def _figure(main: str, small: str) -> _Html:
    return _tag("td", main, _tag("small", small), class_="figure")


def _swatch(index: int) -> _Html:
    return _tag("span", class_=f"swatch run{index % _COLOURS}")


def _run(run: ModelRun, comparison: Comparison | None, index: int) -> _Html:
    config = run.results["config"]
    facts = {name: config[key][: 16 if key.endswith("sha256") else None] for key, name in _FACTS.items() if config[key]}
    ids = []
    if comparison:
        ids.append(_tag("li", formatting.ids_note(comparison), class_="alarm" if comparison.first_difference else ""))
    return _tag(
        "section",
        _tag("h3", _swatch(index), run.label),
        _tag("ul", ids, (_tag("li", note) for note in formatting.request_notes(run))),
        _tag("dl", (part for name, value in facts.items() for part in (_tag("dt", name), _tag("dd", value)))),
    )


def _flips(baseline: ModelRun, run: ModelRun, comparison: Comparison) -> Iterator[_Html]:
    flips = sorted(comparison.flips, key=lambda flip: not flip.lost)
    yield _tag("h2", f"Answers that flipped under {run.label}")
    if not flips:
        yield _tag("p", "None.", class_="quiet")
    elif len(flips) > MAX_FLIPS:
        yield _tag(
            "p", f"The first {MAX_FLIPS} of {len(flips):,}, losses first. results.json lists all.", class_="quiet"
        )
    before, after = (
        {(task, sample["doc_id"]): sample for task, samples in each.samples.items() for sample in samples}
        for each in (baseline, run)
    )
    for flip in flips[:MAX_FLIPS]:
        yield _flip(flip, before[flip.task, flip.doc_id], after[flip.task, flip.doc_id])


def _flip(flip: Flip, before: Sample, after: Sample) -> _Html:
    contexts = [arguments[0] for arguments in after["arguments"]]
    # Where the choices are in the context, as in WinoGrande, each row shows the end of its own.
    is_shared = len(set(filter(None, contexts))) <= 1
    answers = [[responses[0] for responses in sample["resps"]] for sample in (before, after)]
    rows = []
    for at, arguments in enumerate(after["arguments"]):
        asked = ("" if is_shared else _tail(arguments[0], 120)) + "".join(
            x for x in arguments[1:] if isinstance(x, str)
        )
        rows.append(_tag("tr", _tag("td", asked or "output", class_="text"), (_answer(side, at) for side in answers)))
    heads = _tag("tr", _tag("th"), _tag("th", "baseline", class_="figure"), _tag("th", "this run", class_="figure"))
    verdicts = [(name, metrics) for name, metrics in (("lost", flip.lost), ("gained", flip.gained)) if metrics]
    target, choices = after["target"], after["arguments"]
    if is_shared and isinstance(target, int) and 0 <= target < len(choices) and isinstance(choices[target][1], str):
        target = choices[target][1]
    return _tag(
        "section",
        _tag(
            "h3",
            f"{flip.task}, document {flip.doc_id}",
            (_tag("span", f"{name}: {', '.join(metrics)}", class_=f"verdict {name}") for name, metrics in verdicts),
        ),
        [_tag("pre", _tail(contexts[0], _PROMPT_CHARACTERS))] if is_shared else [],
        _tag("table", heads, rows),
        _tag("p", "Expected: ", _tail(str(target), _PROMPT_CHARACTERS), class_="quiet text"),
        class_="flip",
    )


def _answer(answers: Sequence[Any], at: int) -> _Html:
    """A generated text, or a choice's log-probability, in bold if it is the highest."""
    if not isinstance(answers[at], tuple):
        return _tag("td", str(answers[at]), class_="text")
    logprobs = [answer[0] for answer in answers if isinstance(answer, tuple)]
    figure = f"{answers[at][0]:.3f}"
    return _tag("td", _tag("b", figure) if answers[at][0] == max(logprobs) else figure, class_="figure")


def _tail(text: str, most: int) -> str:
    return text if len(text) <= most else f"…{text[-most:]}"
