"""What a template writes around turns, found by rendering sample chats."""

from dataclasses import dataclass, field

from tokenseam.errors import TokenseamError
from tokenseam.text.chat.limits import LimitError
from tokenseam.text.chat.messages import read_chat
from tokenseam.text.chat.tags import new_tag
from tokenseam.text.chat.template import ChatTemplate
from tokenseam.text.markers import Markers

# A short limit, so that a model whose template hangs still loads quickly.
_SAMPLE_SECONDS = 1.0


@dataclass(frozen=True)
class TurnSamples:
    """The template's own text before, between and after the contents. A list is empty if the template refused."""

    answered: list[str] = field(default_factory=list)
    """User, assistant."""
    answered_and_prompted: list[str] = field(default_factory=list)
    followed_up: list[str] = field(default_factory=list)
    """User, assistant, user."""
    instructed: list[str] = field(default_factory=list)
    """System, user."""
    tool_answered: list[str] = field(default_factory=list)
    """User, assistant, tool."""
    reasoned: list[str] = field(default_factory=list)
    """User, the assistant's reasoning, its answer."""

    def texts(self) -> list[str]:
        return [text for sample in vars(self).values() for text in sample]


def render_samples(template: ChatTemplate) -> TurnSamples:
    tag = new_tag()

    def around(roles: str, prompted: bool, **last: str) -> list[str]:
        messages = [{"role": role, "content": tag} for role in roles.split()]
        chat = read_chat([*messages[:-1], messages[-1] | last], None, prompted)
        try:
            texts = template.render(chat, _SAMPLE_SECONDS).split(tag)
        except LimitError:
            raise
        except TokenseamError:
            return []
        return texts if len(texts) == len(messages) + len(last) + 1 else []

    try:
        return TurnSamples(
            around("user assistant", False),
            around("user assistant", True),
            around("user assistant user", True),
            around("system user", True),
            around("user assistant tool", True),
            around("user assistant", False, reasoning=tag),
        )
    except LimitError:
        return TurnSamples()


def end_of_turn(samples: TurnSamples, control: Markers, bos_id: int | None) -> int | None:
    """The first control id after a final assistant content, unless it opens another turn."""
    for sample in filter(None, (samples.answered, samples.answered_and_prompted)):
        before, between, after = map(control.find, sample)
        if not after:
            continue
        token = after[0]
        # An id that no earlier turn ends with belongs to the generation prompt that follows.
        if sample is not samples.answered and samples.followed_up and token not in control.find(samples.followed_up[2]):
            return None
        lead = [part for part in control.split(sample[0]) if part != bos_id and str(part).strip()]
        # An id that also stands before a content is an opener, unless it closes the turns of both speakers.
        closes_both = bool(samples.followed_up) and all(
            control.find(text)[:1] == [token] for text in samples.followed_up[1:3]
        )
        opens = lead[:1] == [token] or (token in before + between and not closes_both)
        return None if opens else token
    return None


def closes_reasoning(samples: TurnSamples, control: Markers, token: int) -> bool:
    """Whether the token also stands between a turn's reasoning and its answer, as Solar Open's `<|end|>` does."""
    return token in control.find("".join(samples.reasoned[2:3]))


def turn_ids(samples: TurnSamples, control: Markers) -> frozenset[int]:
    """The control ids that end the assistant's turn or open someone else's."""
    between = control.find("".join(samples.followed_up[2:3] + samples.tool_answered[2:3]))
    # Only the last marker before a system message counts, since a default system text may quote others.
    return frozenset(between + control.find("".join(samples.instructed[:1]))[-1:])
