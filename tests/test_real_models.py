"""Real weights in float32, against transformers and against the same request run in other ways."""

import pytest
import torch
import transformers

from tokenseam import LLM, SamplingParams, StructuredOutputsParams, TokenseamError

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Once upon a time, in a village by the sea,",
    "1, 1, 2, 3, 5, 8,",
    "Translate to German: good morning",
    "写一首关于秋天的诗:",
    "Q: Why is the sky blue?\nA:",
    "SELECT name FROM users WHERE",
    "Dear Sir or Madam,\n\n",
    "a\n\n5",
    "🙂🙂🙂",
    " ",
    "The three primary colours are red,",
    '{"name": "kettle", "price":',
    "Photosynthesis is the process by which",
    "Il était une fois",
    "x != y and y !=",
    "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n",
    "To boil an egg, first",
    "one two three one two three one two three one",
]
LENGTH = 16
# The real cost depends on the processor, and on a slow one too little is drafted to test anything.
TOKEN_COST = 0.12
GREEDY = SamplingParams(temperature=0, max_tokens=LENGTH, logprobs=2)
SEEDED = SamplingParams(temperature=0.8, top_p=0.9, seed=5, max_tokens=LENGTH, logprobs=2)
# OpenVINO's arithmetic depends on a batch's shape, so two runs may part where the best two logits are this close.
TIE = 0.001


@pytest.fixture(scope="module", params=["native", "openvino"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def llm(smollm, backend):
    return LLM(smollm, backend, "float32", prompt_lookup=False)


@pytest.fixture(scope="module")
def peer(smollm):
    return transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)


@pytest.fixture(scope="module")
def together(llm):
    results = llm.generate(PROMPTS + PROMPTS[:4], [GREEDY] * len(PROMPTS) + [SEEDED] * 4)
    return {GREEDY: results[: len(PROMPTS)], SEEDED: results[len(PROMPTS) :]}


def assert_equal_until_a_tie(output, other_ids):
    ties = (step for step, each in enumerate(output.logprobs) if each.top[0].logprob - each.top[1].logprob < TIE)
    end = next(ties, None)
    assert output.token_ids[:end] == other_ids[:end]


def assert_same(results, expected):
    for result, other in zip(results, expected, strict=False):
        output, reference = result.outputs[0], other.outputs[0]
        assert_equal_until_a_tie(reference, output.token_ids)
        assert output.logprobs[0].logprob == pytest.approx(reference.logprobs[0].logprob, abs=0.002)


def generate_with(peer, prompts_ids, stop_id, **options):
    width = max(map(len, prompts_ids))
    ids = torch.tensor([[stop_id] * (width - len(each)) + each for each in prompts_ids])
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts_ids])
    rows = peer.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=stop_id, **options)[:, width:].tolist()
    return [row[: row.index(stop_id) + 1] if stop_id in row else row for row in rows]


def test_greedy_ids_equal_transformers(peer, together):
    results = together[GREEDY]
    expected = generate_with(peer, [result.prompt_token_ids for result in results], 2, max_new_tokens=LENGTH)
    for result, ids in zip(results, expected, strict=True):
        assert_equal_until_a_tie(result.outputs[0], ids)


@pytest.mark.parametrize(
    "options",
    [{}, {"length_penalty": 0.0}, {"length_penalty": 2.0, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3}],
)
def test_beams_equal_transformers(llm, peer, options):
    for prompt in (PROMPTS[0], PROMPTS[17]):
        (result,) = llm.generate(prompt, SamplingParams(num_beams=4, n=3, max_tokens=10, **options))
        expected = generate_with(
            peer, [result.prompt_token_ids], 2, num_beams=4, num_return_sequences=3, max_new_tokens=10, **options
        )
        assert [output.token_ids for output in result.outputs] == expected


