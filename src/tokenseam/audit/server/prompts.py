"""The server must run the right ids for a text, a chat or a list of ids."""

from datetime import datetime, timedelta
from functools import cache

from tokenseam.audit.corpus import ANSWERED, ASKED, CHATS, QUESTION, TEXTS, Messages, shown
from tokenseam.audit.differences import counted, minimal_text
from tokenseam.audit.model.template import SUPPLY
from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, Tokens, probe
from tokenseam.audit.server.client import CheckedServer, Refused
from tokenseam.errors import TokenseamError

ServerPrompt = list[int] | int
"""A prompt's ids, or only how many they are."""

NEW_MODELFILE = "For a GGUF file, --fix writes a Modelfile to make the model again from."
_CONVERT = "Check the GGUF file with --against, and convert the model again."
_GROUPED = ["\n".join(TEXTS[start : start + 4]) for start in range(0, len(TEXTS), 4)]


def agrees(seen: ServerPrompt, ids: list[int]) -> bool:
    return seen == (len(ids) if isinstance(seen, int) else ids)


def length(seen: ServerPrompt) -> int:
    return seen if isinstance(seen, int) else len(seen)


def as_evidence(server: CheckedServer, seen: ServerPrompt) -> Tokens | str:
    return counted(seen, "token") if isinstance(seen, int) else server.model.tokens(seen)


def require_right_chats(server: CheckedServer) -> None:
    """Skip the probe if ordinary chats are wrong too, since its fault could not be told from a wrong template."""
    seen = server.prompt_ids(ASKED)
    if not any(agrees(seen, each) for each in _chat_ids_of_any_time_zone(server, ASKED)):
        raise Skip("the server does not write an ordinary chat as the template does")


@probe("server-prompt", "plain text", required=True)
def text(server: CheckedServer) -> Findings:
    model, ask = server.model, cache(server.prompt_ids)
    if sample := minimal_text([QUESTION, *_GROUPED], lambda text: not agrees(ask(text), model.codec.encode(text))):
        expected, seen = model.codec.encode(sample), ask(sample)
        yield Finding(
            "error",
            f"{_bos_fault(server, expected, seen) or 'The server encodes text otherwise than'} "
            f"{model.files.vocabulary_file}, so the model reads ids that it was not trained on.",
            Evidence(repr(sample), model.tokens(expected), as_evidence(server, seen)),
            server.advice(
                "Send prompts as ids, from Codec.encode. Check that the server runs this model.",
                vllm='vLLM encodes with AutoTokenizer. Send ids, or set tokenizer_class to "PreTrainedTokenizerFast" '
                "in tokenizer_config.json.",
                llamacpp=_CONVERT,
                ollama=_CONVERT,
            ),
        )


@probe("server-prompt", "a prompt of ids")
def ids(server: CheckedServer) -> Findings:
    given = server.model.encode(TEXTS[0])
    seen = server.generate(given, 1).prompt()
    if not agrees(seen, given):
        yield Finding(
            "error",
            "The server changes a prompt that is given as ids, so a client that adds its own BOS may get two.",
            Evidence(f"{len(given)} ids", server.model.tokens(given), as_evidence(server, seen)),
            "Leave out of your ids what the server adds.",
        )


@probe("server-prompt", "chats", required=True)
def chats(server: CheckedServer) -> Findings:
    model = server.model
    if not model.codec.chat_template_origin:
        yield from _fallback(server)
        return
    _chat_ids_of_any_time_zone(server, ASKED)
    for messages in CHATS:
        try:
            expected = _chat_ids_of_any_time_zone(server, messages)
        except TokenseamError:
            continue
        seen = server.prompt_ids(messages)
        if not any(agrees(seen, each) for each in expected):
            fault = (
                "The server writes chats in plain ChatML, and not as" if _is_chatml(server, messages, seen) else None
            )
            yield Finding(
                "error",
                f"{_bos_fault(server, expected[0], seen) or fault or 'The server writes chats otherwise than'} the "
                f"chat template ({model.codec.chat_template_origin}), so the model gets a form that it does not know.",
                Evidence(shown(messages), model.tokens(expected[0]), as_evidence(server, seen)),
                server.advice(
                    f"Start the server with the model's template. {SUPPLY}",
                    ollama=f"Ollama runs the Modelfile's TEMPLATE, or else one that it guesses. {NEW_MODELFILE}",
                )
                + " If it has another on purpose, give check the same --chat-template.",
            )
            return


