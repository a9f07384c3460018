"""Encodes evaluation requests, fits them to the window, runs them and records them.

It serves both lm-eval's tasks and a user's own questions, and does not import lm-eval.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from tqdm import tqdm

from tokenseam.errors import TokenseamError
from tokenseam.evaluation.execution.answer_store import AnswerStore
from tokenseam.evaluation.execution.auto_tokenizer import auto_encoder
from tokenseam.evaluation.execution.distribution_folder import DistributionFolder
from tokenseam.evaluation.execution.records import DocumentKey, Records, RequestRecord
from tokenseam.evaluation.execution.work import Answer, EncodedRequest, EvaluatedModel, Ids, compact
from tokenseam.params import SamplingParams
from tokenseam.text.eval_prompts import Deviation, PromptEncoder

PAIR_ENCODINGS = ("joint", "separate")
_COUNTS = ("total", "cut", "reused", "generated", "hit_max_tokens")


class _EncodedText(NamedTuple):
    """A request's text and the ids that were run. The text is in two pieces, so that choices share the first."""

    task: str
    texts: tuple[str, str]
    ids: tuple[Ids, ...]


class RequestRunner:
    def __init__(
        self,
        model: EvaluatedModel,
        *,
        pair_encoding: str = "joint",
        today: date | None = None,
        store: AnswerStore | None = None,
        distributions: DistributionFolder | None = None,
        keep_samples: bool = False,
        progress: bool = True,
    ) -> None:
        check_pair_encoding(pair_encoding)
        self.model = model
        self.pair_encoding = pair_encoding
        self.today = today or date.today()
        self.encoder = PromptEncoder(model.codec, self.today)
        self.records = Records()
        self.store = store
        self.distributions = distributions
        self.keep_samples = keep_samples
        self._progress = progress
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._encoded: list[_EncodedText] = []

    def score(self, questions: Sequence[tuple[DocumentKey, str, Sequence[str]]]) -> list[list[tuple[float, bool]]]:
        """For each (source, context, continuations), each choice's log-probability and whether it is greedy."""
        work = [self._encode_choices(*question) for question in questions]
        answers = self._run_work("Scoring", [source for source, _, _ in questions], work)
        for (source, _, _), each, answer in zip(questions, work, answers, strict=True):
            for choice, (logprob, _) in zip(each.choices, answer, strict=True):
                self.record(source, RequestRecord([(each.context, choice)], logprob))
        return [[(logprob, is_greedy) for logprob, is_greedy in answer] for answer in answers]

    def score_texts(self, texts: Sequence[tuple[DocumentKey, str]]) -> list[float]:
        """The log-probability of each whole text, however long."""
        documents = [self._encode_rolling(source, text) for source, text in texts]
        sources = [source for (source, _), windows in zip(texts, documents, strict=True) for _ in windows]
        answers = iter(self._run_work("Scoring windows", sources, [each for windows in documents for each in windows]))
        totals = [sum((logprob for ((logprob, _),) in islice(answers, len(windows))), 0.0) for windows in documents]
        for (source, _), windows, total in zip(texts, documents, totals, strict=True):
            self.record(source, RequestRecord([(each.context, each.choices[0]) for each in windows], total))
        return totals

    def generate(self, prompts: Sequence[tuple[DocumentKey, str, SamplingParams]]) -> list[str]:
        work = [self._encode_generation(*prompt) for prompt in prompts]
        sources = [source for source, _, _ in prompts]
        texts = [record.text or "" for record in self.generate_encoded(sources, work)]
        for source, text in zip(sources, texts, strict=True):
            # lm-eval decodes an output as if it began a text, which takes a space off it.
            self._counts[source.task][Deviation.LEADING_SPACE] += self.model.codec.table.dummy_space and text[:1] == " "
        return texts

    def generate_encoded(self, sources: Sequence[DocumentKey], work: Sequence[EncodedRequest]) -> list[RequestRecord]:
        records = []
        answers = self._run_work("Generating", sources, work)
        for source, each, (text, ids, *stored) in zip(sources, work, answers, strict=True):
            reason = stored[0] if stored else self._finish_reason(each.params, ids)
            records.append(RequestRecord([(each.context, compact(ids))], None, text, reason))
            self.record(source, records[-1])
            self._counts[source.task].update(generated=1, hit_max_tokens=reason == "length")
        return records

    def _finish_reason(self, params: SamplingParams | None, ids: list[int]) -> str:
        """For an answer of the first release, which stored none."""
        assert params is not None
        codec = self.model.codec
        has_stopped = codec.stop_token_ids.intersection(ids[-1:]) or any(map(codec.decode(ids).count, params.stop))
        return "length" if len(ids) == params.max_tokens and not has_stopped else "stop"

    def config(self) -> dict[str, Any]:
        settings = {"pair_encoding": self.pair_encoding, "template_date": self.today.isoformat()}
        return {"model": self.model.codec.files.model.name} | self.model.facts | settings

    def request_counts(self, with_deviations: bool = True) -> dict[str, dict[str, int | None]]:
        """Count each task's requests since the last call: all, and those cut to fit, reused, generated and cut short.

        `with_deviations` adds those whose ids differ on purpose from lm-eval's, for each `Deviation`.
        """
        counts, encoded, self._counts, self._encoded = self._counts, self._encoded, defaultdict(Counter), []
        encode = self._auto_encode if with_deviations else None
        if encode:
            for request in encoded:
                counts[request.task][Deviation.AUTO_TOKENIZER] += self._splits_differently(encode, request)
        names = [*_COUNTS, *(deviation.value for deviation in Deviation if with_deviations)]
        return {
            task: {name: None if name == Deviation.AUTO_TOKENIZER and not encode else each[name] for name in names}
            for task, each in counts.items()
        }

    def _encode_choices(self, source: DocumentKey, context: str, continuations: Sequence[str]) -> EncodedRequest:
        encode = self.encoder.joint if self.pair_encoding == "joint" else self.encoder.separate
        try:
            encoded = encode(context, continuations)
            fitted, fitting = self._fit(encoded.context, encoded.choices)
        except TokenseamError as error:
            raise TokenseamError(f"{source.task}, document {source.document}: {error}") from error
        work = EncodedRequest(fitted, tuple(map(compact, encoded.choices)))
        for continuation, choice, deviations in zip(continuations, work.choices, encoded.deviations, strict=True):
            self._count(source, deviations | fitting, (context, continuation), (fitted, choice))
        return work

    def _encode_rolling(self, source: DocumentKey, text: str) -> list[EncodedRequest]:
        codec = self.model.codec
        start, ids = codec.encode_pair("", text)
        bos = start if codec.encode("")[:1] == start else []
        self._count(source, {Deviation.BOS} if bos else set(), ("", text), ())
        windows = rolling_windows(start, ids, self.model.window, bos)
        return [EncodedRequest(compact(context), (compact(scored),)) for context, scored in windows]

    def _encode_generation(self, source: DocumentKey, text: str, params: SamplingParams) -> EncodedRequest:
        ids, deviations = self.encoder.prompt(text)
        work = self.fit_generation(source, ids, params, "max_gen_toks with --gen-kwargs", deviations)
        self._encoded.append(_EncodedText(source.task, (text, ""), (work.context,)))
        return work

    def fit_generation(
        self, source: DocumentKey, ids: list[int], params: SamplingParams, option: str, marks: Iterable[str] = ()
    ) -> EncodedRequest:
        """`option` is what sets the most tokens."""
        max_tokens, window = params.max_tokens or 0, self.model.window
        if max_tokens >= window:
            raise TokenseamError(
                f"{source.task} generates up to {max_tokens} tokens, which leaves no room for a prompt in the "
                f"window of {window}: raise --max-model-len, or lower {option}"
            )
        # Fitting assumes that a choice's last token needs no room, so the output counts as one token longer.
        fitted, fitting = self._fit(ids, [range(max_tokens + 1)])
        self.count(source, {"total", *marks, *fitting})
        return EncodedRequest(fitted, params=params)

    def count(self, source: DocumentKey, marks: Iterable[str]) -> None:
        self._counts[source.task].update(marks)

    def progress_bar(self, doing: str, total: int, **options: Any) -> tqdm:
        interval = 0.2 if sys.stderr.isatty() else 30
        return tqdm(desc=doing, total=total, disable=not self._progress, mininterval=interval, **options)

    def _fit(self, context: list[int], choices: Sequence[Sequence[int]]) -> tuple[Ids, set[str]]:
        codec = self.model.codec
        # The context is truncated here, so that the store's key and the samples hold the ids that run.
        fitted = codec.fit_choices(context, choices, self.model.window)
        if len(fitted) == len(context):
            return compact(fitted), set()
        return compact(fitted), {"cut", Deviation.BOS} if fitted[0] == codec.bos_token_id else {"cut"}

    def _count(self, source: DocumentKey, marks: Iterable[str], texts: tuple[str, str], ids: tuple[Ids, ...]) -> None:
        self.count(source, ["total", *marks])
        self._encoded.append(_EncodedText(source.task, texts, ids))

    def _splits_differently(self, encode: Callable[[str], list[int]], request: _EncodedText) -> bool:
        text = "".join(request.texts)
        theirs = encode(text)
        # Compare with the ids that were run first. They usually match, which spares encoding the text again.
        return compact(theirs) != sum(request.ids, compact([])) and theirs != self.model.codec.encode(text)

    @cached_property
    def _auto_encode(self) -> Callable[[str], list[int]] | None:
        return auto_encoder(self.model.codec)

    def record(self, source: DocumentKey, record: RequestRecord) -> None:
        if self.keep_samples:
            self.records.add(source, record)

    def _run_work(self, doing: str, sources: Sequence[DocumentKey], work: Sequence[EncodedRequest]) -> list[Answer]:
        """Take each answer from the store, or else run the model and store it."""
        store = self.store
        answers = {index: kept for index, each in enumerate(work) if store and (kept := store.find(each))}
        for index in answers:
            self._counts[sources[index].task]["reused"] += work[index].size
        # Sorting by context keeps shared prefixes together, however the work is later sliced or sent to workers.
        order = sorted((index for index in range(len(work)) if index not in answers), key=lambda at: work[at].context)
        reused = sum(work[index].size for index in answers)
        with self.progress_bar(doing, sum(each.size for each in work), initial=reused) as bar:
            for position, answer in self.model.answer([work[index] for index in order], bar.update):
                index = order[position]
                if work[index].choices:
                    self.check_logprobs(sources[index], [logprob for logprob, _ in answer])
                answers[index] = answer
                if store:
                    store.keep(work[index], answer)
        return [answers[index] for index in range(len(work))]

    def check_logprobs(self, source: DocumentKey, logprobs: Iterable[float]) -> None:
        """Refuse NaN, with which the first choice would always win and give a plausible score."""
        if any(map(math.isnan, logprobs)):
            facts = self.model.facts
            raise TokenseamError(
                f"{source.task}, document {source.document}: {self.model.codec.files.model.name} gives a "
                f"log-probability that is not a number on {facts['backend']} in {facts['dtype']}: "
                "check its weights, or try --dtype bfloat16 or float32"
            )


def check_pair_encoding(name: str) -> None:
    if name not in PAIR_ENCODINGS:
        raise TokenseamError(f"there is no pair encoding {name!r}: use {' or '.join(PAIR_ENCODINGS)}")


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
