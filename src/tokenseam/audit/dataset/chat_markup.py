"""What can be known of a model's chats from their ids alone."""

from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

from tokenseam.audit.corpus import ANSWER, ANSWERED, ASKED, FOLLOWED_UP, QUESTION
from tokenseam.errors import TokenseamError
from tokenseam.text.chat.probe import shared_start
from tokenseam.text.codec import Codec


@dataclass(frozen=True)
class ChatMarkup:
    header: str = ""
    """What stands between a user's words and every reply, without spaces. Empty if there is no usable template."""
    turn_ids: frozenset[int] = frozenset()
    """The control ids that chats have and plain texts lack."""
    first_ids: tuple[int, ...] = ()
    unstopped_end: tuple[int, ...] = ()
    """The last ids of a finished chat, if no stop id follows its answer."""


def read_chat_markup(codec: Codec) -> ChatMarkup:
    with suppress(TokenseamError):
        chats = [codec.encode_chat(each, None, each is not ANSWERED) for each in (ASKED, ANSWERED, FOLLOWED_UP)]
        header = reduce(shared_start, (codec.decode(ids).rpartition(QUESTION)[2] for ids in chats))
        in_any_text = {*codec.stop_token_ids, *codec.files.vocabulary.prefix_ids}
        turn_ids = codec.table.control_ids.intersection(chats[0]) - in_any_text
        ending = codec.decode(chats[1]).rpartition(ANSWER)[2]
        stops = any(codec.decode([each]) in ending for each in ending_ids(codec))
        return ChatMarkup(
            unspaced(header).strip(), turn_ids, tuple(chats[0][:2]), () if stops else tuple(chats[1][-4:])
        )
    return ChatMarkup()


def ending_ids(codec: Codec) -> frozenset[int]:
    return codec.stop_token_ids | ({codec.end_of_answer} if codec.end_of_answer is not None else set())


def unspaced(text: str) -> str:
    """Tokenizers differ on the space after a marker, which is no matter of the format."""
    return text.replace(" ", "")
