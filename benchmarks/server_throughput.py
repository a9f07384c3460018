"""What HTTP costs: streaming clients against `tokenseam serve`, and the same prompts through `LLM.generate`."""

import argparse
import asyncio
import json
import random
import sys
from pathlib import Path

import httpx
from harness import alternate, report, timed

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from serving import serve_model

from tokenseam import LLM, SamplingParams


async def over_http(url, prompts, options):
    """The number of tokens that the clients got."""

    async def client(prompt):
        body = options | {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
        async with http.stream("POST", "/v1/completions", json=body) as response:
            *_, usage, _done = [line async for line in response.raise_for_status().aiter_lines() if line]
        return json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"]

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=False) as http:
        return sum(await asyncio.gather(*map(client, prompts)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    llm = LLM(arguments.model)
    options = {"max_tokens": arguments.output_tokens, "temperature": 0, "ignore_eos": True}
    expected = arguments.clients * arguments.output_tokens

    def prompts(round_number):
        """New in each round, so that neither side finds them in its prefix cache."""
        rng, vocabulary = random.Random(round_number), range(len(llm.codec.table.token_bytes))
        return [rng.choices(vocabulary, k=arguments.prompt_tokens) for _ in range(arguments.clients)]

    def library(round_number):
        results = llm.generate(prompts(round_number), SamplingParams(**options))
        assert sum(len(result.outputs[0].token_ids) for result in results) == expected

    with serve_model(arguments.model) as served:

        def http(round_number):
            assert asyncio.run(over_http(served.url, prompts(round_number), options)) == expected

        costs = alternate({"HTTP": timed(http), "library": timed(library)}, arguments.rounds)
    shape = f"{arguments.clients} × ({arguments.prompt_tokens} in, {arguments.output_tokens} out)"
    report(f"throughput over HTTP, {shape}", costs)


if __name__ == "__main__":
    main()
