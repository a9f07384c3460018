"""A stream must join to the whole answer, in text and in ids."""

from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe
from tokenseam.audit.server.client import CheckedServer, readable
from tokenseam.audit.server.forcing import REPEATS, Character, any_word, bias, force, repeat_character, split_character


@probe("server-stream", "the limit inside a partial stop match")
def held_text(server: CheckedServer) -> Findings:
    word = any_word(server.model)
    stop = f"{word.text[1:]}!"
    whole, streamed = (force(server, word.token, stop=[stop], stream=stream).text for stream in (False, True))
    if whole != streamed:
        yield Finding(
            "error",
            "A stream loses its end when max_tokens is reached in text that might have begun a stop string.",
            Evidence(f"stop [{stop!r}], max_tokens {REPEATS}", repr(whole), repr(streamed)),
            "When you stream, send no stop strings, and look for them in the client.",
        )


@probe("server-stream", "a character of several tokens")
def split_characters(server: CheckedServer) -> Findings:
    character = split_character(server.model)
    whole, streamed = (repeat_character(server, character, stream=stream) for stream in (False, True))
    given = f"{whole.text!r}, streamed"
    if whole.text != streamed.text:
        yield Finding(
            "error",
            "A character that is spread over several tokens is garbled in a stream.",
            Evidence(given, repr(whole.text), repr(streamed.text)),
            "Do not stream text beyond ASCII from this server.",
        )
    ids = _llama_server_ids(server, character) if server.engine == "llamacpp" else streamed.ids
    if ids is not None and ids != character.ids * 2:
        yield Finding(
            "warning",
            "The ids of a stream leave out tokens that hold part of a character, so they do not spell its text.",
            Evidence(given, server.model.tokens(character.ids * 2), server.model.tokens(ids)),
            "Where you need the ids, do not stream.",
        )


def _llama_server_ids(server: CheckedServer, character: Character) -> list[int]:
    """The streamed ids from llama-server, which gives them only on its own /completion route."""
    body = {"prompt": character.text * 8, "n_predict": 2 * len(character.ids), "temperature": 0, **bias(*character.ids)}
    events = server.ask("/completion", body | {"return_tokens": True, "stream": True})
    with readable("a stream of ids"):
        if "".join(event["content"] for event in events) != character.text * 2:
            raise Skip("the model could not be led to write a character of several tokens")
        return [int(token) for event in events for token in event["tokens"]]
