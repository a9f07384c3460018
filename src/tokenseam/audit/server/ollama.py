"""Ollama's stops, window and completions. It has no logit_bias to force a token with, but it shows its settings."""

from contextlib import suppress

from tokenseam.audit.corpus import ANSWER, ANSWERED, ASKED, FOLLOWED_UP, INSTRUCTED, QUESTION, TEXTS, chat
from tokenseam.audit.differences import counted
from tokenseam.audit.probes import Evidence, Finding, Findings, Severity, Skip, probe
from tokenseam.audit.server.client import CheckedServer, Refused, readable
from tokenseam.audit.server.forcing import REPEATS
from tokenseam.audit.server.ollama_api import Ollama
from tokenseam.audit.server.prompts import NEW_MODELFILE, length
from tokenseam.errors import TokenseamError
from tokenseam.text.formats.gguf_rules import END_SPELLINGS

_EXAMPLES = 3
# No vocabulary joins a number to the word that follows it, so each repeat adds a token.
_FILLER = "7 a"
_LONGEST_WINDOW = 2**20


@probe("server-eos", "Ollama's stops")
def missing_stops(server: CheckedServer) -> Findings:
    model, ollama = server.model, server.ollama
    if ollama is None:
        return
    if not model.stop_ids:
        raise Skip("the model has no stop id")
    stops = _stop_strings(ollama)
    for token in model.stop_ids:
        spelling, is_turn = model.files.spelling_of(token), token == model.end_of_turn
        if token == ollama.token_id("eos") or any(map(spelling.startswith, stops)):
            continue
        # Ollama runs some families in llama.cpp, which stops on these too, and others in an engine of its own.
        may_stop = spelling in END_SPELLINGS or token in (ollama.token_id("eot"), ollama.token_id("eom"))
        actual = f"the stops {stops}, and the end of sequence {ollama.token_id('eos')}"
        if is_turn:
            if (written := _after_an_answer(server, ollama)) is None:
                continue
            if spelling in written:
                actual = f"the reply goes on with {written!r}"
            elif may_stop:
                yield Skip(f"no setting stops on {spelling}, and the model could not be led to write it")
                continue
        elif may_stop:
            continue
        yield Finding(
            "error" if is_turn or model.end_of_turn is None else "warning",
            f"Ollama does not stop on {model.named([token])} ({', '.join(model.codec.stop_sources[token])}). "
            + ("Replies run on into invented turns." if is_turn else "Where the model writes it, generation runs on."),
            Evidence("the model's stops in Ollama", model.tokens([token]), actual),
            f"Add a PARAMETER stop line for it. {NEW_MODELFILE}",
        )


@probe("server-eos", "an end of sequence that is text in Ollama")
def eos_that_is_text(server: CheckedServer) -> Findings:
    model, eos = server.model, server.ollama.token_id("eos") if server.ollama else None
    if eos is not None and eos not in model.codec.table.control_ids:
        yield Finding(
            "error",
            f"Ollama stops on {model.named([eos])}, which is ordinary text here. Replies are cut short at it.",
            Evidence("tokenizer.ggml.eos_token_id", model.tokens(model.stop_ids[:1]), model.tokens([eos])),
            "Convert the model again with its own eos_token_id.",
        )


@probe("server-stop", "Ollama's stop strings")
def needless_stops(server: CheckedServer) -> Findings:
    model = server.model
    if server.ollama is None:
        return
    own = [model.files.spelling_of(token) for token in {*model.codec.table.special_ids, *model.stop_ids}]
    for messages in (INSTRUCTED, FOLLOWED_UP):
        with suppress(TokenseamError):
            own.append(model.chat_text(messages))
    stops = _stop_strings(server.ollama)
    common = [stop for stop in stops if any(stop in text for text in TEXTS)]
    foreign = [stop for stop in stops if stop not in common and not any(stop in text for text in own)]
    kinds: list[tuple[Severity, list[str], str]] = [
        ("error", common, "ordinary text holds. Replies are cut short there."),
        (
            "warning",
            foreign,
            "is no part of this chat format and may be another model's. A reply that holds it is cut.",
        ),
    ]
    for severity, wrong, effect in kinds:
        if wrong:
            yield Finding(
                severity,
                f"Ollama stops on {', '.join(map(repr, wrong[:5]))}, which {effect}",
                Evidence("the model's stops in Ollama", model.tokens(model.stop_ids), repr(stops)),
                f"Remove such PARAMETER stop lines, unless you mean them. {NEW_MODELFILE}",
            )


@probe("server-truncation", "a chat beyond Ollama's context")
def cut_chat(server: CheckedServer) -> Findings:
    """Ollama drops whole messages before it runs a chat, so even a long one costs it little."""
    ollama = server.ollama
    if ollama is None:
        return
    server.generate(ASKED, 1)  # This loads the model, and shows that a short chat works.
    with readable("its context length"):
        window = ollama.window()
        trained = int(ollama.metadata[f"{ollama.metadata['general.architecture']}.context_length"])
    if window > _LONGEST_WINDOW:
        raise Skip(f"a context of {window:,} tokens is too long to fill")
    overlong = chat(user=_FILLER * window, assistant=ANSWER, user2=QUESTION)
    try:
        ran = length(server.generate(overlong, 1).prompt())
    except Refused:
        return
    if ran > window:
        raise Skip(f"Ollama's context is longer than the {window:,} tokens that it reports")
    evidence = Evidence(f"a chat of over {window:,} tokens", "a refusal", f"an answer to {ran:,} of them")
    refuse = 'Send "truncate": false to /api/chat, which then refuses such a chat.'
    if window >= trained:
        message = f"Ollama silently drops the start of a chat that is longer than the model's window of {window:,}."
        yield Finding("note", message, evidence, refuse)
        return
    is_chosen = "num_ctx" in ollama.parameters
    yield Finding(
        "warning" if is_chosen else "error",
        f"Ollama gives the model {window:,} of its {trained:,} tokens, by {'num_ctx' if is_chosen else 'default'}. "
        "It silently drops the start of a longer chat, and answers as if nothing were missing.",
        evidence,
        f"Set PARAMETER num_ctx {trained}, or as much as your chats need and memory allows. {refuse}",
    )


@probe("server-prompt", "Ollama's /v1/completions")
def wrapped_completion(server: CheckedServer) -> Findings:
    if server.ollama is None:
        return
    raw, ran = length(server.prompt_ids(QUESTION)), length(server.generate(QUESTION, 1).prompt())
    if ran != raw:
        yield Finding(
            "warning",
            "Ollama's /v1/completions puts a prompt into the chat template. Few-shot prompts are answered as a "
            "user's message, and a chat that is already rendered is wrapped twice.",
            Evidence(repr(QUESTION), counted(raw, "token"), counted(ran, "token")),
            'Send such prompts to /api/generate, with "raw": true.',
        )


def _stop_strings(ollama: Ollama) -> list[str]:
    return [str(stop) for stop in ollama.parameters.get("stop", ())]


def _after_an_answer(server: CheckedServer, ollama: Ollama) -> str | None:
    """What the model writes after an answer that it has seen closed several times, or None if Ollama stops there."""
    text = server.model.chat_text(ANSWERED * _EXAMPLES + ASKED) + ANSWER
    with readable("a completion"):
        answer = ollama.complete(text, REPEATS)
        written = str(answer["response"])
    return None if not written and answer.get("done_reason") == "stop" else written
