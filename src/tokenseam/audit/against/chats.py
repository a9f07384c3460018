"""A chat must get the source's ids."""

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import ASKED, CHATS, Messages, shown
from tokenseam.audit.probes import Evidence, Finding, Findings, NothingToCompare, Skip, Tokens, probe
from tokenseam.errors import TokenseamError


@probe("against-chat", "chats as ids", required=True)
def chats(model: CheckedModel, source: CheckedModel) -> Findings:
    if not (source.codec.chat_template_origin or source.template_error):
        raise NothingToCompare(f"{source.name} has no chat template")
    obstacle = model.why_no_encoder or source.why_no_encoder
    # A vocabulary that cannot encode still has a template, whose text may differ.
    form = _as_text if obstacle else _as_ids
    form(source, ASKED)
    for messages in CHATS:
        try:
            expected = form(source, messages)
        except TokenseamError:
            continue
        try:
            actual = form(model, messages)
        except TokenseamError as error:
            actual = str(error)
        if _compared(actual) != _compared(expected):
            yield Finding(
                "error",
                f"A chat does not get the ids that it gets in {source.name}. Unless the model was trained again on "
                "the new form, its answers get worse.",
                Evidence(shown(messages), expected, actual),
                "For a conversion, use the source's chat template. For a fine-tune, keep the template and the "
                "tokenizer that it was trained with, and add --skip against-chat.",
            )
            return
    if obstacle:
        raise Skip(f"the templates write the same text, but {obstacle}")


def _as_ids(model: CheckedModel, messages: Messages) -> Tokens | str:
    return model.tokens(model.chat_ids(messages))


def _as_text(model: CheckedModel, messages: Messages) -> Tokens | str:
    return repr(model.chat_text(messages))


def _compared(side: Tokens | str) -> object:
    return side if isinstance(side, str) else side.ids
