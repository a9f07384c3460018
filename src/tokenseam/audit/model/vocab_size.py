"""Each id needs a row of the embedding table, and each trained row needs a token. Spare rows are fine."""

from collections.abc import Sequence
from pathlib import Path

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.differences import counted
from tokenseam.audit.embedding_rows import declared_rows, lost_rows, stored_rows, trained_ids
from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe


@probe("vocab-size", "the embedding table")
def vocab_size(model: CheckedModel) -> Findings:
    stored = stored_rows(model)
    rows, origin = stored or declared_rows(model)
    table, trained = model.codec.table.token_bytes, set() if stored else trained_ids(model)
    if beyond := [token for token in range(rows, len(table)) if table[token] and token not in trained]:
        if model.is_adapter and not stored and not Path(model.name, "adapter_model.safetensors").expanduser().exists():
            raise Skip("the adapter adds tokens, and has no adapter_model.safetensors on disk to show their rows")
        yield Finding(
            "error",
            f"The vocabulary has {counted(len(beyond), 'id')} beyond the {rows:,} rows of the embedding table (by "
            f"{origin}). A prompt that holds one fails, or takes the server down.",
            Evidence(repr(model.files.spelling_of(beyond[0])), f"an id below {rows}", model.tokens(beyond[:1])),
            f"Use the tokenizer that was saved with these weights, or call resize_token_embeddings({len(table)}) and "
            "train the new rows"
            + (", which PEFT saves under trainable_token_indices or modules_to_save." if model.is_adapter else "."),
        )
    elif new := sorted(token for token in trained if token >= rows and model.codec.table.bytes_of(token)):
        yield Finding(
            "note",
            f"The adapter holds the rows of {counted(len(new), 'added token')}, but not the resized embedding table. "
            "PEFT loads it only onto a base that is resized first, and tokenseam cannot run it.",
            Evidence("trainable_token_indices", f"ids below {rows}, or a saved table", model.tokens(new[:3])),
            "Save the adapter with save_embedding_layers=True, so that it loads anywhere.",
        )


@probe("vocab-size", "the rows that an adapter trained")
def adapter_rows(model: CheckedModel) -> Findings:
    if not model.is_adapter:
        return
    lost: Sequence[int] = sorted(token for token in trained_ids(model) if not model.codec.table.bytes_of(token))
    if not lost and (stored := stored_rows(model)):
        lost = lost_rows(model, stored.size, declared_rows(model).size)
    if lost:
        yield unreachable_rows(model, lost)


def unreachable_rows(model: CheckedModel, rows: Sequence[int]) -> Finding:
    return Finding(
        "error",
        f"The model was trained with {counted(len(rows), 'row')} of the embedding table that no token of "
        f"{model.files.vocabulary_file} reaches. The tokens that it learnt there are split into pieces in a prompt, "
        "and spell nothing in a reply.",
        Evidence(f"the ids {list(rows[:3])}", "the tokens that the fine-tune added", "no such tokens"),
        "Save the tokenizer of the training run beside the weights, with save_pretrained. The base's lacks these.",
    )
