"""There must be one log-probability for each token, under a name or bytes that tell it from the others."""

from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe
from tokenseam.audit.server.client import CheckedServer, readable
from tokenseam.audit.server.forcing import repeat_character, split_character

_TEXT = "The ferry left at dawn"
_TOP = 20
_TOLERANCE = 1e-3


@probe("server-logprobs", "a prompt's, with echo")
def echoed(server: CheckedServer) -> Findings:
    """Sends the request that lm-eval scores with."""
    ids = server.model.codec.encode(_TEXT)
    reply = server.generate(ids, 1, echo=True, logprobs=1)
    with readable("log-probabilities"):
        given = reply.logprobs or {}
        values = given.get("token_logprobs") or [entry["logprob"] for entry in given.get("content") or ()]
        shape = [value is None for value in values]
    if shape != [True] + [False] * len(ids):
        yield Finding(
            "error",
            "The server accepts echo with logprobs, but does not give one value for each token of the prompt. "
            "Evaluators that score through it fail, or add up the wrong values.",
            Evidence(
                f"the ids {ids}, echo, logprobs 1, max_tokens 1",
                f"{len(ids) + 1} values, of which the first is null",
                f"{len(values)} in all, {sum(shape)} null",
            ),
            "Do not score through this server. tokenseam eval scores the same model.",
        )


@probe("server-logprobs", "a chat's, for parts of a character")
def chat_bytes(server: CheckedServer) -> Findings:
    character = split_character(server.model)
    reply = repeat_character(server, character, as_chat=True, logprobs=True)
    if not reply.logprobs:
        raise Skip("the server gives no log-probabilities in a chat")
    with readable("log-probabilities"):
        actual = [bytes(list(entry.get("bytes") or ())) for entry in reply.logprobs["content"]]
    expected = list(map(server.model.codec.table.bytes_of, character.ids * 2))
    if actual != expected:
        fault = "are left out of the log-probabilities" if len(actual) < len(expected) else "have the wrong bytes"
        yield Finding(
            "error",
            f"Tokens that hold part of a character {fault}, so the values cannot be matched to the text's tokens.",
            Evidence(f"the reply {reply.text!r}, logprobs", repr(expected), repr(actual)),
            server.advice(
                "Do not rely on log-probabilities for text beyond ASCII.",
                vllm="Send return_tokens_as_token_ids, and take each token's bytes from the vocabulary.",
            ),
        )


@probe("server-logprobs", "a completion's, for tokens with one name")
def colliding_names(server: CheckedServer) -> Findings:
    reply = repeat_character(server, split_character(server.model), logprobs=_TOP)
    if not reply.logprobs:
        raise Skip("the server gives no log-probabilities in a completion")
    if "content" in reply.logprobs:
        return  # This shape is a list, in which equal names cannot collide.
    with readable("log-probabilities"):
        columns = (reply.logprobs[name] for name in ("tokens", "token_logprobs", "top_logprobs"))
        # Of two tokens with one name, the likelier may keep it.
        lost = [
            (name, float(value), float(top[name]))
            for name, value, top in zip(*columns, strict=True)
            if top.get(name, value) < value - _TOLERANCE
        ]
    for name, value, listed in lost[:1]:
        yield Finding(
            "error",
            "Tokens that hold part of a character share a name in top_logprobs, where a less likely one overwrites "
            "the chosen one's value. lm-eval then takes a greedy answer for one that is not.",
            Evidence(f"{reply.text!r}, logprobs {_TOP}", f"{name!r}: {value:.4f}", f"{name!r}: {listed:.4f}"),
            server.advice("Read a chosen token's value from token_logprobs.", vllm="Send return_tokens_as_token_ids."),
        )
