"""Times 10,000 bans, beam search, prompt lookup and a draft model, on chat prompts with greedy decoding.

A time covers the whole request, its prompt included. Every round starts with an empty prefix cache.
"""

import random
import statistics
import time
from dataclasses import replace
from itertools import count, islice

import engines
import peers
from harness import alternate, report, timed

from tokenseam import LLM, SamplingParams

PROSE = [
    "Write a long story about a lighthouse keeper who finds a map.",
    "Explain in detail how rivers shape the land over time.",
    "Write a long letter to a friend about a first week in a new city.",
    "Describe at length how bread is made, from the field to the table.",
]
EDITS = [
    """Copy this code exactly, but rename the variable total to amount.

def invoice(lines, tax_rate, discount):
    total = 0
    for line in lines:
        if line.quantity < 0:
            raise ValueError("a quantity cannot be negative")
        total += line.quantity * line.unit_price
    if discount is not None:
        total -= min(discount.value, total)
    tax = round(total * tax_rate, 2)
    return {"net": total, "tax": tax, "gross": total + tax, "lines": len(lines)}""",
    """Copy this notice exactly, but change Tuesday to Friday.

The reading room on the second floor will close on Tuesday while the heating is repaired. Books that were ordered from \
the archive can be collected at the front desk, and loans that fall due that day are extended by one week. The study \
desks in the east wing stay open until nine in the evening. We expect to reopen the next morning, and we thank all \
readers for their patience.""",
    """Copy this JSON exactly, but set the port to 9090.

{
  "service": "inventory",
  "port": 8080,
  "database": {"name": "stock", "pool_size": 12, "timeout_seconds": 30},
  "logging": {"level": "warning", "format": "json", "keep_days": 14},
  "features": ["barcode_lookup", "low_stock_alerts", "weekly_report"]
}""",
    """Copy this query exactly, but change the year 2023 to 2024.

SELECT customers.name, customers.country, COUNT(orders.id) AS order_count, SUM(orders.price) AS revenue
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.year = 2023 AND orders.status = 'delivered'
GROUP BY customers.name, customers.country
HAVING COUNT(orders.id) > 5
ORDER BY revenue DESC
LIMIT 20;""",
]


def prompt_for(llm, texts, number):
    # The number comes first so that rounds share no prefix, in a draft model's cache either.
    system = {"role": "system", "content": f"{number}. You are a helpful assistant."}
    return llm.codec.encode_chat([system, {"role": "user", "content": texts[number % len(texts)]}])


def load(args, model=None, **options):
    llm = LLM(model or args.model, threads=args.threads, max_model_len=2048, **{"prompt_lookup": False} | options)
    if not options:
        peers.describe(model or args.model, llm.dtype, args.threads)
    return llm


def bans(args):
    llm = load(args)
    # Many short rounds, since a machine's speed drifts by more than bans cost.
    tokens, rounds = args.tokens or 16, 10 * args.rounds
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    # The earliest whole words of the vocabulary are its commonest, so the output keeps starting phrases of the list.
    pieces = (llm.codec.decode([token]) for token in range(min(5000, len(llm.codec.table.token_bytes))))
    words = [piece[1:] for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()]
    draw = random.Random(0)
    prompt = prompt_for(llm, PROSE, 0)
    free = llm.generate(prompt, params)[0].outputs[0].token_ids
    written = " ".join(llm.codec.decode(prompt + free).split())
    set_up = []

    def decode(params):
        start = time.perf_counter()
        stream = llm.generate_stream(prompt, params)
        ready = time.perf_counter()
        ids = [token for piece in stream for token in piece.outputs[0].token_ids]
        seconds = time.perf_counter() - ready
        if ids != free:
            raise SystemExit("a ban fired, so the times do not compare")
        if params.bad_words:
            set_up.append(ready - start)
        return seconds

    def with_bans(_):
        phrases = (" ".join(draw.choices(words, k=draw.randint(2, 4))) for _ in count())
        return decode(replace(params, bad_words=list(islice((p for p in phrases if p not in written), args.bans))))

    contenders = {"with bans": with_bans, "without": lambda _: decode(params)}
    costs = alternate({name: peers.cold(llm, each) for name, each in contenders.items()}, rounds, warm_up=False)
    report(f"{args.bans:,} bans that do not fire, {tokens} tokens", costs)
    print(f"  before that, a new list of bans takes {statistics.median(set_up):.3g} s to prepare")


