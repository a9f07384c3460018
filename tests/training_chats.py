"""Random chats for training, and the rule that their examples must keep."""

from tokenseam.text.examples import IGNORED, learned_spans

NOW = {"now": "2025-01-31"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Weather", "parameters": CITY}}]
_PIECES = [
    "Hello",
    " there",
    "a list:\n\n1. one",
    "写一首诗",
    "🙂",
    ".",
    '"x"',
    "1 < 2",
    "  ",
    "\n",
    "42",
    "<|im_",
    "end|>",
]
_MARKERS = ["<|im_end|>", "</s>", "<|end|>", "<|eot_id|>", "<s>", "[INST]", "/no_think"]
_EDGES = ["", "", "", "", " ", "\n", "\n\n"]


def random_chat(random, with_calls=False, with_thoughts=False):
    """Each text holds a word of its own, such as answer3, by which it can be found in the ids."""
    messages = []

    def add(role, word, **more):
        def text(word):
            pieces = random.choices(_PIECES, k=random.randint(0, 3)) + random.sample(_MARKERS, random.random() < 0.08)
            return f"{random.choice(_EDGES)}{random.choice(_PIECES[:7])} {word}{len(messages)}q{''.join(pieces)}"

        thought = {"reasoning_content": text("thought")} if role == "assistant" and with_thoughts else {}
        messages.append({"role": role, "content": text(word) if word else "", **thought, **more})

    if random.random() < 0.4:
        add("system", "rule")
    for _ in range(random.randint(1, 3)):
        add("user", "question")
        if with_calls and random.random() < 0.7:
            call_id = f"call{len(messages):05}"
            function = {"name": "get_weather", "arguments": {"city": f"city{len(messages)}q"}}
            add("assistant", None, tool_calls=[{"id": call_id, "type": "function", "function": function}])
            add("tool", "result", tool_call_id=call_id, name="get_weather")
        add("assistant", "answer")
    return messages


def learned_turns(examples):
    """The ids before each run of labels, and the ids in it."""
    for example in examples:
        ids, labels = example["input_ids"], example["labels"]
        assert len(ids) == len(labels) and labels[-1] != IGNORED
        for start, end in learned_spans(labels):
            assert labels[start:end] == ids[start:end]
            yield ids[:start], ids[start:end]


def assert_rule(codec, messages, tools=None, **variables):
    """Returns the examples and the text of each learned turn."""
    variables |= NOW
    examples = codec.encode_training_chat(messages, tools, template_kwargs=variables)
    indices = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    texts = []
    for index, (before, learned) in zip(indices, learned_turns(examples), strict=True):
        assert before == codec.encode_chat(messages[:index], tools, template_kwargs=variables)
        assert learned[-1] in codec.stop_token_ids | {codec.end_of_answer}
        assert codec.stop_token_ids.isdisjoint(learned[:-1])
        texts.append(codec.decode(learned))
    return examples, texts
