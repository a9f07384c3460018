"""Reads rows only as the engine has room for them, and writes each one's reply as it finishes."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from tokenseam.batch.prompts import RowJob, RowOptions, prepare_row
from tokenseam.batch.reply_file import WAY_OUT, ReplyFile, digest
from tokenseam.dataset.rows import Row, read_dataset
from tokenseam.engine.requests import Request
from tokenseam.errors import TokenseamError
from tokenseam.pipeline import Pipeline

MOST_FAILURES_SHOWN = 10
# So many failures inside the engine, with no reply between them, mean a server that is down and not bad rows.
MOST_ENGINE_FAILURES = 20

log = logging.getLogger(__name__)


class _OpenRow(NamedTuple):
    number: int
    row: Row
    prepared: RowJob


class _BadRow(NamedTuple):
    line: int
    message: str


def _rows(dataset: Path) -> Iterator[Row | _BadRow]:
    """A row that cannot be used keeps its place, so that mending it changes no other row's number."""
    bad: list[_BadRow] = []
    for row in read_dataset(dataset, lambda line, error: bad.append(_BadRow(line, str(error)))):
        yield from bad
        bad.clear()
        yield row
    yield from bad


def count_rows(dataset: Path, replies: ReplyFile) -> int:
    """Count the rows, and check that those which have replies are the ones that were answered."""
    total = 0
    for total, row in enumerate(_rows(dataset), 1):
        answered = replies.answered_input(total - 1)
        if answered and (isinstance(row, _BadRow) or answered != digest(_input_of(row))):
            raise TokenseamError(f"{dataset}, line {row.line} is not the row that {replies.path} answers: {WAY_OUT}")
    if replies.count_answered(from_row=total):
        raise TokenseamError(f"{replies.path} answers more rows than the {total:,} of {dataset}: {WAY_OUT}")
    return total


class BatchRun:
    def __init__(
        self, pipeline: Pipeline, dataset: Path, replies: ReplyFile, options: RowOptions, settings: Mapping[str, Any]
    ) -> None:
        self._pipeline, self._replies, self._options, self._settings = pipeline, replies, options, settings
        self._dataset = dataset
        self._open: dict[Request, _OpenRow] = {}
        self._failures = 0
        self._engine_failures = 0

    def answer(self, total: int, most_waiting: int) -> None:
        """Answer the rows that have no reply. `most_waiting` sequences stand ready for the room that a step frees."""
        engine, replies = self._pipeline.engine, self._replies
        interval = 0.2 if sys.stderr.isatty() else 30
        with tqdm(
            desc="Generating", unit="row", total=total, initial=replies.count_answered(), mininterval=interval
        ) as bar:
            waiting = self._prepared(total, bar)
            while True:
                while engine.load().waiting < most_waiting and (each := next(waiting, None)):
                    request = each.prepared.job.request
                    self._open[request] = each
                    engine.add(request)
                    self._write_finished([request], bar)
                if not self._open:
                    return
                self._write_finished(engine.step(), bar)
                bar.set_postfix_str(f"{engine.stats.generated_tokens:,} tokens", refresh=False)
                bar.update(0)

    def _prepared(self, total: int, bar: Any) -> Iterator[_OpenRow]:
        for number, row in zip(range(total), _rows(self._dataset), strict=False):
            if self._replies.answered_input(number):
                continue
            if isinstance(row, _BadRow):
                self._write_error(number, row.line, row.message, bar)
                continue
            try:
                yield _OpenRow(number, row, prepare_row(self._pipeline, row, number, self._options))
            except TokenseamError as error:
                self._write_error(number, row.line, f"{row.place}: {error}", bar)

    def _write_finished(self, requests: list[Request], bar: Any) -> None:
        failure = None
        for request in requests:
            if not request.done or request not in self._open:
                continue
            number, row, (job, reply_fields, seed) = self._open.pop(request)
            if request.error:
                failure = request.error
                self._write_error(number, row.line, f"{row.place}: {request.error}", bar)
                self._engine_failures += 1
                continue
            result = job.take()
            assert result
            fields = asdict(reply_fields.added_to(result) if reply_fields else result)
            # What came from the cache depends on the batch, and would make two runs' files differ.
            del fields["num_cached_tokens"], fields["prompt_index"]
            record = {"row": number, "line": row.line, "input": _input_of(row), **fields}
            self._replies.append(record | {"seed": seed, "settings": self._settings})
            self._engine_failures = 0
            bar.update()
        if failure and self._engine_failures >= MOST_ENGINE_FAILURES:
            raise RuntimeError(f"{self._engine_failures} rows failed in a row, the last as {failure}") from failure

    def _write_error(self, number: int, line: int, message: str, bar: Any) -> None:
        # People publish the file, so it names the data set and the model without their folders.
        stored = message
        for path in (self._dataset, Path(self._pipeline.codec.files.model.name)):
            stored = stored.replace(str(path), path.name) if len(path.parts) > 1 else stored
        self._replies.append({"row": number, "line": line, "error": stored})
        self._failures += 1
        if self._failures <= MOST_FAILURES_SHOWN:
            with bar.external_write_mode(sys.stderr):
                log.warning("%s", message)
        bar.update()


def _input_of(row: Row) -> Any:
    """The row in JSON's types. Parquet has others, such as dates, and strict readers of JSON refuse NaN."""
    return json.loads(json.dumps(row.fields, default=str), parse_constant=lambda _: None)