@pytest.mark.parametrize("params", [GREEDY, SEEDED])
def test_a_result_is_the_same_alone_and_from_the_cache(llm, together, params):
    llm.reset_prefix_cache()
    for prompt, expected in zip(PROMPTS[1:3], together[params][1:3], strict=True):
        alone, again = llm.generate(prompt, params), llm.generate(prompt, params)
        assert again[0].num_cached_tokens == len(expected.prompt_token_ids) - 1
        assert_same(alone + again, [expected] * 2)


def test_a_result_survives_preemption(smollm, backend, llm):
    # Six blocks of 32 tokens for five outputs that each grow into a second block.
    cramped = LLM(smollm, backend, "float32", max_model_len=64, cache_size=6 * 32 * 46_080 / 2**30)
    prompts = [llm.codec.encode(prompt * 8)[:24] for prompt in PROMPTS[:5]]
    params = [GREEDY, SEEDED] * 2 + [GREEDY]
    assert_same(cramped.generate(prompts, params), llm.generate(prompts, params))
    assert cramped.stats.preemptions > 0


def test_prompt_lookup_changes_nothing(smollm, backend, llm, together):
    guessing = LLM(smollm, backend, "float32", prompt_lookup=True)
    guessing._pipeline.engine.speculator._token_cost = TOKEN_COST
    assert_same(guessing.generate(PROMPTS[-4:], GREEDY), together[GREEDY][-4:])
    assert_same(guessing.generate(PROMPTS[:4], SEEDED), together[SEEDED])
    misleading = "".join(f"The next number in the list is {number}.\n" for number in range(1, 5))
    assert_same(guessing.generate(misleading, GREEDY), llm.generate(misleading, GREEDY))
    assert 0 < guessing.stats.accepted_tokens < guessing.stats.drafted_tokens


def test_a_draft_model_changes_nothing(backend):
    plain = LLM("openai-community/gpt2", backend, "float32", prompt_lookup=False)
    guessing = LLM("openai-community/gpt2", backend, "float32", draft_model="distilbert/distilgpt2")
    # This draft is too large to pay, and would never be asked.
    guessing._pipeline.engine.speculator._cost = 0.05
    guessing._pipeline.engine.speculator._token_cost = TOKEN_COST
    for params in (GREEDY, SEEDED):
        assert_same(guessing.generate(PROMPTS[:3], params), plain.generate(PROMPTS[:3], params))
    assert 0 < guessing.stats.accepted_tokens < guessing.stats.drafted_tokens


def test_a_draft_with_other_tokens_is_refused_naming_one(smollm):
    with pytest.raises(TokenseamError, match=r"id 0 is b'!' there and b'<\|endoftext\|>' here"):
        LLM(smollm, draft_model="distilbert/distilgpt2")


def test_a_chat_answers_and_stops_at_the_end_of_its_turn(llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (output,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=100))[0].outputs
    assert "Paris" in output.text
    assert (output.finish_reason, output.token_ids[-1]) == ("stop", 2)


def test_token_healing_finishes_a_word(llm):
    def continued(**options):
        params = SamplingParams(temperature=0, **options)
        return llm.generate("The capital of France is Pari", params)[0].outputs[0]

    assert continued(max_tokens=2).text == "-a"
    output = continued(max_tokens=1, token_healing=True)
    assert (output.text, output.token_ids) == ("s", llm.codec.encode(" Paris"))
    assert continued(max_tokens=9, token_healing=True, stop=".").text == "s"
    assert continued(max_tokens=1, token_healing=True, num_beams=3).text == "s"
    assert not continued(max_tokens=3, token_healing=True, bad_words=["Paris"]).text.startswith(("s.", "s,", "s "))


def test_json_keeps_the_escapes_that_the_model_writes(llm):
    params = SamplingParams(temperature=0, max_tokens=30, structured_outputs=StructuredOutputsParams(json_object=True))
    for line in (r'{"drink": "caf\u00e9"}', r'{"site": "http:\/\/a.org\/b"}'):
        assert llm.generate(f"{line}\n" * 3, params)[0].outputs[0].text == line