def beams(args):
    import torch

    llm = load(args)
    tokens = args.tokens or 32
    model = peers.fastest_transformers_model(args.model, args.threads, (4, 1))
    print(f"GenAI: 16-bit weights; arithmetic and cache in {llm.dtype}")
    folder, settings = engines.ir_folder(args.exports), engines.genai_settings("16-bit", args.threads)
    paged, stateful = engines.genai_paged(folder, settings, 2048), engines.genai_stateful(folder, settings)
    params = SamplingParams(num_beams=4, min_tokens=tokens, max_tokens=tokens)
    options = {"num_beams": 4, "min_new_tokens": tokens, "do_sample": False}

    def transformers(prompt):
        ids = torch.tensor([prompt])
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options)[
            0, len(prompt) :
        ]

    def contender(search):
        def work(number):
            if (length := len(search(prompt_for(llm, PROSE, number)))) != tokens:
                raise SystemExit(f"a beam search gave {length} tokens, not {tokens}, so the times do not compare")

        return timed(work)

    contenders = {
        "tokenseam": peers.cold(llm, contender(lambda prompt: llm.generate(prompt, params)[0].outputs[0].token_ids)),
        "transformers": contender(transformers),
        "GenAI": contender(lambda prompt: paged([prompt], tokens, **options)[0]),
        "GenAI stateful": contender(lambda prompt: stateful([prompt], tokens, **options)[0]),
    }
    report(f"4 beams, {tokens} tokens", alternate(contenders, args.rounds))


def compare_speculation(title, fast, plain, texts, tokens, rounds):
    outputs = {}

    def contender(llm):
        def seconds_a_token(number):
            params = SamplingParams(temperature=0, max_tokens=tokens if number else min(tokens, 8))
            start = time.perf_counter()
            (result,) = llm.generate(prompt_for(llm, texts, number), params)
            seconds = time.perf_counter() - start
            outputs.setdefault(number, []).append(result.outputs[0].token_ids)
            return seconds / len(result.outputs[0].token_ids)

        return peers.cold(llm, seconds_a_token)

    before = fast.stats
    costs = alternate({"speculating": contender(fast), "plain": contender(plain)}, rounds)
    report(f"{title}, up to {tokens} tokens", costs, "s a token")
    accepted = fast.stats.accepted_tokens - before.accepted_tokens
    drafted = fast.stats.drafted_tokens - before.drafted_tokens
    same = sum(first == second for number, (first, second) in outputs.items() if number)
    print(f"  {accepted} of {drafted} drafted tokens were accepted; {same} of {rounds} outputs equal the plain one")


def lookup(args):
    plain, fast = load(args), load(args, prompt_lookup=True)
    for kind, texts in (("copy-and-edit prompts", EDITS), ("free prose", PROSE)):
        compare_speculation(f"prompt lookup on {kind}", fast, plain, texts, args.tokens or 128, args.rounds)


def draft(args):
    plain, fast = load(args, args.target), load(args, args.target, draft_model=args.draft)
    compare_speculation(f"{args.draft} drafting", fast, plain, PROSE, args.tokens or 64, args.rounds)


ROWS = {"bans": bans, "beams": beams, "lookup": lookup, "draft": draft}


def main():
    parser = peers.options(__doc__, ROWS, exported=True)
    parser.add_argument("--tokens", type=int, help="to generate; the default is 16 to 128, by row")
    parser.add_argument("--bans", type=int, default=10_000)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the draft row's model")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    if "beams" in args.rows:
        engines.ir_folder(args.exports)
    for name in args.rows:
        ROWS[name](args)


if __name__ == "__main__":
    main()
