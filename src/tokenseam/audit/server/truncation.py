"""What does not fit must be refused, and never dropped in silence."""

from contextlib import suppress

from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe
from tokenseam.audit.server.client import CheckedServer, Failed, Refused, readable
from tokenseam.audit.server.forcing import any_word
from tokenseam.checkpoint.settings import text_settings
from tokenseam.checkpoint.window import stated_window

# Larger windows are not tried, since a server that cuts the prompt then computes a whole window.
_LONGEST_WINDOW = 2**17
_BEYOND = 64
_NO_ID = 99_999_999


@probe("server-truncation", "an overlong prompt")
def overlong(server: CheckedServer) -> Findings:
    if server.ollama:
        return  # See ollama.py.
    window = _window(server)
    if window > _LONGEST_WINDOW:
        raise Skip(f"filling a window of {window:,} tokens would be too much work for the server")
    sent, word = window + _BEYOND, f" {any_word(server.model).text}"
    server.generate(word, 1)  # A short prompt must work, so that a later refusal is due to the length.
    try:
        ran = server.generate(word * sent, 1).prompt_count
    except Refused:
        return
    if ran is None:
        raise Skip("the server reports no usage")
    if ran >= sent:
        raise Skip(f"the server's window is longer than {window:,} tokens")
    yield Finding(
        "error",
        "The server cuts a prompt that is longer than its window and answers as if nothing were missing.",
        Evidence(f"a prompt of {sent:,} tokens", "a refusal", f"an answer to {ran:,} of them"),
        "Turn the server's truncation off, or count a prompt's tokens before you send it.",
    )


@probe("server-truncation", "/detokenize of an id beyond the vocabulary")
def unknown_id(server: CheckedServer) -> Findings:
    """The id goes to /detokenize only, since in a prompt it can crash a server on a GPU."""
    word = any_word(server.model)
    if word.text not in str(server.ask("/detokenize", {"tokens": [word.token]})):
        raise Skip("the server's /detokenize does not spell this model's ids")
    try:
        server.ask("/detokenize", {"tokens": [_NO_ID]})
        fault, actual = "drops an id that the vocabulary lacks, so wrong ids go unnoticed", "an answer"
    except Refused:
        return
    except Failed as failure:
        fault, actual = "fails on an id that the vocabulary lacks, as if the fault were its own", str(failure)
    yield Finding(
        "note",
        f"The server's /detokenize {fault}.",
        Evidence(f"the id {_NO_ID}", "a refusal", actual),
        "Check ids against the vocabulary's size in the client.",
    )


def _window(server: CheckedServer) -> int:
    """The window that the server reports, or else the one in the model's config."""
    stated = server.card.get("max_model_len")
    if stated is None:
        with suppress(Skip), readable("its settings"):
            stated = server.ask("/props")[0]["default_generation_settings"]["n_ctx"]
    if type(stated) is int and stated > 0:
        return stated
    if window := stated_window(text_settings(server.model.files.model.config("config.json"))):
        return window
    raise Skip("neither the server nor config.json states a window")
