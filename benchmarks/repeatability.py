"""How many greedy outputs change under load, on tokenseam's server and on llama-server.

Each prompt is answered alone, and then again among concurrent clients. Neither server may use its prefix cache, so the
second answer is computed in full, and only the other requests in its batches differ.
"""

import secrets
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product

from servers import GREEDY, llama_server, parse_options, post, tokenseam_server

OPENINGS = [
    "The history of",
    "I never liked",
    "A poem about",
    "Nobody expected",
    "She wrote about",
    "Three facts on",
    "The trouble with",
    "Children love",
    "We then discussed",
    "Last year,",
]
TOPICS = ["bread", "trains", "the moon", "chess", "rivers", "music", "money", "cats", "winter", "computers"]


def count_changes(name, url, prompts, options, uncached):
    def output(prompt):
        body = GREEDY | uncached() | {"prompt": prompt, "max_tokens": options.output_tokens}
        reply = post(url, "/v1/completions", body)
        assert reply["usage"]["completion_tokens"] == options.output_tokens
        assert not reply["usage"].get("prompt_tokens_details", {}).get("cached_tokens")
        return reply["choices"][0]["text"]

    alone = list(map(output, prompts))
    with ThreadPoolExecutor(options.clients) as pool:
        changed = sum(first != second for first, second in zip(alone, pool.map(output, prompts), strict=True))
    print(
        f"{name}: {changed} of {len(prompts)} greedy outputs of {options.output_tokens} tokens change among "
        f"{options.clients} clients",
        flush=True,
    )


def main():
    options = parse_options(__doc__, prompts=100, output_tokens=16, clients=8)
    prompts = [f"{opening} {topic}" for opening, topic in islice(product(OPENINGS, TOPICS), options.prompts)]
    with tokenseam_server(options) as url:
        count_changes("tokenseam", url, prompts, options, lambda: {"cache_salt": secrets.token_hex(8)})
    with llama_server(options, options.clients, 256 + options.output_tokens, "--cache-ram", 0) as url:
        count_changes("llama-server", url, prompts, options, lambda: {"cache_prompt": False})


if __name__ == "__main__":
    main()
