"""Bans and stop strings must hold under beam search, for which some servers have a separate decoding loop."""

import re
from typing import Any

from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe
from tokenseam.audit.server.client import CheckedServer, ServerReply
from tokenseam.audit.server.forcing import any_word

_LENGTH = 3
_AVOID = "Do not combine use_beam_search with it on this server. tokenseam serve keeps such rules under beams."


@probe("server-ban", "under beam search")
def bans(server: CheckedServer) -> Findings:
    word, free = _unconstrained_word(server)
    if word in re.findall(r"\w+", (reply := _search(server, bad_words=[word])).text):
        yield _ignored("bad_words", f"bad_words [{word!r}]", f"no {word!r}", reply)
    token = server.model.codec.encode_literal(f" {word}")[0]
    if f" {word}" in (reply := _search(server, logit_bias={str(token): -100})).text and reply.text == free.text:
        yield _ignored("logit_bias", f"logit_bias {{{token}: -100}}", f"no {server.model.named([token])}", reply)


@probe("server-stop", "under beam search")
def stops(server: CheckedServer) -> Findings:
    word, _ = _unconstrained_word(server)
    if word in (reply := _search(server, stop=[word])).text:
        yield _ignored("stop", f"stop [{word!r}]", f"the text before {word!r}", reply)


def _search(server: CheckedServer, **options: Any) -> ServerReply:
    prompt = " ".join([any_word(server.model).text] * 8)
    return server.generate(prompt, _LENGTH, use_beam_search=True, n=2, **options)


def _unconstrained_word(server: CheckedServer) -> tuple[str, ServerReply]:
    """A word that the best beam holds when nothing is banned, and that reply."""
    free = _search(server)
    # A server that ignores the field gives the greedy text twice.
    if len(set(free.texts)) < 2:
        raise Skip("the server has no beam search")
    if not (found := re.search(r" ([A-Za-z]+) ", free.text)):
        raise Skip("the best beam holds no word")
    return found[1], free


def _ignored(field: str, rule: str, expected: str, reply: ServerReply) -> Finding:
    message = f"Under beam search the server accepts {field} and ignores it."
    return Finding("error", message, Evidence(f"use_beam_search, {rule}", expected, repr(reply.text)), _AVOID)
