"""Explains a document that flipped: what each run answered under the metric that flipped, and what decided it."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from tokenseam.evaluation.comparison import Flip
from tokenseam.evaluation.report.replies import ShownReply, expected_text, prompt_end, reply_in
from tokenseam.evaluation.scores import ModelRun, Sample

BLANK = "_____"
_RULES = {
    "acc": "The choice with the highest log-probability wins.",
    "acc_norm": "The choice with the highest log-probability per character wins.",
    "acc_bytes": "The choice with the highest log-probability per byte wins.",
    "acc_mutual_info": "The choice whose log-probability gains most from the question wins.",
}
_BLANK_RULE = "Each choice fills the blank. The one after which the rest has the highest log-probability wins."
_GREEDY_RULE = "Right only if each token of the expected text is the model's likeliest. Figures are log-probabilities."
_OWN_RULE = "The task's own code decides from these log-probabilities."


class Cell(NamedTuple):
    """One run's figure for one choice."""

    figure: str
    working: str = ""
    is_picked: bool = False


class ChoiceRow(NamedTuple):
    text: str
    is_right: bool
    cells: list[Cell]


class Decision(NamedTuple):
    """How a document flipped. It has rows if choices were scored, and both runs' replies if text was generated."""

    metrics: Sequence[str]
    is_lost: bool
    rule: str = ""
    rows: Sequence[ChoiceRow] = ()
    replies: Sequence[ShownReply] = ()
    expected: str = ""


class FlipCard(NamedTuple):
    flip: Flip
    prompt: str
    decisions: list[Decision]


def flip_cards(baseline: ModelRun, run: ModelRun, flips: Sequence[Flip]) -> list[FlipCard]:
    # A document has one sample for each of its task's filters.
    indexes = [
        {(task, one["doc_id"], one["filter"]): one for task, samples in each.samples.items() for one in samples}
        for each in (baseline, run)
    ]
    measures = {(measure.name, measure.title): measure for measure in baseline.measures}
    cards = []
    for flip in flips:
        decisions: list[Decision] = []
        for title in (*flip.lost, *flip.gained):
            measure = measures[flip.task, title]
            samples = [index[flip.task, flip.doc_id, measure.filter] for index in indexes]
            decision = Decision((), title in flip.lost)
            if replies := list(filter(None, map(reply_in, samples))):
                decision = decision._replace(replies=replies, expected=expected_text(samples[1]))
            else:
                lead_ins = [_lead_in(each.results, flip.task) for each in (baseline, run)]
                decision = _scored(decision, measure.metric, samples, lead_ins)
            # Several metrics that grade the same replies show them once.
            if decisions and decisions[-1]._replace(metrics=()) == decision:
                decision = decisions.pop()
            decisions.append(decision._replace(metrics=[*decision.metrics, title]))
        cards.append(FlipCard(flip, _question(samples[1])[0], decisions))
    return cards


def _lead_in(results: Mapping[str, Any], task: str) -> str:
    """What lm-eval puts before each choice. It is scored with the choice, but does not count towards its length."""
    config = results["configs"][task]
    prefix = config.get("gen_prefix") or " "
    if results["config"]["apply_chat_template"] and prefix[-1].isspace():
        return ""
    return str(config.get("target_delimiter", " "))


def _choice_requests(sample: Sample) -> Sequence[Any]:
    """For mutual information, a second half of the requests scores each choice with no question before it."""
    requests: Sequence[Any] = sample["arguments"]
    return requests[: len(requests) // 2 if "acc_mutual_info" in sample["metrics"] else None]


def _choices_are_in_context(sample: Sample) -> bool:
    return len({request[0] for request in _choice_requests(sample)}) > 1


def _question(sample: Sample) -> tuple[str, list[str]]:
    """The prompt and the choices. Where the contexts differ, as in WinoGrande, the prompt has a blank for them."""
    requests = _choice_requests(sample)
    texts = ["".join(part for part in request[:2] if isinstance(part, str)) for request in requests]
    if not _choices_are_in_context(sample):
        return prompt_end(requests[0][0]), [text[len(requests[0][0]) :].strip() for text in texts]
    words = [text.split(" ") for text in texts]
    # Each choice keeps at least one word, even if it is the start of another.
    most = min(map(len, words)) - 1
    before = min(_shared_words(words), most)
    after = min(_shared_words([each[::-1] for each in words]), most - before)
    prompt = " ".join([*words[0][:before], BLANK, *words[0][len(words[0]) - after :]])
    return prompt_end(prompt), [prompt_end(" ".join(each[before : len(each) - after])) for each in words]


def _shared_words(texts: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*texts, strict=False))))


