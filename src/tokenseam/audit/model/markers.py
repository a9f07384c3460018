"""Finds markers that the template writes and the vocabulary lacks, as when it is another model's template."""

import re

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import ANSWERED, FOLLOWED_UP
from tokenseam.audit.model.template import REPLACE, use_declared_format
from tokenseam.audit.probes import Evidence, Finding, Findings, probe

# [INST], <<SYS>> and <think> are left out, since many models were trained on them as text.
_MARKER = re.compile(r"<[|｜][^\s<>|｜]+[|｜]>|</?s>|<[be]os>|<(?:start|end)_of_\w+>|<reserved_\d+>")


def unknown_markers(model: CheckedModel) -> list[str]:
    written = _MARKER.findall(model.render(FOLLOWED_UP) + model.render(ANSWERED, False))
    return [each for each in dict.fromkeys(written) if each not in model.files.vocabulary.markers]


@probe("template-unknown-marker", "the template's markers")
def unknown_marker(model: CheckedModel) -> Findings:
    if unknown := unknown_markers(model):
        # Some models, such as Zephyr, did learn their role markers as text. But their turns end in a real token.
        can_end = model.end_of_turn is not None or model.codec.end_of_answer is not None
        effect = "That is right only if the model was trained so." if can_end else "No token ends the assistant's turn."
        yield Finding(
            "warning" if can_end else "error",
            f"The chat template writes {', '.join(unknown[:5])}, which this vocabulary splits into text: the template "
            f"may be another model's. {effect}",
            Evidence(repr(unknown[0]), "one token", model.tokens_of(unknown[0])),
            f"{REPLACE} If a fine-tune added these tokens, use the tokenizer that it saved.",
            use_declared_format(model),
        )
