"""Counts how often a banned word still gets out, here and with transformers' `bad_words_ids`.

Each prompt is answered freely, one word of the answer is banned, and both engines answer again from the same ids,
greedily and in float32. A leak is an answer that holds the word, whole and in the same letter case.
"""

import argparse
import random
import re

import harness  # noqa: F401  (turns telemetry off)
import torch
from transformers import AutoModelForCausalLM, NoBadWordsLogitsProcessor

from tokenseam import LLM, SamplingParams

QUESTIONS = ["Describe {}.", "Tell me a fact about {}.", "Write a line of poetry about {}.", "Why study {}?"]
TOPICS = """elephants volcanoes Kubernetes jazz chess penguins Saturn coffee glaciers democracy bicycles Shakespeare
photosynthesis Tokyo vaccines pyramids origami earthquakes Python honeybees violins inflation rainbows submarines Mozart
deserts chocolate telescopes dinosaurs Antarctica electricity libraries octopuses football gravity Vikings tornadoes
cheese satellites calculus lighthouses bacteria Picasso rivers encryption kangaroos meditation railways diamonds
sleep"""
BATCH = 50


def words_of(text):
    return re.findall(r"[^\W_]+", text)


def transformers_answers(model, codec, prompts, bans, max_tokens):
    """`bad_words_ids` covers a whole call, so each row of a batch gets the processor that the option would build."""
    stop_ids = sorted(codec.stop_token_ids)
    answers = []
    for start in range(0, len(prompts), BATCH):
        batch = prompts[start : start + BATCH]
        processors = [NoBadWordsLogitsProcessor(ban, stop_ids) for ban in bans[start : start + BATCH]]

        def ban_by_row(ids, scores, processors=processors):
            return torch.cat([each(ids[[row]], scores[[row]]) for row, each in enumerate(processors)])

        width = max(map(len, batch))
        output = model.generate(
            torch.tensor([stop_ids[:1] * (width - len(ids)) + ids for ids in batch]),
            attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in batch]),
            logits_processor=[ban_by_row],
            do_sample=False,
            max_new_tokens=max_tokens,
            eos_token_id=stop_ids,
            pad_token_id=stop_ids[0],
        )
        answers += output[:, width:].tolist()
    return answers


def holds(ids, run):
    return any(ids[start : start + len(run)] == run for start in range(len(ids)))


def report(name, words, texts):
    leaks = [(word, text) for word, text in zip(words, texts, strict=True) if word in words_of(text)]
    print(f"{name}: {len(leaks)} leaks in {len(words)} prompts", flush=True)
    for word, text in leaks[:3]:
        print(f"  {word}: {text!r}")
    return len(leaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=20)
    options = parser.parse_args()

    llm = LLM(options.model, dtype="float32")
    codec = llm.codec
    questions = [question.format(topic) for topic in TOPICS.split() for question in QUESTIONS][: options.prompts]
    system = {"role": "system", "content": "Be brief."}
    prompts = [codec.encode_chat([system, {"role": "user", "content": question}]) for question in questions]

    def answer(bans):
        params = [SamplingParams(temperature=0, max_tokens=options.max_tokens, bad_words=ban) for ban in bans]
        return [result.outputs[0] for result in llm.generate(prompts, params)]

    # The token limit may have cut an answer's last word.
    free = [words_of(output.text)[:-1] or words_of(output.text) for output in answer([()] * len(prompts))]
    rng = random.Random(0)
    words = [rng.choice([word for word in used if len(word) > 3] or used) for used in free]

    ours = answer(words)
    our_leaks = report("tokenseam", words, [output.text for output in ours])
    print(f"  {sum(output.stop_reason == 'bad_words' for output in ours)} answers ended early because of the ban")

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    spaced, bare = ([codec.encode(space + word, add_special_tokens=False) for word in words] for space in (" ", ""))
    theirs = transformers_answers(model, codec, prompts, [[ids] for ids in spaced], options.max_tokens)
    report("transformers, with a prefix space as it advises", words, [codec.decode(ids, True) for ids in theirs])

    # A second sequence can change only the greedy answers that hold it.
    again = [row for row, ids in enumerate(theirs) if holds(ids, bare[row])]
    bans = [[spaced[row], bare[row]] for row in again]
    redone = transformers_answers(model, codec, [prompts[row] for row in again], bans, options.max_tokens)
    for row, ids in zip(again, redone, strict=True):
        theirs[row] = ids
    report("transformers, with and without the space", words, [codec.decode(ids, True) for ids in theirs])
    raise SystemExit(1 if our_leaks else 0)


if __name__ == "__main__":
    main()
