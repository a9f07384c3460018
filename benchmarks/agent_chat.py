"""An agent's chat from end to end, on tokenseam's server and on llama-server.

A long system prompt describes the tools, and each turn sends the whole history with one more result. The history's
replies are scripted, so both servers get the same prompts, and both must report the same counts of tokens. Each keeps
its prefix cache between turns. llama-server has one slot, and flash attention if that is faster here.
"""

import random
from contextlib import ExitStack
from functools import partial

from harness import alternate, report, timed
from peers import fastest
from servers import GREEDY, llama_server, parse_options, post, tokenseam_server

THINGS = ["order", "invoice", "customer", "parcel", "refund", "ticket", "product", "supplier"]
STATES = ["open", "paid", "late", "sent", "closed"]
WINDOW = 8192


def turns(chat_number, options):
    """The messages of each request. Chats differ from their first words, so none finds another in a cache."""
    rng = random.Random(chat_number)
    tools = [
        f"- find_{rng.choice(THINGS)}_{number}(id, state): returns the records in that state, the newest first."
        for number in range(options.tools)
    ]
    system = "\n".join([f"{chat_number}. You answer questions about a shop. Call one tool in each turn.", *tools])
    messages = [{"role": "system", "content": system}]
    for _ in range(options.turns):
        records = [f"{rng.choice(THINGS)} {rng.randrange(1000)} is {rng.choice(STATES)}" for _ in range(8)]
        messages.append({"role": "user", "content": f"The tool returned: {'; '.join(records)}. What is next?"})
        yield list(messages)
        call = f"find_{rng.choice(THINGS)}(id={rng.randrange(1000)}, state={rng.choice(STATES)})"
        messages.append({"role": "assistant", "content": f"That does not settle it, so I will call {call}."})


def ask(url, messages, output_tokens):
    usage = post(url, "/v1/chat/completions", GREEDY | {"messages": messages, "max_tokens": output_tokens})["usage"]
    assert usage["completion_tokens"] == output_tokens
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def main():
    options = parse_options(__doc__, turns=10, tools=16, output_tokens=24, rounds=3)
    lengths, computed = {}, {}

    def chat(name, url, round_number):
        counts = [ask(url, messages, options.output_tokens) for messages in turns(round_number, options)]
        prompts = [length for length, _ in counts]
        assert lengths.setdefault(round_number, prompts) == prompts, "the servers' prompts differ in length"
        computed[name] = sum(length - cached for length, cached in counts)

    with ExitStack() as running:
        ours = running.enter_context(tokenseam_server(options))
        theirs = {
            flash: running.enter_context(llama_server(options, 1, WINDOW, "--flash-attn", flash))
            for flash in ("on", "off")
        }
        for url in (ours, *theirs.values()):
            ask(url, [{"role": "user", "content": "Hello"}], 2)
        # The middle turn has the chat's average context.
        trial = list(turns(0, options))[options.turns // 2]
        trials = {flash: partial(ask, url, trial, 4 * options.output_tokens) for flash, url in theirs.items()}
        urls = {"tokenseam": ours, "llama-server": theirs[fastest("llama-server's flash attention", trials)]}
        contenders = {name: timed(partial(chat, name, url)) for name, url in urls.items()}
        costs = alternate(contenders, options.rounds, warm_up=False)
    first, last = lengths[options.rounds][0], lengths[options.rounds][-1]
    print("prompt tokens computed in a chat:", ", ".join(f"{name} {count}" for name, count in computed.items()))
    report(f"a chat of {options.turns} turns ({first} to {last} in, {options.output_tokens} out)", costs)


if __name__ == "__main__":
    main()
