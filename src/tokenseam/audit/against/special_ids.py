"""BOS, the stop ids and the markers must be the source's."""

from tokenseam.audit.against.advice import restore
from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import QUESTION
from tokenseam.audit.differences import counted
from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe


@probe("against-special-ids", "what is added to plain text", required=True)
def added(model: CheckedModel, source: CheckedModel) -> Findings:
    if obstacle := model.why_no_encoder or source.why_no_encoder:
        raise Skip(obstacle)
    edges = [(each.added_bos(), list(each.files.vocabulary.suffix_ids)) for each in (model, source)]
    if edges[0] != edges[1]:
        yield Finding(
            "error",
            f"Plain text gets another BOS or EOS than in {source.name}, so every completion starts from other ids.",
            Evidence(repr(QUESTION), *(each.tokens(each.codec.encode(QUESTION)) for each in (source, model))),
            "Give add_bos_token, add_eos_token and their ids the source's values, unless a fine-tune was trained so.",
        )


@probe("against-special-ids", "the stop ids", required=True)
def stop_ids(model: CheckedModel, source: CheckedModel) -> Findings:
    # llama.cpp recognizes some stop tokens by their spelling, so a GGUF file need not name those.
    own, original = sorted({*model.declared_stop_ids, *model.files.vocabulary.end_ids}), source.declared_stop_ids
    if lost := [token for token in original if token not in own]:
        yield Finding(
            # A fine-tune may end on another token, so this is an error only if its template still writes a lost one.
            "error" if model.end_of_turn in lost or not own else "warning",
            f"{source.name} stops on {source.named(lost)}, and this model's files do not. Where the model still "
            "writes that, generation runs on.",
            Evidence("the stop ids", source.tokens(original), model.tokens(own) if own else "none"),
            "Add the ids to eos_token_id in generation_config.json. A GGUF file has room for three: "
            "tokenizer.ggml.eos_token_id, eot_token_id and eom_token_id.",
        )


@probe("against-special-ids", "the control tokens", required=True)
def markers(model: CheckedModel, source: CheckedModel) -> Findings:
    own, table = model.files.vocabulary.markers, model.codec.table
    lost = [
        spelling
        for spelling, token in source.files.vocabulary.markers.items()
        if token in source.codec.table.control_ids
        and table.bytes_of(token) == spelling.encode()
        and spelling not in own
    ]
    if lost:
        yield Finding(
            "error",
            f"This vocabulary holds {counted(len(lost), 'control token')} of {source.name} as ordinary text, so a "
            "template's markers are split into pieces.",
            Evidence(repr(lost[0]), source.tokens_of(lost[0]), model.tokens_of(lost[0])),
            restore(model, source),
        )
