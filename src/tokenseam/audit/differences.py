"""Finds where two encoders or two vocabularies differ, and a short input that shows it."""

from collections.abc import Callable, Iterable, Sequence

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.probes import Evidence

Encoder = Callable[[str], list[int]]


def minimal_text(texts: Iterable[str], shows: Callable[[str], bool]) -> str | None:
    """The first text that shows a fault, trimmed at both ends by bisection for as long as it still does."""
    text = next(filter(shows, texts), None)
    if text is None:
        return None
    for at_end in (True, False):
        step = 2 ** (len(text).bit_length() - 1)
        while step:
            # Never trim to blank text or a leading space, which most tokenizers treat specially.
            shorter = text[:-step] if at_end else text[step:].lstrip()
            if shorter.strip() and shows(shorter):
                text = shorter
            step //= 2
    return text


def encoding_difference(
    checked: CheckedModel, expected: Encoder, actual: Encoder, texts: Iterable[str], other: CheckedModel | None = None
) -> Evidence | None:
    """A short text that the encoders differ on. `other` is the model of the actual ids, if not `checked`."""
    text = minimal_text(texts, lambda text: expected(text) != actual(text))
    if text is None:
        return None
    return Evidence(repr(text), checked.tokens(expected(text)), (other or checked).tokens(actual(text)))


def respelled_ids(ours: Sequence[bytes], theirs: Sequence[bytes]) -> list[int]:
    """The ids that both vocabularies have, and spell differently."""
    return [token for token, pair in enumerate(zip(ours, theirs, strict=False)) if all(pair) and pair[0] != pair[1]]


def spelling_difference(ids: Sequence[int], expected: CheckedModel, actual: CheckedModel) -> Evidence:
    shown = list(ids[:3])
    return Evidence(f"the ids {shown}", expected.tokens(shown), actual.tokens(shown))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