@probe("server-prompt", "a chat that ends with the assistant")
def trailing_assistant(server: CheckedServer) -> Findings:
    closed = _chat_ids_of_any_time_zone(server, ANSWERED)
    seen = server.prompt_ids(ANSWERED)
    if any(agrees(seen, each) for each in closed):
        return
    require_right_chats(server)
    yield Finding(
        "warning",
        "Given a chat that ends with the assistant's message, the server does not open a new turn, as OpenAI's API "
        "does. The reply goes on from that message.",
        Evidence(shown(ANSWERED), server.model.tokens(closed[0]), as_evidence(server, seen)),
        server.advice("End each chat with a user's message.", llamacpp="Start it with --no-prefill-assistant."),
    )


@probe("server-prompt", "the usage of a batch")
def batch_usage(server: CheckedServer) -> Findings:
    prompts = [QUESTION, TEXTS[0]]
    together = server.generate(prompts, 1).prompt_count
    apart = [server.generate(prompt, 1).prompt_count for prompt in prompts]
    if not (together and all(apart)):
        raise Skip("the server reports no usage")
    if together != (total := sum(filter(None, apart))):
        yield Finding(
            "note",
            "For a list of prompts, usage does not count them all, so token budgets and bills come out wrong.",
            Evidence(repr(prompts), f"prompt_tokens {total}", f"prompt_tokens {together}"),
            "Send one prompt in each request.",
        )


def _fallback(server: CheckedServer) -> Findings:
    server.model.encode(QUESTION)
    try:
        seen = server.prompt_ids(ASKED)
    except Refused:
        return
    if server.ollama and agrees(seen, server.model.codec.encode(QUESTION)):
        return  # Ollama runs a base model through its chat route, and adds nothing to the text.
    is_chatml = _is_chatml(server, ASKED, seen)
    yield Finding(
        "error" if is_chatml else "warning",
        f"The model has no chat template, and the server answers chats all the same, in "
        f"{'ChatML' if is_chatml else 'a format of its own'}. A model that never learnt it talks to itself.",
        Evidence(shown(ASKED), "a refusal", as_evidence(server, seen)),
        f"Use completions, or supply the model's template. {server.advice(SUPPLY, ollama=NEW_MODELFILE)} "
        "Give check the same --chat-template.",
    )


def _chat_ids_of_any_time_zone(server: CheckedServer, messages: Messages) -> list[list[int]]:
    """The chat's ids for today, yesterday and tomorrow, since some templates write the server's date."""
    messages = server.ollama.as_run(messages) if server.ollama else messages
    return [server.model.chat_ids(messages, datetime.now() + timedelta(days)) for days in (0, -1, 1)]


def _is_chatml(server: CheckedServer, messages: Messages, seen: ServerPrompt) -> bool:
    text = server.model.as_chatml(messages)
    return agrees(seen, server.model.encode(text)) or agrees(seen, server.model.codec.encode(text))


def _bos_fault(server: CheckedServer, expected: list[int], seen: ServerPrompt) -> str | None:
    """Describe a BOS too many or too few. The caller ends the sentence with what the server was compared with."""
    bos = server.model.codec.bos_token_id
    if bos is not None and seen == [bos, *expected]:
        return "The server puts one BOS more before a prompt than"
    if expected[:1] == [bos] and seen == expected[1:]:
        return "The server leaves out the BOS of"
    return None
