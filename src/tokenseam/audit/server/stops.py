"""The server must honour stop strings and the token limit."""

from tokenseam.audit.differences import counted
from tokenseam.audit.probes import Evidence, Finding, Findings, probe
from tokenseam.audit.server.client import CheckedServer, Refused
from tokenseam.audit.server.forcing import PROMPT, any_word, force, written
from tokenseam.audit.server.ollama_api import STOP_AT_ONCE


@probe("server-stop", "a stop string across two tokens")
def stop_string(server: CheckedServer) -> Findings:
    word = any_word(server.model)
    stop, kept = f"{word.text[-1]} {word.text[:2]}", word.text[:-1]
    for stream in (False, True):
        reply = force(server, word.token, stop=[stop], stream=stream)
        if reply.text.lstrip() != kept:
            yield Finding(
                "error",
                f"A stop string that begins inside one token and ends inside the next does not cut the "
                f"{'stream' if stream else 'text'} where it begins.",
                Evidence(f"{word.text!r} again and again, stop [{stop!r}]", repr(f" {kept}"), repr(reply.text)),
                "Look for stop strings in the client too, in the text and not in its tokens.",
            )
            return


@probe("server-stop", "max_tokens 0")
def no_tokens(server: CheckedServer) -> Findings:
    try:
        # Ollama takes 0 for no limit, so it needs another reason to stop.
        reply = server.generate(PROMPT, 0, **({"stop": STOP_AT_ONCE} if server.ollama else {}))
    except Refused:
        return
    if reply.text or reply.count:
        actual = written(server, reply) if reply.text or reply.ids else counted(reply.count or 0, "token")
        yield Finding(
            "warning",
            "With max_tokens 0 the server still generates. A client that only scores or counts a prompt gets more.",
            Evidence(f"{PROMPT!r}, max_tokens 0", "no tokens", actual),
            "Ask for one token, and drop it in the client.",
        )
