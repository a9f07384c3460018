"""The advice for a vocabulary that is not the source's. A fine-tune must keep the one that it was trained with."""

from tokenseam.audit.checked_model import CheckedModel


def restore(model: CheckedModel, source: CheckedModel) -> str:
    own, original = model.files.vocabulary.markers, source.codec.table
    added = [spelling for spelling, token in own.items() if not original.bytes_of(token)]
    if not (model.is_adapter or added):
        return (
            "For a conversion, convert again from the source's own files. For a fine-tune, keep the tokenizer that it "
            "was trained with, and accept the difference with --skip."
        )
    loss = f", which lacks its {added[0]!r}" if added else ""
    return (
        f"Serve a fine-tune with the tokenizer that it was trained with, and not with the source's{loss}. If this is "
        "that tokenizer, accept the difference with --skip, or train again on ids that agree with the source's."
    )
