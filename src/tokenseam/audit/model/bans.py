"""Warns that a banned word or stop word gets BOS or EOS when it is encoded like a prompt."""

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.probes import Evidence, Finding, Findings, probe

_WORD = "the"


@probe("ban-special-tokens", "a word's default encoding")
def ban_special_tokens(model: CheckedModel) -> Findings:
    bare, default = model.encode(_WORD), model.codec.encode(_WORD)
    if bare != default:
        yield Finding(
            "warning",
            f"The default encoding of a word {'starts with BOS' if model.added_bos() else 'ends with EOS'}. A ban or "
            "a stop sequence made from it never matches, so the word is still written.",
            Evidence(repr(_WORD), model.tokens(bare), model.tokens(default)),
            "Encode such words with add_special_tokens=False, both bare and after a space, as "
            "Codec.bad_words_token_ids does. --server shows whether a server's bans hold.",
        )