def _scored(decision: Decision, metric: str, samples: Sequence[Sample], lead_ins: Sequence[str]) -> Decision:
    """A sample holds neither the pick nor always the right choice, so both are worked out, and checked against it."""
    choices, target = _question(samples[1])[1], samples[1]["target"]
    answers = [[responses[0] for responses in sample["resps"]][: len(choices)] for sample in samples]
    # A number as the target of choices in the context would be their shared ending.
    is_index = not _choices_are_in_context(samples[1])
    right = {at for at in (target if isinstance(target, list) else [target]) if type(at) is int and is_index}
    if len(choices) == 1:
        right = {0}
    winner = int(samples[1][metric] > samples[0][metric])

    if metric in _RULES and len(choices) > 1:
        sides = [_figures(metric, sample, lead_in) for sample, lead_in in zip(samples, lead_ins, strict=True)]
        picks = [max(side, key=lambda at: side[at][0], default=-1) for side in sides]
        known = right or {picks[winner]}
        if all(sides) and picks[winner] in known and picks[1 - winner] not in known:
            places = max(_decimal_places([value for value, _ in side.values()]) for side in sides)
            rows = [
                ChoiceRow(
                    text,
                    at in known,
                    [
                        Cell(f"{side[at][0]:.{places}f}", side[at][1], at == pick)
                        for side, pick in zip(sides, picks, strict=True)
                    ],
                )
                for at, text in enumerate(choices)
            ]
            return decision._replace(rule=_RULES[metric] if is_index or metric != "acc" else _BLANK_RULE, rows=rows)

    # A rolling request's answer is a bare number, and any other's is a number and whether it is greedy.
    pairs = [[each if isinstance(each, list | tuple) else (each, False) for each in side] for side in answers]
    greedy = [any(is_greedy for at, (_, is_greedy) in enumerate(side) if at in right) for side in pairs]
    by_greedy = (metric == "exact_match" or len(choices) == 1) and greedy[winner] and not greedy[1 - winner]
    words = ["not the likeliest", "the likeliest"] if by_greedy else ["", ""]
    rows = [
        ChoiceRow(text, at in right, [Cell(f"{float(side[at][0]):.3f}", words[bool(side[at][1])]) for side in pairs])
        for at, text in enumerate(choices)
    ]
    expected = "" if right else expected_text(samples[1])
    return decision._replace(rule=_GREEDY_RULE if by_greedy else _OWN_RULE, rows=rows, expected=expected)


def _figures(metric: str, sample: Sample, lead_in: str) -> dict[int, tuple[float, str]]:
    """For each choice, the figure that the metric compares and how it is reached. Empty if that cannot be known."""
    logprobs = [float(responses[0][0]) for responses in sample["resps"]]
    choices = [continuation.removeprefix(lead_in) for _, continuation in _choice_requests(sample)]
    figures = {}
    for at, (choice, logprob) in enumerate(zip(choices, logprobs, strict=False)):
        if metric == "acc":
            figures[at] = logprob, ""
        elif metric == "acc_mutual_info":
            alone = logprobs[len(choices) + at]
            figures[at] = logprob - alone, f"{logprob:.2f} + {-alone:.2f}"
        elif _choices_are_in_context(sample) or not choice:
            return {}
        else:
            length = len(choice.encode(errors="surrogatepass") if metric == "acc_bytes" else choice)
            figures[at] = logprob / length, f"{logprob:.2f} ÷ {length}"
    return figures


def _decimal_places(figures: Sequence[float]) -> int:
    """Enough to tell the best two apart, since an answer that flips is often a near tie."""
    second, best = sorted(figures)[-2:]
    return next((places for places in range(3, 9) if round(best, places) != round(second, places)), 3)
