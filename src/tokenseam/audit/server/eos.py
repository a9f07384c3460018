"""The server must stop on the model's stop ids, and on no id of its own."""

from tokenseam.audit.corpus import ASKED
from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe
from tokenseam.audit.server.client import CheckedServer, Prompt, ServerReply
from tokenseam.audit.server.forcing import PROMPT, REPEATS, force, written

_MOST_IDS = 4
# Llama's EOS, which some servers hard-code.
_USUAL_EOS = 2


@probe("server-eos", "the model's stop ids")
def runs_on(server: CheckedServer) -> Findings:
    model = server.model
    if server.ollama:
        return  # See ollama.py.
    if not (ids := model.stop_ids):
        raise Skip("the model has no stop id")
    for token in ids[:_MOST_IDS]:
        is_turn = token == model.end_of_turn
        prompt: Prompt = ASKED if is_turn else PROMPT
        reply = force(server, token, prompt)
        if not _runs_on(reply):
            continue
        yield Finding(
            # A chat model seldom writes its other stop ids.
            "error" if is_turn or model.end_of_turn is None else "warning",
            f"The server does not stop on {model.named([token])} ({', '.join(model.codec.stop_sources[token])}). "
            + ("Replies run on into invented turns." if is_turn else "Where the model writes it, generation runs on."),
            Evidence(
                f"logit_bias {{{token}: 100}}, max_tokens {REPEATS}", model.tokens([token]), written(server, reply)
            ),
            server.advice(
                f"Add {token} to eos_token_id in generation_config.json, and restart the server.",
                vllm=f"Send stop_token_ids [{token}], or start vLLM with --generation-config on the folder of --fix.",
                llamacpp=f"Start llama-server with --override-kv tokenizer.ggml.eot_token_id=int:{token}.",
            ),
        )
    if rest := ids[_MOST_IDS:]:
        yield Skip(f"only {_MOST_IDS} stop ids are tried, and not {rest}")


@probe("server-eos", "an id that is text")
def stops_short(server: CheckedServer) -> Findings:
    model = server.model
    if server.ollama or _USUAL_EOS in model.codec.table.control_ids:
        return
    if not _runs_on(reply := force(server, _USUAL_EOS)):
        yield Finding(
            "error",
            f"The server stops on {model.named([_USUAL_EOS])}, which is Llama's end of sequence and ordinary text "
            "here. Replies are cut short at it.",
            Evidence(f"logit_bias {{{_USUAL_EOS}: 100}}", model.tokens([_USUAL_EOS] * REPEATS), written(server, reply)),
            "Give the server the model's own eos_token_id.",
        )


def _runs_on(reply: ServerReply) -> bool:
    if reply.finish_reason == "length" or (reply.count or 0) >= REPEATS:
        return True
    if reply.finish_reason is None and reply.count is None:
        raise Skip("the server tells neither why it stopped nor after how many tokens")
    return False
