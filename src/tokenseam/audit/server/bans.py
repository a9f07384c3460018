"""A banned word must not be written, in whole or in part."""

import re

from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe
from tokenseam.audit.server.client import CheckedServer
from tokenseam.audit.server.forcing import Word, force, words, written

_LONG_WORDS = ("Kubernetes", "Thessaloniki", "Quetzalcoatl", "Zyzzyva")
_IN_FRONT = "tokenseam serve MODEL --backend URL, in front of this server, bans a word in any spelling."


@probe("server-ban", "a word after a space")
def leaks(server: CheckedServer) -> Findings:
    """Some servers ban a word after a space only if it has as many tokens there as it has bare."""
    by_bare_is_one_token: dict[bool, Word] = {}
    for word in words(server.model):
        by_bare_is_one_token.setdefault(len(server.model.codec.encode_literal(word.text)) == 1, word)
        if len(by_bare_is_one_token) == 2:
            break
    if not by_bare_is_one_token:
        raise Skip("the vocabulary has no whole word to force")
    for bare_is_one_token, word in sorted(by_bare_is_one_token.items(), reverse=True):
        reply = force(server, word.token, bad_words=[word.text])
        if word.text in re.findall(r"\w+", reply.text):
            which = "any word" if bare_is_one_token else "a word that has another number of tokens after a space"
            yield Finding(
                "error",
                f"The server accepts bad_words, and still writes {which}.",
                Evidence(
                    f"bad_words [{word.text!r}], logit_bias {{{word.token}: 100}}",
                    f"no {word.text!r}",
                    written(server, reply),
                ),
                server.advice(
                    "Forbid the word's ids, from Codec.bad_words_token_ids, with logit_bias.",
                    vllm=f"Add a logit_bias of -100 for each banned word that is one token after a space. {_IN_FRONT}",
                    llamacpp='llama-server has no such field. Send "logit_bias": [[" word", false]], which forbids '
                    "each of the word's tokens everywhere.",
                ),
            )
            return


@probe("server-ban", "a word of several tokens")
def partial_words(server: CheckedServer) -> Findings:
    """Picks a word with as many tokens bare as after a space, so that the fault in `leaks` does not interfere."""
    encode = server.model.codec.encode_literal
    word = max(_LONG_WORDS, key=lambda each: len(encode(each)) == len(encode(f" {each}")) > 1)
    ids, prompt = encode(f" {word}"), f" {word}," * 6
    if len(ids) < 2 or server.generate(prompt, len(ids)).text.strip() != word:
        raise Skip("the model could not be led to write such a word")
    reply = server.generate(prompt, len(ids) + 1, bad_words=[word])
    partial = server.model.codec.decode(ids[:-1]).strip()
    if word in reply.text:
        raise Skip("the ban does not hold at all")
    if reply.ids[: len(ids) - 1] == ids[:-1] if reply.ids else reply.text.strip().startswith(partial):
        yield Finding(
            "warning",
            "The server forbids only the last token of a banned word, so the reader gets its stump.",
            Evidence(f"{prompt!r}, bad_words [{word!r}]", "another word", written(server, reply)),
            server.advice(
                "Also forbid the word's first token with logit_bias, if other words can spare it.", vllm=_IN_FRONT
            ),
        )
