"""What HTTP costs: streaming clients against `tokenseam serve`, and the same prompts through `LLM.generate`."""

import argparse
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from harness import alternate, report, timed

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from serving import serve_model

from tokenseam import LLM, SamplingParams


def over_http(url, prompts, options):
    """The number of tokens that the clients got.

    They share the model's cores, so they are the standard library's: httpx takes more time than the server does.
    """

    def client(prompt):
        body = options | {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
        with closing(HTTPConnection(urlsplit(url).netloc)) as http:
            http.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            response = http.getresponse()
            assert response.status == 200, response.read()
            *_, usage, _done = [line for line in response if line.strip()]
        return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(client, prompts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    llm = LLM(arguments.model, prompt_lookup=False)
    options = {"max_tokens": arguments.output_tokens, "temperature": 0, "ignore_eos": True}
    expected = arguments.clients * arguments.output_tokens

    def prompts(round_number):
        """New in each round, so that neither side finds them in its prefix cache."""
        rng, vocabulary = random.Random(round_number), range(len(llm.codec.table.token_bytes))
        return [rng.choices(vocabulary, k=arguments.prompt_tokens) for _ in range(arguments.clients)]

    def library(round_number):
        results = llm.generate(prompts(round_number), SamplingParams(**options))
        assert sum(len(result.outputs[0].token_ids) for result in results) == expected

    with serve_model(arguments.model, "--no-prompt-lookup", "--log-level", "warning") as served:

        def http(round_number):
            assert over_http(served.url, prompts(round_number), options) == expected

        costs = alternate({"HTTP": timed(http), "library": timed(library)}, arguments.rounds)
    shape = f"{arguments.clients} × ({arguments.prompt_tokens} in, {arguments.output_tokens} out)"
    report(f"throughput over HTTP, {shape}", costs)


if __name__ == "__main__":
    main()
