"""A generation prompt must begin the assistant's turn just as a written turn begins."""

import json
import re
from contextlib import suppress

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import ANSWER, ANSWERED, ASKED, FOLLOW_UP, FOLLOWED_UP, QUESTION, shown
from tokenseam.audit.model.template import use_declared_format
from tokenseam.audit.probes import Evidence, Finding, Findings, RepairedFiles, Skip, probe
from tokenseam.errors import TokenseamError

# A generation prompt may open or close a reasoning block that finished turns leave out.
_REASONING = re.compile(r"(\s*[<\[][^\s<>\[\]]*think[^\s<>\[\]]*[>\]])+\s*$", re.IGNORECASE)
_THOUGHT = "ProbeThought"
_CALL = {"id": "probeid01", "type": "function", "function": {"name": "probe", "arguments": {}}}


@probe("template-generation-prompt", "the start of the assistant's turn")
def generation_prompt(model: CheckedModel) -> Findings:
    whole, prompt, closed = model.render(ANSWERED, False), model.render(ASKED), model.render(ASKED, False)
    opening, found, _ = whole.rpartition(ANSWER)
    if not found:
        raise Skip("the chat template leaves out the assistant's message")
    if "".join(opening.split()) != "".join(prompt.split()) and _begins_a_turn_that_reasons(model, prompt):
        return
    if _REASONING.search(prompt):
        prompt, opening = (_REASONING.sub("", each).rstrip() for each in (prompt, opening))
    evidence = Evidence(shown(ASKED), model.tokens_of(opening), model.tokens_of(prompt))
    rest = opening.removeprefix(prompt)

    def append_opening(repaired: RepairedFiles) -> None:
        written = f"{{{{ {json.dumps(rest, ensure_ascii=False)} if add_generation_prompt else '' }}}}"
        repaired.templates["default"] = repaired.templates["default"].removesuffix("\n") + written

    if not opening.startswith(prompt):
        yield Finding(
            "warning" if opening.split() == prompt.split() else "error",
            "The generation prompt is not how the template begins a written assistant turn, so every reply starts "
            "from tokens that the model was not trained to go on from.",
            evidence,
            "Have the template write the same text under add_generation_prompt as before an assistant's content.",
            use_declared_format(model),
        )
    elif prompt == closed and _REASONING.sub("", rest).strip() and _only_closes_user_turn(model, prompt):
        yield Finding(
            "error",
            "The chat template ignores add_generation_prompt. The model has to open its own turn, so replies start "
            "with a role's name, or go on as the user.",
            evidence,
            f"End the template with {rest!r} under add_generation_prompt.",
            append_opening,
        )
    elif whole.startswith(prompt + ANSWER):
        yield from _token_across_the_seam(model, prompt)


def _begins_a_turn_that_reasons(model: CheckedModel, prompt: str) -> bool:
    """Whether the prompt reaches the place of a thought, and then at most closes it or gives its first words."""
    # Some templates write a thought only before a call.
    for beside in ({}, {"tool_calls": [_CALL]}):
        with suppress(TokenseamError):
            turn = {"role": "assistant", "content": ANSWER, "reasoning_content": _THOUGHT, **beside}
            before, found, after = model.render([*ASKED, turn], False).partition(_THOUGHT)
            if found and prompt.startswith(before.rstrip()):
                rest = prompt.removeprefix(before.rstrip())
                is_closer = "".join(after.split()).startswith("".join(rest.split()))
                return is_closer or model.codec.table.control_ids.isdisjoint(model.encode(rest))
    return False


def _only_closes_user_turn(model: CheckedModel, prompt: str) -> bool:
    """Whether the prompt only ends the user's turn. Some templates open the assistant's turn even unasked."""
    between = model.render(FOLLOWED_UP).rpartition(ANSWER)[2].partition(FOLLOW_UP)[0]
    return prompt.rpartition(QUESTION)[2].strip() in between


def _token_across_the_seam(model: CheckedModel, prompt: str) -> Findings:
    ids, answered = model.encode(prompt), model.encode(prompt + ANSWER)
    if answered[: len(ids)] != ids:
        yield Finding(
            "warning",
            "The end of the generation prompt is part of the reply's first token in a written turn. The model has "
            "to start its reply in the middle of a token, which it does badly.",
            Evidence(shown(ASKED), model.tokens(answered), model.tokens(ids)),
            "End the generation prompt before its last space.",
        )
