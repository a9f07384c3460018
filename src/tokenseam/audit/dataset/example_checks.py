"""Checks ids and labels that a user made, in any way, against how the model is served."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from os.path import commonprefix

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.dataset import faults
from tokenseam.audit.dataset.chat_markup import ChatMarkup, ending_ids, unspaced
from tokenseam.audit.dataset.faults import Found
from tokenseam.audit.differences import Encoder
from tokenseam.audit.probes import Evidence, Tokens
from tokenseam.dataset.rows import Row
from tokenseam.errors import TokenseamError
from tokenseam.text.examples import IGNORED, TrainingExample, learned_spans

_SHOWN = 4
_SHOWN_CHARACTERS = 60


class ExampleChecks:
    def __init__(self, model: CheckedModel, chat: ChatMarkup, auto: Encoder | None, max_length: int | None) -> None:
        self._model, self._codec, self._chat, self._auto, self._max_length = model, model.codec, chat, auto, max_length
        self._ending_ids = ending_ids(model.codec)

    def is_chat(self, ids: Sequence[int]) -> bool:
        header = self._chat.header
        return bool(header) and (not self._chat.turn_ids.isdisjoint(ids[1:]) or header in self._text(ids))

    def faults(self, example: TrainingExample) -> Iterator[Found]:
        ids, labels = example["input_ids"], example["labels"]
        is_chat, spans = self.is_chat(ids), learned_spans(labels)
        yield from self._bos(ids, is_chat)
        if not spans:
            yield faults.NOTHING_LEARNED, Evidence("", "labels on the answer", "every label is -100")
        elif wrong := [at for at, label in enumerate(labels) if label not in (IGNORED, ids[at])]:
            at = wrong[0]
            yield faults.OTHER_LABELS, Evidence(f"position {at}", f"{ids[at]} or -100", str(labels[at]))
        else:
            for start, end in spans:
                yield from self._ending(ids, start, end, end == spans[-1][1])
            if is_chat:
                yield from self._layout(ids, spans)

    def _bos(self, ids: list[int], is_chat: bool) -> Iterator[Found]:
        bos = self._codec.bos_token_id
        served = self._chat.first_ids if is_chat else self._codec.files.vocabulary.prefix_ids
        if bos is not None and ids[:2] == [bos, bos]:
            yield faults.BOS_DOUBLED, Evidence("", self._tokens(ids[1:_SHOWN]), self._tokens(ids[:_SHOWN]))
        elif bos is not None and list(served[:1]) == [bos] != ids[:1]:
            yield faults.BOS_MISSING, Evidence("", self._tokens([bos, *ids[:_SHOWN]]), self._tokens(ids[:_SHOWN]))

    def _ending(self, ids: list[int], start: int, end: int, is_last: bool) -> Iterator[Found]:
        learned = ids[start:end]
        stop = next((at for at in reversed(range(len(learned))) if learned[at] in self._ending_ids), None)
        # A template may write a newline, another marker or the next header after its stop id.
        if stop is not None and self._words(learned[stop + 1 :]) in self._chat.header:
            if not self._words(learned[:stop]):
                yield faults.EMPTY_ANSWER, Evidence("", "an answer", self._tokens(learned[:_SHOWN]))
            return
        last = learned[-_SHOWN:]
        if masked := [token for token in ids[end : end + 1] if token in self._ending_ids]:
            yield faults.STOP_MASKED, Evidence("the last labels", self._tokens(last + masked), self._tokens(last))
        elif end == len(ids) == self._max_length:
            yield faults.CUT, Evidence(f"its {end:,} tokens", "a stop id at the end", self._tokens(last))
        elif is_last:
            expected = self._tokens(last + self._model.stop_ids[:1])
            yield faults.STOP_MISSING, Evidence("the last labels", expected, self._tokens(last))

    def _layout(self, ids: list[int], spans: list[tuple[int, int]]) -> Iterator[Found]:
        header = self._chat.header
        if header not in self._text(ids):
            if len(ids) != self._max_length:
                yield faults.OTHER_FORMAT, Evidence("", f"a reply after {header!r}", self._quoted(ids[-20:]))
            return
        # Some masks take in the reply's header, which is harmless.
        first = spans[0][0]
        before_header = self._text(ids).partition(header)[0]
        starts = [first] if len(self._text(ids[:first])) < len(before_header) else []
        starts += [start for start, end in spans if header in self._text(ids[start:end]).strip()[1:-1]]
        if starts:
            learned = self._tokens(ids[starts[0] : starts[0] + 2 * _SHOWN])
            yield faults.PROMPT_LEARNED, Evidence(f"the labels from position {starts[0]}", "an answer", learned)

    def other_ids(self, example: TrainingExample) -> Iterator[Found]:
        """Each text between two control ids must have the vocabulary's ids, whole or cut where the labels start."""
        ids, end = example["input_ids"], 0
        seams = [start for start, _ in learned_spans(example["labels"])]
        for is_control, group in groupby(ids, self._codec.table.control_ids.__contains__):
            run = list(group)
            start, end = end, end + len(run)
            if is_control or (expected := self._encoded(run)) == run:
                continue
            bounds = pairwise([start, *(seam for seam in seams if start < seam < end), end])
            if [token for first, last in bounds for token in self._encoded(ids[first:last])] == run:
                continue
            shared = len(commonprefix([expected, run]))  # noqa: RUF071 (these are not paths)
            # A row that was cut may end inside a word or a character.
            if end < len(ids) or shared < len(run) - _SHOWN:
                text = self._spelled(run)
                is_autos = self._auto and run in (self._auto(text), self._auto(text.removeprefix(" ")))
                evidence = self._difference(f"position {start + shared}", expected, run)
                yield faults.AUTO_TOKENIZER if is_autos else faults.OTHER_IDS, evidence

    def other_chat(self, row: Row, ids: list[int]) -> Iterator[Found]:
        """Compare a tokenized row with the messages that it kept, unless the template writes the day's date."""
        if row.messages is None or "strftime_now" in (self._codec.chat_template or ""):
            return
        bos = self._codec.bos_token_id

        def text(ids: list[int]) -> str:
            return self._text([token for at, token in enumerate(ids) if token != bos or at > 1])

        expected = self._codec.encode_chat(row.messages, row.tools, False, template_kwargs=row.template_kwargs)
        if text(expected).startswith(text(ids)) or text(ids).startswith(text(expected)):
            return
        with suppress(TokenseamError):
            ours = self._codec.encode_training_chat(row.messages, row.tools, template_kwargs=row.template_kwargs)
            if any(each["input_ids"][: len(ids)] == ids for each in ours):
                return
        yield faults.OTHER_FORMAT, self._difference("its messages", expected, ids)

    def _difference(self, what: str, expected: list[int], actual: list[int]) -> Evidence:
        start = max(len(commonprefix([expected, actual])) - 2, 0)  # noqa: RUF071 (these are not paths)
        return Evidence(what, *(self._tokens(each[start : start + 2 * _SHOWN]) for each in (expected, actual)))

    def _encoded(self, ids: Sequence[int]) -> list[int]:
        return self._codec.encode_literal(self._spelled(ids))

    def _spelled(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._codec.table.token_bytes.__getitem__, ids)).decode(errors="replace")

    def _text(self, ids: Sequence[int]) -> str:
        return unspaced(self._spelled(ids))

    def _words(self, ids: Sequence[int]) -> str:
        return self._text([token for token in ids if token not in self._codec.table.control_ids]).strip()

    def _quoted(self, ids: Sequence[int]) -> str:
        return repr(self._spelled(ids)[-_SHOWN_CHARACTERS:])

    def _tokens(self, ids: Sequence[int]) -> Tokens:
        return self._model.tokens(ids)
