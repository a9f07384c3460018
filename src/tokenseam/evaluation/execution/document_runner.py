"""Scores a data set's documents as they stream, and compares each token's distribution with the baseline's."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from tqdm import tqdm

from tokenseam.engine.interface import Engine
from tokenseam.engine.token_scoring import TokenScoring, in_order
from tokenseam.evaluation.execution.distributions import (
    DistributionFile,
    Entry,
    kl_divergence,
    packed_row,
    vocabulary_digest,
)
from tokenseam.evaluation.execution.documents import Document, TokenScores
from tokenseam.evaluation.execution.records import DocumentKey, RequestRecord
from tokenseam.evaluation.execution.request_runner import RequestRunner
from tokenseam.evaluation.execution.work import EncodedRequest, compact
from tokenseam.runtimes.interface import WHOLE_ROW, Logprob

_ROWS_AT_ONCE = 64
_DOCUMENTS_AT_ONCE = 1024
# numpy lets go of the interpreter's lock only inside each call, so more threads gain nothing.
_MAX_THREADS = 4


class DocumentScore(NamedTuple):
    logprob: float
    stops: int
    """At how many of the answers' ends the likeliest token is a stop id."""
    tokens: TokenScores
    """Empty unless the model runs in this process."""


class _Pending(NamedTuple):
    document: Document
    key: bytes
    kept: DocumentScore | None
    """From an earlier run."""
    entry: Entry | None
    """The one to write for it, or the baseline's to compare it with."""


class _DocumentScoring(TokenScoring):
    def __init__(self, plan: _Pending) -> None:
        super().__init__(() if plan.kept else plan.document.examples, WHOLE_ROW if plan.entry else 1)
        self.plan = plan
        self.scores = TokenScores([], [], [], [], [])


