"""Goes once through a data set, and keeps a count and the first example of each fault."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.dataset import faults
from tokenseam.audit.dataset.chat_markup import read_chat_markup
from tokenseam.audit.dataset.example_checks import ExampleChecks
from tokenseam.audit.dataset.faults import Fault, Found
from tokenseam.audit.dataset.text_checks import message_faults, raw_text_faults, row_text
from tokenseam.audit.differences import Encoder, encoding_difference
from tokenseam.audit.model.loaders import load_auto_tokenizer
from tokenseam.audit.probes import Evidence, Skip
from tokenseam.dataset.encoding import examples_of
from tokenseam.dataset.progress import with_progress
from tokenseam.dataset.records import place
from tokenseam.dataset.rows import Row, read_dataset
from tokenseam.errors import TokenseamError
from tokenseam.text.examples import TrainingExample, learned_spans

# AutoTokenizer is slower than all the rest of the check, so a large file is compared on a sample.
ALWAYS_COMPARED, THEN_ONE_IN = 1000, 50


class DatasetScan:
    def __init__(self, model: CheckedModel, path: Path, max_length: int | None = None) -> None:
        self.model, self.max_length = model, max_length
        self.rows = self.compared_rows = 0
        self.counts: Counter[Fault] = Counter()
        self.examples: dict[Fault, Evidence] = {}
        self.why_not_compared: Skip | None = None
        self._path, self._chat = path, read_chat_markup(model.codec)
        self._auto: Encoder | None = None
        try:
            self._auto = partial(load_auto_tokenizer(model).encode, add_special_tokens=False, verbose=False)
        except Skip as reason:
            self.why_not_compared = reason
        self._checks = ExampleChecks(model, self._chat, self._auto, max_length)
        for row in with_progress(read_dataset(path, self._unreadable), path, "Checking"):
            self._count(row.place, self._faults(row))

    def _unreadable(self, line: int, error: TokenseamError) -> None:
        where = place(self._path, line)
        self._count(where, [(faults.UNREADABLE, Evidence("", "a row", str(error).removeprefix(f"{where}: ")))])

    def _count(self, where: str, found: Iterable[Found]) -> None:
        self.rows += 1
        seen = set()
        for fault, evidence in found:
            seen.add(fault)
            if fault not in self.examples:
                self.examples[fault] = evidence._replace(input=", ".join(filter(None, (where, evidence.input))))
        self.counts.update(seen)

    def _faults(self, row: Row) -> Iterator[Found]:
        yield from message_faults(self.model, row)
        if row.input_ids is None and row.text is None and not _has_answer(row):
            yield faults.NOTHING_LEARNED, Evidence("", "an answer after the prompt", "none")
            return
        try:
            examples = self._examples(row)
            yield from self._cut(examples)
            yield from (self._text_faults if row.input_ids is None else self._id_faults)(row, examples)
        except TokenseamError as error:
            yield faults.REFUSED, Evidence("", "ids", str(error).removeprefix(f"{row.place}: "))

    def _examples(self, row: Row) -> list[TrainingExample]:
        if row.messages is None or row.input_ids is not None:
            return examples_of(self.model.codec, row)
        # A chat's ids are right as tokenseam makes them, so only their number matters.
        length = self.max_length or math.inf
        return self.model.codec.encode_training_chat_over(length, row.messages, row.tools, row.template_kwargs)

    def _cut(self, examples: list[TrainingExample]) -> Iterator[Found]:
        limit = self.max_length
        for example in examples:
            if limit and len(ids := example["input_ids"]) > limit:
                ends = [end for _, end in learned_spans(example["labels"]) if end > limit]
                # Only the newline after a stop id may be lost.
                if ends and self.model.codec.decode(ids[limit : ends[-1]]).strip():
                    yield faults.CUT, Evidence("", f"at most {limit:,} tokens", f"{len(ids):,} tokens")

    def _id_faults(self, row: Row, examples: list[TrainingExample]) -> Iterator[Found]:
        self.compared_rows += 1
        for example in examples:
            yield from self._checks.faults(example)
            yield from self._checks.other_ids(example)
        yield from self._checks.other_chat(row, examples[0]["input_ids"])

    def _text_faults(self, row: Row, examples: list[TrainingExample]) -> Iterator[Found]:
        if row.messages is None:
            yield from raw_text_faults(self.model, row, self._checks.is_chat(examples[0]["input_ids"]))
            yield from self._checks.faults(examples[0])
        elif self._chat.unstopped_end:
            yield faults.STOP_UNWRITTEN, Evidence("", "a stop id", self.model.tokens(self._chat.unstopped_end))
        if self._auto and (self.rows <= ALWAYS_COMPARED or self.rows % THEN_ONE_IN == 0):
            self.compared_rows += 1
            yield from self._compared(row, self._auto)

    def _compared(self, row: Row, auto: Encoder) -> Iterator[Found]:
        text, fault = row_text(row), faults.AUTO_TOKENIZER
        if row.messages is not None:
            # The last answer follows its prompt, since some templates drop a message from a finished chat.
            asked, codec = row.without_answer().messages or [], self.model.codec
            text = codec.render_chat(asked, row.tools, template_kwargs=row.template_kwargs) + (row.answer or "")
        if self.model.encode(text) != auto(text):
            # Only the first is worth trimming to a short example.
            evidence = self.examples.get(fault) or encoding_difference(self.model, self.model.encode, auto, [text])
            assert evidence
            yield fault, evidence


def _has_answer(row: Row) -> bool:
    if row.messages is None:
        return row.completion is not None
    return any(each.get("role") == "assistant" and each.get("weight") != 0 for each in row.messages[1:])
