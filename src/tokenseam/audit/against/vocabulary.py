"""Each id must spell what it spells in the source, and each text must get the source's ids."""

import re

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import TEXTS
from tokenseam.audit.differences import counted, encoding_difference, respelled_ids, spelling_difference
from tokenseam.audit.probes import Evidence, Finding, Findings, probe
from tokenseam.text.formats.gguf_tokens import PADDING

RESTORE = "Convert the model again from the source's own files, or copy the source's tokenizer files over these."
_PADDING = re.compile(PADDING.pattern.encode())


@probe("against-vocabulary", "each id's spelling")
def vocabulary(model: CheckedModel, source: CheckedModel) -> Findings:
    ours, theirs = model.codec.table, source.codec.table
    own, original = (
        [b"" if _PADDING.fullmatch(data) else data for data in table.token_bytes] for table in (ours, theirs)
    )
    changed, special = respelled_ids(own, original), theirs.special_ids | ours.special_ids
    if plain := [token for token in changed if token not in special]:
        message = (
            f"This vocabulary spells {counted(len(plain), 'id')} otherwise than {source.name}, which garbles text."
        )
        yield Finding("error", message, spelling_difference(plain, source, model), RESTORE)
    elif changed:
        yield Finding(
            "warning",
            f"This vocabulary renames {counted(len(changed), 'special token')} of {source.name}. Text written for "
            "the one is split into pieces by the other.",
            spelling_difference(changed, source, model),
            f"Nothing, if a fine-tune gave reserved tokens a use. Otherwise: {RESTORE}",
        )
    if lost := _only_in(original, own):
        yield Finding(
            "error",
            f"This vocabulary lacks {counted(len(lost), 'token')} of {source.name}. The model can still write such "
            "an id, which then spells nothing, and its text is split into other ids.",
            Evidence(f"the ids {lost[:3]}", source.tokens(lost[:3]), "no such tokens"),
            RESTORE,
        )
    if added := _only_in(own, original):
        yield Finding(
            "note",
            f"This vocabulary has {counted(len(added), 'token')} more than {source.name}.",
            Evidence(f"the ids {added[:3]}", "no such tokens", model.tokens(added[:3])),
            "Nothing, if their embeddings were trained. Serve the model with its own tokenizer, not the source's.",
        )


@probe("against-ids", "ids on the corpus")
def ids(model: CheckedModel, source: CheckedModel) -> Findings:
    if evidence := encoding_difference(source, source.encode, model.encode, TEXTS, model):
        count = sum(source.encode(text) != model.encode(text) for text in TEXTS)
        yield Finding(
            "error",
            f"Text gets other ids than in {source.name}, in {count} of {len(TEXTS)} samples. The model reads such text "
            "in pieces that it was not trained on.",
            evidence,
            RESTORE + (" In a GGUF file, tokenizer.ggml.pre decides how text is split." if model.is_gguf else ""),
        )


def _only_in(table: list[bytes], other: list[bytes]) -> list[int]:
    return [token for token, data in enumerate(table) if data and not (token < len(other) and other[token])]
