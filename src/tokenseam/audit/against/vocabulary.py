"""Each id must spell what it spells in the source, and each text must get the source's ids."""

import re

from tokenseam.audit.against.advice import restore
from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import TEXTS
from tokenseam.audit.differences import counted, encoding_difference, respelled_ids, spelling_difference
from tokenseam.audit.embedding_rows import embedding_rows, lost_rows
from tokenseam.audit.model.vocab_size import unreachable_rows
from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe
from tokenseam.text.formats.gguf_tokens import PADDING

_PADDING = re.compile(PADDING.pattern.encode())


@probe("against-vocabulary", "each id's spelling", required=True)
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
        yield Finding("error", message, spelling_difference(plain, source, model), restore(model, source))
    elif changed:
        yield Finding(
            "warning",
            f"This vocabulary renames {counted(len(changed), 'special token')} of {source.name}. Text written for "
            "the one is split into pieces by the other.",
            spelling_difference(changed, source, model),
            "Nothing, if a fine-tune gave reserved tokens a use. Otherwise convert again from the source's own files.",
        )
    if lost := _only_in(original, own):
        yield Finding(
            "error",
            f"This vocabulary lacks {counted(len(lost), 'token')} of {source.name}. The model can still write such "
            "an id, which then spells nothing, and its text is split into other ids.",
            Evidence(f"the ids {lost[:3]}", source.tokens(lost[:3]), "no such tokens"),
            restore(model, source),
        )
    if added := _only_in(own, original):
        yield Finding(
            "note",
            f"This vocabulary has {counted(len(added), 'token')} more than {source.name}.",
            Evidence(f"the ids {added[:3]}", "no such tokens", model.tokens(added[:3])),
            "Nothing, if their embeddings were trained. Serve the model with its own tokenizer, not the source's.",
        )


@probe("against-ids", "ids on the corpus", required=True)
def ids(model: CheckedModel, source: CheckedModel) -> Findings:
    if obstacle := model.why_no_encoder or source.why_no_encoder:
        raise Skip(obstacle)
    if evidence := encoding_difference(source, source.encode, model.encode, TEXTS, model):
        count = sum(source.encode(text) != model.encode(text) for text in TEXTS)
        yield Finding(
            "error",
            f"Text gets other ids than in {source.name}, in {count} of {len(TEXTS)} samples. The model reads such text "
            "in pieces that it was not trained on.",
            evidence,
            restore(model, source)
            + (" In a GGUF file, tokenizer.ggml.pre decides how text is split." if model.is_gguf else ""),
        )


@probe("against-vocabulary", "the rows that a fine-tune added")
def resized_table(model: CheckedModel, source: CheckedModel) -> Findings:
    if model.is_adapter:
        return  # The probe for vocab-size compares an adapter with its base.
    try:
        rows, original = (embedding_rows(each).size for each in (model, source))
    except Skip:
        return  # A vocabulary without weights has no table.
    if lost := lost_rows(model, rows, original):
        yield unreachable_rows(model, lost)


def _only_in(table: list[bytes], other: list[bytes]) -> list[int]:
    return [token for token, data in enumerate(table) if data and not (token < len(other) and other[token])]
