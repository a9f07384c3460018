"""Forces a server to write the tokens that a probe needs, with logit_bias."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.probes import Skip, Tokens
from tokenseam.audit.server.client import CheckedServer, Prompt, ServerReply

PROMPT = "Words:"
REPEATS = 3
_USUAL_WORDS = ("elephant", "celestial", "twice", "house", "water")
_CHARACTERS = "ꙮ鬱ᚠ∰🦩"


class Word(NamedTuple):
    """A word that is a single token after a space."""

    text: str
    token: int


class Character(NamedTuple):
    """A character that takes several tokens."""

    text: str
    ids: list[int]


def words(model: CheckedModel) -> Iterator[Word]:
    """Words of one token: common ones first, then any that the vocabulary has."""
    held = (data[1:].decode() for data in model.codec.table.token_bytes if re.fullmatch(rb" [a-z]{3,}", data))
    for text in (*_USUAL_WORDS, *islice(held, 2000)):
        if len(ids := model.codec.encode_literal(f" {text}")) == 1:
            yield Word(text, ids[0])


def any_word(model: CheckedModel) -> Word:
    if (word := next(words(model), None)) is None:
        raise Skip("the vocabulary has no whole word to force")
    return word


def bias(*ids: int) -> dict[str, Any]:
    return {"logit_bias": {str(token): 100 for token in ids}}


def force(server: CheckedServer, token: int, prompt: Prompt = PROMPT, **options: Any) -> ServerReply:
    """Make the server repeat the token. The options, such as a ban, may keep it from doing so."""
    if server.obeys_bias is None:
        word = any_word(server.model)
        server.obeys_bias = server.generate(PROMPT, REPEATS, **bias(word.token)).text.split() == [word.text] * REPEATS
    if not server.obeys_bias:
        raise Skip("logit_bias does not make the server write a token: it ignores that field, or runs another model")
    return server.generate(prompt, REPEATS, **bias(token), **options)


def split_character(model: CheckedModel) -> Character:
    """A character of several tokens, but as few as possible, so that a forced model puts them in order."""
    options = [Character(text, model.codec.encode_literal(text)) for text in _CHARACTERS]
    whole = [each for each in options if b"".join(map(model.codec.table.bytes_of, each.ids)) == each.text.encode()]
    if not (split := [each for each in whole if len(each.ids) > 1]):
        raise Skip("the vocabulary splits no character into bytes")
    return min(split, key=lambda each: len(each.ids))


def repeat_character(server: CheckedServer, character: Character, as_chat: bool = False, **options: Any) -> ServerReply:
    """Make the server write the character twice."""
    text = character.text * 8
    prompt: Prompt = [{"role": "user", "content": f"Repeat: {text}"}] if as_chat else text
    reply = server.generate(prompt, 2 * len(character.ids), **bias(*character.ids), **options)
    if reply.text != character.text * 2 and not options.get("stream"):
        raise Skip("the model could not be led to write a character of several tokens")
    return reply


def written(server: CheckedServer, reply: ServerReply) -> Tokens | str:
    return server.model.tokens(reply.ids) if reply.ids else repr(reply.text)
