"""A chat must get the source's ids."""

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import ASKED, CHATS, shown
from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, Tokens, probe
from tokenseam.errors import TokenseamError


@probe("against-chat", "chats as ids")
def chats(model: CheckedModel, source: CheckedModel) -> Findings:
    if not source.codec.chat_template_origin:
        raise Skip(f"{source.name} has no chat template")
    source.chat_ids(ASKED)
    if model.codec.chat_template_origin:
        model.encode("a")  # Skip the probe, and report no difference, if the model cannot encode at all.
    for messages in CHATS:
        try:
            expected = source.tokens(source.chat_ids(messages))
        except TokenseamError:
            continue
        try:
            actual: Tokens | str = model.tokens(model.chat_ids(messages))
        except TokenseamError as error:
            actual = str(error)
        if isinstance(actual, str) or actual.ids != expected.ids:
            yield Finding(
                "error",
                f"A chat does not get the ids that it gets in {source.name}. Unless the model was trained again on "
                "the new form, its answers get worse.",
                Evidence(shown(messages), expected, actual),
                "Use the source's chat template and tokenizer. If a fine-tune has a format of its own, add "
                "--skip against-chat.",
            )
            return
