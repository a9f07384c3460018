"""A prompt has exactly one BOS if the model wants one."""

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import ASKED, FOLLOWED_UP, QUESTION, shown
from tokenseam.audit.probes import Evidence, Finding, Findings, RepairedFiles, probe

# Jinja drops the newline after the comment, so the original template can start on a line of its own.
_WRITE_BOS = "{{ bos_token }}{# Chats start with BOS, as plain text does. #}\n"
_DROP_BOS = (
    "{{% set whole_chat %}}\n{}{{% endset %}}\n"
    "{{{{ whole_chat[bos_token | length :] if whole_chat.startswith(bos_token * 2) else whole_chat }}}}"
)


@probe("bos-doubled", "a chat's first ids")
def doubled(model: CheckedModel) -> Findings:
    ids, bos = model.encode(model.render(ASKED)), model.codec.bos_token_id

    def drop_one(repaired: RepairedFiles) -> None:
        repaired.templates["default"] = _DROP_BOS.format(repaired.templates["default"].removesuffix("\n"))

    if ids[:2] == [bos, bos]:
        yield Finding(
            "error",
            "The chat template writes BOS twice, so every chat starts in a way that the model never saw.",
            Evidence(shown(ASKED), model.tokens(ids[1:]), model.tokens(ids)),
            "Remove one from the template.",
            drop_one,
        )
    elif (added := model.added_bos()) and ids[: len(added)] == added:
        yield Finding(
            "warning",
            "The chat template writes BOS, and the tokenizer adds one. Code that renders a chat and then encodes it, "
            "or sends it to /v1/completions, gets two, and answers get worse.",
            Evidence(shown(ASKED), model.tokens(ids), model.tokens(added + ids)),
            "Leave the files as they are. Encode a rendered chat with add_special_tokens=False, which vLLM's "
            "/v1/completions takes too, or use the chat route.",
        )


@probe("bos-missing", "a chat's first ids")
def missing_from_chats(model: CheckedModel) -> Findings:
    ids, added = model.encode(model.render(ASKED)), model.added_bos()

    def write_one(repaired: RepairedFiles) -> None:
        if model.files.id_of(model.files.named.get("bos_token")) == added[0]:
            repaired.templates["default"] = _WRITE_BOS + repaired.templates["default"]
        else:  # The template may be writing a BOS that has no name, or the wrong one.
            repaired.tokenizer_config["bos_token"] = model.files.spelling_of(added[0])

    # If the files declare a chat format, that format decides whether chats have BOS.
    if added and added[0] not in ids and not model.declared_format:
        yield Finding(
            "warning",
            "Plain text starts with BOS, but the chat template writes none. transformers and vLLM add nothing to a "
            "chat, so it runs without BOS there, and with it in llama.cpp.",
            Evidence(shown(ASKED), model.tokens(added + ids), model.tokens(ids)),
            "If the model's chats were trained with BOS, start the template with {{ bos_token }}.",
            write_one,
        )


@probe("bos-missing", "plain text's first ids")
def missing_from_text(model: CheckedModel) -> Findings:
    bos = model.codec.bos_token_id
    if model.added_bos() or bos is None:
        return
    if model.files.config.options.get("add_bos_token") is True:
        reason = "tokenizer_config.json has add_bos_token"
    elif model.templates and _opens_chats_only(model, bos):
        reason = "every chat starts with one"
    else:
        return
    ids = model.encode(QUESTION)
    yield Finding(
        "warning",
        f"Plain text gets no BOS from {model.files.vocabulary_file}, though {reason}. Completions and scores then "
        "run without it, which many models cannot bear.",
        Evidence(repr(QUESTION), model.tokens([bos, *ids]), model.tokens(ids)),
        "If the model was trained with BOS, start plain prompts with it, or have the vocabulary add it: by the "
        "post_processor of tokenizer.json, else by add_bos_token.",
    )


def _opens_chats_only(model: CheckedModel, bos: int) -> bool:
    """Whether BOS appears once, at the start of a chat. Some models call the token that opens each turn BOS."""
    ids = model.encode(model.render(FOLLOWED_UP))
    return ids[:1] == [bos] and ids.count(bos) == 1
