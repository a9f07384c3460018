"""A bounded load run on loopback: many clients of every protocol, of whom some leave midway and some send nonsense.

The server runs in this process over a tiny random model, so that its blocks can be checked and its memory read. The
clients run in another. The exit status is 1 if a reply is lost or wrong, a block leaks or memory keeps growing.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import psutil
from engines import precision_of

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from byte_model import write_byte_model
from fakes import run
from serving import PATIENCE_SECONDS, serve_pipeline

from tokenseam import SamplingParams
from tokenseam.pipeline import load_pipeline
from tokenseam.runtimes.interface import MAX_STEP_TOKENS

# Memory is read after each part. The first fills the cache and the allocator's pools.
PARTS = 5
MAX_GROWTH = 0.05
# Small enough that sequences are preempted.
CACHE_GIB = precision_of("16-bit").element_type.size / 2048
COMPLETIONS, CHAT, RESPONSES, MESSAGES = PATHS = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
)
NOT_JSON = [b'{"prompt": ', b"[" * 100_000, b'{"prompt": "\\ud800"}']
WRONG_FIELDS = [
    {"allowed_token_ids": [1_000_000]},
    {"temperature": -1},
    {"bad_words": [""]},
    {"structured_outputs": {"regex": "("}},
    {"unheard_of": 1},
    {"tools": [{"type": "function", "name": 1}]},
]
EXTRAS = [
    {},
    {"bad_words": ["a", "b c"], "bad_words_match_inside": True},
    {"top_p": 0.9, "repetition_penalty": 1.2},
    {"cache_salt": "a tenant"},
]
EXTRAS_WITH_CHOICES = [*EXTRAS, {"n": 3}, {"use_beam_search": True, "n": 2}, {"prompt_logprobs": 2}]


def request_for(path, text, max_tokens):
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": max_tokens}
    prompt = {"prompt": text} if path == COMPLETIONS else {"messages": [{"role": "user", "content": text}]}
    return prompt | {"max_tokens": max_tokens}


def sound_request(rng, max_tokens):
    path = rng.choice(PATHS)
    text = rng.choice(["", "A preamble that many requests share. " * 3]) + rng.randbytes(rng.randint(1, 40)).hex()
    body = request_for(path, text, max_tokens) | {"ignore_eos": True, "stream": rng.random() < 0.5}
    if path in (COMPLETIONS, CHAT):
        return path, body | {"return_token_ids": True} | rng.choice(EXTRAS_WITH_CHOICES)
    return path, body | rng.choice(EXTRAS)


def read_reply(path, response, streams):
    """How many tokens a reply has and which of its outputs ended, or None if a stream lacks its last event."""
    texts = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    events = [json.loads(text) for text in texts if text != "[DONE]"] if streams else [response.json()]
    if path == RESPONSES:
        reply = events[-1].get("response", events[-1])
        return (reply["usage"]["output_tokens"], [0]) if reply.get("status") == "incomplete" else None
    if path == MESSAGES:
        has_ended = not streams or events.pop()["type"] == "message_stop"
        return (events[-1]["usage"]["output_tokens"], [0]) if has_ended else None
    choices = [choice for event in events for choice in event.get("choices", ())]
    tokens = sum(len(choice.get("token_ids", ())) for choice in choices)
    ended = sorted(choice["index"] for choice in choices if choice["finish_reason"])
    return (tokens, ended) if not streams or texts[-1] == "[DONE]" else None


async def stay(http, rng):
    path, body = sound_request(rng, max_tokens := rng.randint(1, 32))
    response = await http.post(path, json=body)
    if response.status_code != 200:
        return f"wrong status {response.status_code}"
    outputs = body.get("n", 1)
    if read_reply(path, response, body["stream"]) != (outputs * max_tokens, [*range(outputs)]):
        return f"incomplete reply from {path}"
    if path == RESPONSES and not body["stream"]:
        sequel = await http.post(
            path, json=request_for(path, "And?", 1) | {"previous_response_id": response.json()["id"]}
        )
        return "answered" if sequel.status_code == 200 else f"wrong status {sequel.status_code}"
    return "answered"


async def leave(http, rng):
    path, body = sound_request(rng, 1800)
    try:
        async with asyncio.timeout(rng.uniform(0.2, 0.6)):
            response = await http.post(path, json=body)
    except TimeoutError:
        return "left"
    return "answered" if response.status_code == 200 else f"wrong status {response.status_code}"


async def garble(http, rng):
    path = rng.choice(PATHS)
    bodies = [request_for(path, "a" * 5000, 1), *(request_for(path, "a", 1) | wrong for wrong in WRONG_FIELDS)]
    content = rng.choice([*NOT_JSON, *map(json.dumps, bodies)])
    response = await http.post(path, content=content, headers={"content-type": "application/json"})
    return "refused" if response.status_code == 400 else f"wrong status {response.status_code}"


def run_clients(url, numbers, clients):
    outcomes, unsent = Counter(), iter(numbers)

    async def client():
        async with httpx.AsyncClient(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False, verify=False) as http:
            for number in unsent:
                behave = {0: garble, 3: leave, 7: leave}.get(number % 10, stay)
                try:
                    outcomes[await behave(http, random.Random(number))] += 1
                except httpx.TransportError as error:
                    outcomes[f"lost ({type(error).__name__})"] += 1

    async def all_clients():
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(all_clients())
    return outcomes


def run_every_step_size(pipeline):
    """OpenVINO keeps kernels for each size of step that it meets. That is bounded, but would pass for a slow leak."""
    for size in range(1, MAX_STEP_TOKENS + 1):
        run(pipeline.engine, pipeline.prepare([0] * size, SamplingParams(max_tokens=1, prompt_logprobs=0)).request)
        pipeline.engine.reset()


def resident_mib():
    return psutil.Process().memory_info().rss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()

    outcomes, memory = Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        pipeline = load_pipeline(write_byte_model(Path(folder)), cache_size=CACHE_GIB, threads=1)
        cold = resident_mib()
        run_every_step_size(pipeline)
        print(f"memory before and after one step of each size, MiB: {cold:.0f}, {resident_mib():.0f}")
        with serve_pipeline(pipeline) as served, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for part in range(PARTS):
                numbers = range(options.requests * part // PARTS, options.requests * (part + 1) // PARTS)
                outcomes += pool.submit(run_clients, served.url, numbers, options.clients).result()
                served.wait_until_idle()
                memory.append(resident_mib())
            metrics = served.metrics()

    # Leaving `serve_pipeline` has raised if any block is neither free nor held by the prefix cache.
    failures = sum(count for name, count in metrics.items() if name.startswith('responses_total{status="5'))
    growth = memory[-1] / memory[0] - 1
    print(f"{options.requests} requests from {options.clients} clients: {dict(outcomes.most_common())}")
    print(f"5xx: {failures:.0f}; disconnects seen: {metrics['disconnects_total']:.0f}; leaked blocks: none")
    print(f"steps: {metrics['steps_total']:.0f}; preemptions: {metrics['preemptions_total']:.0f}")
    print(f"memory after each part, MiB: {', '.join(f'{each:.0f}' for each in memory)} ({growth:+.1%})")
    return int(bool(failures or outcomes.keys() - {"answered", "left", "refused"} or growth > MAX_GROWTH))


if __name__ == "__main__":
    sys.exit(main())