class DocumentRunner:
    def __init__(self, runner: RequestRunner, task: str, documents: int, tokens: int) -> None:
        self._runner, self._task, self._tokens = runner, task, tokens
        self._stop_ids = runner.model.codec.stop_token_ids
        self._file: DistributionFile | None = None
        self.compares = False
        folder, engine = runner.distributions, runner.model.engine
        if folder is None or engine is None:
            return
        vocabulary = vocabulary_digest(runner.model.codec.table)
        if folder.is_complete:
            folder.files[task].begin_reading()
            self.compares = folder.files[task].vocabulary == vocabulary
            self._file = folder.files[task] if self.compares else None
        else:
            identity = runner.store.identity if runner.store else bytes(32)
            self._file = folder.create(task, engine.vocab_size, vocabulary, identity, documents, tokens)

    def run(self, documents: Iterable[Document]) -> Iterator[tuple[Document, DocumentScore]]:
        runner, engine = self._runner, self._runner.model.engine
        plans = map(self._plan, documents)
        with runner.progress_bar(f"Scoring {self._task}", self._tokens, unit="token") as bar:
            for plan, score in self._by_token(engine, plans, bar) if engine else self._by_span(plans, bar):
                source = DocumentKey(self._task, plan.document.number)
                runner.check_logprobs(source, [score.logprob])
                if plan.kept:
                    bar.update(len(plan.document.learned_ids))
                elif runner.store:
                    runner.store.keep(plan.key, list(score))
                runner.count(source, ["total", *["cut"] * plan.document.is_cut, *["reused"] * bool(plan.kept)])
                runner.record(source, RequestRecord(plan.document.parts, score.logprob))
                yield plan.document, score

    def _plan(self, document: Document) -> _Pending:
        learned = document.learned_ids
        key = whole = _digest([(ids.tolist(), spans) for ids, spans in document.examples])
        entry: Entry | None = Entry(document.number, len(learned), _digest(learned.tolist()), whole)
        file, store = self._file, self._runner.store
        if file is None:
            entry = None
        elif self.compares:
            theirs = file.next_entry(document.number)
            entry = theirs if entry and theirs.learned == entry.learned else None
            key += file.identity + theirs.whole
        answer = store.find(key) if store else None
        if file and not self.compares and not file.keep_entry(entry if answer else None):
            answer = None
        kept = DocumentScore(answer[0], answer[1], TokenScores(*answer[2])) if answer else None
        return _Pending(document, key, kept, entry)

    def _by_token(
        self, engine: Engine, plans: Iterable[_Pending], bar: tqdm
    ) -> Iterator[tuple[_Pending, DocumentScore]]:
        threads = min(self._runner.model.threads or os.cpu_count() or 1, _MAX_THREADS)
        with ThreadPoolExecutor(threads) as pool, closing(in_order(engine, map(_DocumentScoring, plans))) as updates:
            for request, logprobs in updates:
                plan, scores = request.plan, request.scores
                bar.update(len(logprobs))
                self._runner.check_logprobs(DocumentKey(self._task, plan.document.number), [x.value for x in logprobs])
                while logprobs:  # Rows are taken off the list, so that none is held during the next step.
                    self._add(pool, plan.entry, scores, logprobs[:_ROWS_AT_ONCE])
                    del logprobs[:_ROWS_AT_ONCE]
                if plan.kept:
                    yield plan, plan.kept
                elif request.done:
                    stops = sum(scores.best[row] in self._stop_ids for row in plan.document.stop_rows(self._stop_ids))
                    yield plan, DocumentScore(math.fsum(scores.logprobs), stops, scores)

    def _add(self, pool: ThreadPoolExecutor, entry: Entry | None, scores: TokenScores, new: Sequence[Logprob]) -> None:
        file, start = self._file, len(scores.logprobs)
        scores.logprobs.extend(each.value for each in new)
        scores.best.extend(each.top[0][0] for each in new)
        if file is None or entry is None:
            return
        if not self.compares:
            if not start:
                file.add_entry(entry)
            file.add_rows(pool.map(packed_row, new))
            return

        def compared(row: memoryview, scored: Logprob) -> tuple[float, float, int]:
            baseline = file.unpacked(row)
            assert scored.logits is not None
            return kl_divergence(baseline.codes, scored.logits), baseline.logprob, baseline.best

        for divergence, logprob, best in pool.map(compared, file.read_rows(entry, start, len(new)), new):
            scores.divergences.append(divergence)
            scores.baseline_logprobs.append(logprob)
            scores.baseline_best.append(best)

    def _by_span(self, plans: Iterator[_Pending], bar: tqdm) -> Iterator[tuple[_Pending, DocumentScore]]:
        """A server or a worker gives only sums, so each span is a request, and so is the stop id at its end."""
        while batch := list(islice(plans, _DOCUMENTS_AT_ONCE)):
            work = [(at, *each) for at, plan in enumerate(batch) if not plan.kept for each in self._requests(plan)]
            work.sort(key=lambda each: each[1].context)
            logprobs: list[list[float]] = [[] for _ in batch]
            stops = [0] * len(batch)
            for index, answer in self._runner.model.answer([request for _, request, _ in work], lambda _: None):
                at, request, is_stop = work[index]
                logprobs[at].append(answer[0][0])
                stops[at] += is_stop and any(is_greedy for _, is_greedy in answer)
                bar.update(len(request.choices[0]))
            for plan, values, count in zip(batch, logprobs, stops, strict=True):
                yield plan, plan.kept or DocumentScore(math.fsum(values), count, TokenScores([], [], [], [], []))

    def _requests(self, plan: _Pending) -> Iterator[tuple[EncodedRequest, bool]]:
        for ids, spans in plan.document.examples:
            for span in spans:
                last = ids[span[-1]]
                end = span.stop - (last in self._stop_ids)
                if end > span.start:
                    yield EncodedRequest(ids[: span.start], (ids[span.start : end],)), False
                if end < span.stop:
                    choices = tuple(compact([token]) for token in (last, *sorted(self._stop_ids - {last})))
                    yield EncodedRequest(ids[:end], choices), True


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:16]
