"""A chat template must exist, run, keep every message, and match the format that the model's files declare."""

from collections.abc import Sequence

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import ASKED, CHATS, FOLLOWED_UP, INSTRUCTED, Messages, chat, shown
from tokenseam.audit.probes import Evidence, Finding, Findings, Repair, Severity, Skip, probe
from tokenseam.checkpoint.rt_info import TOKENIZER_XML
from tokenseam.errors import TokenseamError
from tokenseam.text.chat.sources import Templates, own_templates

SUPPLY = "Give vLLM --chat-template FILE, and llama-server --chat-template-file FILE."
REPLACE = "Use the template that the model was trained with, and try it with --chat-template."

# The contents are digits, which survive a template's trimming and changes of case.
_LABELLED = (
    chat(user="7001", assistant="7002", user2="7003"),
    chat(system="7001", user="7002"),
    chat(user="7001", assistant="7002", tool="7003"),
)


@probe("template-missing", "the chat template")
def missing(model: CheckedModel) -> Findings:
    if model.templates or model.template_error or model.files.vocabulary.mistral_tokenizer:
        return
    chatml = model.tokens_of(model.as_chatml(ASKED))
    effect = "vLLM refuses chats, and llama-server silently writes them in ChatML"
    if declared := model.declared_format:
        yield Finding(
            "error",
            f"This is a chat model ({declared.origin}), but it has no chat template. {effect}, in which the model "
            "talks to itself.",
            Evidence(shown(ASKED), model.tokens_of(model.render(ASKED, True, declared)), chatml),
            f"Write the declared format as a template. {SUPPLY}",
            use_declared_format(model),
        )
    else:
        yield Finding(
            "note",
            f"The model has no chat template, which is right only for a base model. {effect}.",
            Evidence(shown(ASKED), "a refusal", chatml),
            f"For a base model, use completions. A chat model needs the template that it was trained with. {SUPPLY}",
        )


@probe("template-error", "rendering a chat")
def error(model: CheckedModel) -> Findings:
    """Only chats without a system message are tried, since a template may refuse that role."""
    cause, messages = model.template_error, ASKED
    for messages in () if cause else (ASKED, FOLLOWED_UP):
        try:
            model.render(messages)
        except TokenseamError as failure:
            cause = str(failure)
            break
    if cause:
        yield Finding(
            "error",
            "The chat template cannot write an ordinary chat, so chats fail, or fall back to another format.",
            Evidence(shown(messages), "a prompt", cause),
            REPLACE,
            use_declared_format(model),
        )


@probe("template-drops-message", "each role's content")
def drops_message(model: CheckedModel) -> Findings:
    model.render(ASKED)
    reported = set()
    for messages in _LABELLED:
        try:
            text = model.render(messages)
        except TokenseamError:
            continue  # A template that refuses the chat drops nothing silently.
        for role, content in (each.values() for each in messages):
            if content not in text and role not in reported:
                reported.add(role)
                yield Finding(
                    # A dropped tool message affects only clients that send tool results.
                    "warning" if role == "tool" else "error",
                    f"The chat template silently leaves out a message whose role is {role!r}, so the model answers "
                    "without having seen it.",
                    Evidence(shown(messages), f"a prompt that holds {content!r}, or a refusal", model.tokens_of(text)),
                    f"Give the template a branch for {role!r}, or have it call raise_exception there. Until then, put "
                    "that text in a user's message.",
                    use_declared_format(model),
                )


@probe("template-format", "the format that the configs declare")
def declared_format(model: CheckedModel) -> Findings:
    if declared := model.declared_format:
        # These chats have a system message, so that a different default one does not count as a difference.
        chats = [INSTRUCTED, [INSTRUCTED[0], *FOLLOWED_UP]]
        effect = "The model gets chats in a form that it was not trained on."
        yield from _compared(model, declared, chats, "error", effect, f"Use the declared format. {SUPPLY}")


@probe("template-format", "the model's other templates")
def other_copies(model: CheckedModel) -> Findings:
    model.require_template()
    files = model.files
    if model.is_template_given:
        if (own := own_templates(files)) and own != model.declared_format:
            effect = "Unless the model's own is faulty, it gets chats in a form that it was not trained on."
            yield from _compared(model, own, CHATS, "warning", effect, "Drop --chat-template, or correct it.")
        return
    copies = {
        "tokenizer_config.json": files.config.options.get("chat_template"),
        "chat_template.json": files.source.config("chat_template.json").get("chat_template"),
        f"rt_info of {TOKENIZER_XML}": files.rt_info.get("chat_template"),
        "GGUF metadata": files.gguf.get("chat_template"),
    }
    for origin, source in copies.items():
        if source and isinstance(source, str) and model.templates and origin != model.templates.origin:
            copy, effect = Templates({"default": source}, origin), "Engines differ in which of the two they read."
            yield from _compared(model, copy, CHATS, "warning", effect, "Keep the right one in both places.")


def use_declared_format(model: CheckedModel) -> Repair | None:
    declared = model.declared_format
    return None if declared is None else lambda repaired: repaired.templates.update(declared.by_name)


def _compared(
    model: CheckedModel, other: Templates, chats: Sequence[Messages], severity: Severity, effect: str, fix: str
) -> Findings:
    origin, is_compared = model.require_template().origin, False
    for messages in chats:
        try:
            expected, actual = (model.tokens_of(model.render(messages, True, each)) for each in (other, None))
        except TokenseamError:
            continue
        is_compared = True
        if expected != actual:
            message = f"The chat template ({origin}) writes other tokens than the model's ({other.origin}). {effect}"
            evidence = Evidence(shown(messages), expected, actual)
            yield Finding(severity, message, evidence, fix, use_declared_format(model))
            return
    if not is_compared:
        yield Skip(f"the templates in {origin} and {other.origin} have no chat in common")
