"""Finds text that changes when it is encoded and decoded."""

from unicodedata import normalize

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import TEXTS
from tokenseam.audit.differences import minimal_text
from tokenseam.audit.probes import Evidence, Finding, Findings, probe


@probe("roundtrip", "encoding, then decoding")
def roundtrip(model: CheckedModel) -> Findings:
    def back(text: str) -> str:
        return model.codec.decode(model.encode(text))

    def normalized(text: str) -> str:
        """Ignore what loses nothing: a composed accent, and a leading space that looks like the dummy space."""
        return normalize("NFC", text.removeprefix(" ") if model.codec.table.dummy_space else text)

    if text := minimal_text(TEXTS, lambda text: normalized(back(text)) != normalized(text)):
        yield Finding(
            "warning",
            f"Some text changes on its way through the vocabulary: {text!r} comes back as {back(text)!r}. "
            "The model cannot see or copy such text exactly.",
            Evidence(repr(text), repr(text), model.tokens_of(text)),
            f"If the model was trained so, nothing. Otherwise restore its original {model.files.vocabulary_file}.",
        )
