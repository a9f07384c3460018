"""The ids before each learned turn are those that the turn is served, and its labels end with a stop id."""

import re
from random import Random

import pytest
from round_trip import codec_of
from small_templates import template_of
from training_chats import NOW, TOOLS, assert_rule, learned_turns, random_chat
from vocabularies import MISTRAL_V3, TEKKEN, cached_codec, said, templated, user, write_byte_level

from tokenseam import Codec, TokenseamError
from tokenseam.text.chat.outline import Outliner
from tokenseam.text.chat.template import ChatTemplate

TWO_TURNS = [*user("First question"), said("assistant", "One"), *user("Second question"), said("assistant", "Two")]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + CONTENT }}<|im_end|>{% endfor %}"
PROMPT = "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
VOCABULARIES = [
    *("baichuan2-13b-chat", "deepseek-coder-6.7b-instruct", "falcon", "llama-2-7b", "llama-3.2-3b-instruct"),
    *("mistral-7b-instruct-v0.2", "phi-3-mini", "qwen-7b-chat", "qwen2.5-7b-instruct", "yi-6b-chat"),
    *(f"gguf/ggml-vocab-{name}.gguf" for name in ("baichuan", "deepseek-coder", "gpt-2", "llama-spm", "phi-3")),
]
# What these files lack for a chat.
SUPPLIED = {
    "falcon": {"eos_token": "<|endoftext|>"},
    "qwen-7b-chat": {"eos_token": "<|im_end|>"},
    "llama-2-7b": {"chat_template": "llama-2"},
    "gguf/ggml-vocab-llama-spm.gguf": {"chat_template": "llama-2"},
}


def check_random_chats(codec, seed, rounds, **variables):
    """Returns how many chats the template took. One that it refuses must be refused for serving too."""
    random, taken = Random(seed), 0
    for number in range(rounds):
        tools = TOOLS if number % 3 == 2 or "tool_use" in str(seed) else None
        messages = random_chat(random, bool(tools), number % 2)
        try:
            _, texts = assert_rule(codec, messages, tools, **variables)
        except TokenseamError:
            with pytest.raises(TokenseamError):
                for index in (index for index, each in enumerate(messages) if each["role"] == "assistant"):
                    codec.encode_chat(messages[:index], tools, template_kwargs=variables)
            continue
        taken += 1
        turns = [(index, each) for index, each in enumerate(messages) if each["role"] == "assistant"]
        has_block = "<think>" in (codec.chat_template or "") or "analysis" in (codec.chat_template or "")
        for (index, message), text in zip(turns, texts, strict=True):
            words = re.findall(r"(?:rule|question|result|answer|city|thought)\d+q", text)
            thought = [f"thought{index}q"] if number % 2 and (has_block or len(words) > 1) else []
            assert words == [*thought, f"{'city' if 'tool_calls' in message else 'answer'}{index}q"], text
    return taken


def test_the_rule_holds_for_every_real_template(shared, tmp_path):
    paths = sorted((shared / "templates").rglob("*.jinja"))
    variables = {"enable_thinking": True, "thinking": True, "functions": "[]", "datetime": "today"}
    assert len(paths) >= 38
    for path in paths:
        codec = codec_of(tmp_path, path.read_text())
        assert check_random_chats(codec, path.name, 9, **variables) >= 3, path.name


@pytest.mark.parametrize("name", VOCABULARIES)
def test_the_rule_holds_for_every_real_vocabulary(shared, real, name):
    codec = real(name, **SUPPLIED.get(name, {}))
    if codec.chat_template is None:
        codec = Codec(codec.files, "chatml", SUPPLIED.get(name, {}).get("eos_token"))
    assert check_random_chats(codec, name, 15) >= 4
    for template in ("template_alpaca", "Qwen-Qwen3-0.6B"):
        other = Codec(codec.files, shared / "templates" / f"{template}.jinja", list(codec.stop_token_ids))
        assert check_random_chats(other, name, 4) >= 2


def test_every_real_vocabulary_is_listed(shared):
    folder = shared / "tokenizers"
    found = {each.relative_to(folder).as_posix() for each in (*folder.iterdir(), *folder.glob("gguf/*.gguf"))}
    assert found - {"gguf"} == set(VOCABULARIES)


@pytest.mark.parametrize("file", [TEKKEN, MISTRAL_V3], ids=["tekken", "v3"])
def test_the_rule_holds_under_mistral_common(file):
    random = Random(0)
    for number in range(8):
        assert_rule(cached_codec(file), random_chat(random, number % 2), TOOLS if number % 2 else None)


@pytest.mark.parametrize("start", ["''", "'<think>\\n'"])
@pytest.mark.parametrize("form", ["tags", "lines"])
def test_the_rule_holds_for_small_templates(tmp_path, form, start):
    assert check_random_chats(codec_of(tmp_path, template_of(form, True, start)), form, 30) == 30


@pytest.fixture
def chatml(tmp_path):
    return Codec.load(write_byte_level(tmp_path), "chatml")


def test_a_chat_whose_history_is_kept_is_one_example(chatml):
    (example,), texts = assert_rule(chatml, TWO_TURNS)
    assert texts == ["One<|im_end|>", "Two<|im_end|>"]
    assert example["input_ids"] == chatml.encode_chat(TWO_TURNS, add_generation_prompt=False)[:-1]


def test_a_token_that_would_span_the_seam_is_split(smollm):
    codec, messages = cached_codec(smollm), [*user("Hi"), said("assistant", "\n\nHello"), *TWO_TURNS[2:]]
    examples, texts = assert_rule(codec, messages)
    assert (len(examples), texts[0]) == (2, "\n\nHello<|im_end|>")


@pytest.mark.parametrize(
    ("name", "stops", "count", "expected"),
    [
        ("Qwen-Qwen3-0.6B", (), 2, ["<think>\nHm\n</think>\n\nOne<|im_end|>", "<think>\n\n</think>\n\nTwo<|im_end|>"]),
        ("2026/GLM-4.7-Flash", ("<|user|>",), 2, ["Hm</think>One<|user|>", "</think>Two<|user|>"]),
        ("template_alpaca", (), 2, ["One</s>", "Two</s>"]),
        ("template_chatml", (), 1, ["One<|im_end|>", "Two<|im_end|>"]),
        ("microsoft-Phi-3.5-mini-instruct", (), 1, ["One<|end|>", "Two<|end|>"]),
    ],
)
def test_what_real_templates_learn(shared, tmp_path, name, stops, count, expected):
    codec = codec_of(tmp_path, (shared / "templates" / f"{name}.jinja").read_text(), stops=stops)
    messages = [TWO_TURNS[0], TWO_TURNS[1] | {"reasoning_content": "Hm"}, *TWO_TURNS[2:]]
    examples, texts = assert_rule(codec, messages)
    assert (len(examples), texts) == (count, expected)


def test_reasoning_that_a_template_cuts_from_the_content_is_learned(shared, tmp_path):
    codec = codec_of(tmp_path, (shared / "templates" / "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B.jinja").read_text())
    _, texts = assert_rule(codec, [*user("Hi"), said("assistant", "<think>\nHm\n</think>\n\nYes")])
    assert texts == ["Hm\n</think>\n\nYes<｜end▁of▁sentence｜>"]


def test_reasoning_after_a_prompt_that_turns_it_off_is_refused(tmp_path):
    codec = codec_of(tmp_path, template_of("tags", True, "'<think>\\n\\n</think>\\n\\n'"))
    assert assert_rule(codec, TWO_TURNS)[1] == ["One<|end|>", "Two<|end|>"]
    with pytest.raises(TokenseamError, match="message 2 has reasoning, but its prompt turns reasoning off"):
        codec.encode_training_chat([*user("Hi"), said("assistant", "Yes", reasoning_content="Hm")])


def test_reasoning_tags_in_the_content_count_though_they_are_no_tokens(tmp_path):
    content = "('<thought>' + m.reasoning_content + '</thought>' if m.reasoning_content else '') + m.content"
    source = TURNS.replace("CONTENT", content) + PROMPT.replace("\\n", "\\n<thought>")
    codec = templated(tmp_path, source, eos_token="<|im_end|>")
    _, texts = assert_rule(codec, [*user("Hi"), said("assistant", "<thought>Hm</thought>Yes")])
    assert texts == ["Hm</thought>Yes<|im_end|>"]


@pytest.mark.parametrize("start", ["''", "'<think>\\n'"])
def test_a_chat_fits_the_length_of_its_longest_example(tmp_path, start):
    codec, random = codec_of(tmp_path, template_of("tags", True, start)), Random(0)
    for number in range(12):
        messages = random_chat(random, False, number % 2)
        longest = max(len(each["input_ids"]) for each in codec.encode_training_chat(messages))
        fits = [codec.training_chat_fits(longest + spare, messages, None, None) for spare in (-20, -1, 0, 20)]
        assert fits == [False, False, True, True]


def test_a_first_message_and_one_of_weight_0_are_only_context(chatml):
    messages = [said("assistant", "Hello"), TWO_TURNS[0], TWO_TURNS[1] | {"weight": 0}, *TWO_TURNS[2:], *user("Bye")]
    ((before, learned),) = learned_turns(chatml.encode_training_chat(messages))
    assert (before, chatml.decode(learned)) == (chatml.encode_chat(messages[:4]), "Two<|im_end|>")
    with pytest.raises(TokenseamError, match="nothing to learn"):
        chatml.encode_training_chat(messages[:4])


# Each treats a text otherwise while it is the last of a prompt, which no rendering of the whole chat shows.
@pytest.mark.parametrize(
    "content",
    [
        "m.content + ('!' if loop.last and 'Second' in m.content else '')",
        "m.content + ('!' if loop.last and 'second' in m.content | lower else '')",
        "m.content + ('!' if loop.last and m.content.startswith(word) else '')",
        "m.content + ('!' if loop.last and m.content == 'Second question' else '')",
        "m.content + ('!' if loop.last and m.content | length > 14 and m.role == 'user' else '')",
        "m.content + ('!' if loop.last and m.content | length < 60 and m.role == 'user' else '')",
        "(m.content | upper if loop.last and m.role == 'user' else m.content)",
        "(m.content.strip('n') if loop.last and m.role == 'user' else m.content)",
        "(m.content | tojson if loop.last and m.role == 'user' else m.content)",
    ],
)
def test_a_template_that_reads_the_content_is_followed(tmp_path, content):
    source = "{% set word = 'Sec' %}" + TURNS.replace("CONTENT", content) + PROMPT
    examples, _ = assert_rule(templated(tmp_path, source, eos_token="<|im_end|>"), [*TWO_TURNS, *TWO_TURNS])
    assert len(examples) > 1


def test_texts_that_spell_a_marker_together_stay_text(tmp_path):
    codec = templated(tmp_path, TURNS.replace("CONTENT", "m.content.replace('cut', '')") + PROMPT)
    assert_rule(codec, [*user("a<|im_cutend|>b"), said("assistant", "c<|im_cutend|>d")])


def test_outlines_change_nothing(shared, tmp_path, monkeypatch):
    def examples(codec, chats):
        return [codec.encode_training_chat(each, template_kwargs=NOW | {"enable_thinking": True}) for each in chats]

    random = Random(1)
    chats = [random_chat(random, False, number % 2) for number in range(12)]
    names = ("Qwen-Qwen3-0.6B", "GLM-4.6", "openai-gpt-oss-120b", "HuggingFaceTB-SmolLM3-3B", "llama-cpp-deepseek-r1")
    codecs = [codec_of(tmp_path, (shared / "templates" / f"{name}.jinja").read_text()) for name in names]
    quick = [examples(codec, chats) for codec in codecs]
    monkeypatch.setattr(Outliner, "outline", lambda self, chat: (chat, []))
    assert [examples(codec, chats) for codec in codecs] == quick


@pytest.fixture
def renderings(monkeypatch):
    calls, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *arguments: calls.append(1) or render(*arguments))
    return calls


def test_a_chat_of_a_known_outline_is_rendered_once(chatml, renderings):
    def chat(word):
        return [said(role, f"{word} <{number}> {role}") for number in range(6) for role in ("user", "assistant")]

    chatml.encode_training_chat(chat("early"))
    renderings.clear()
    chatml.encode_training_chat(chat("late"))
    assert len(renderings) == 1


def test_a_long_history_is_rendered_a_few_times_for_serving(chatml, renderings):
    chatml.encode_chat([*TWO_TURNS * 200, *user("1 < 2")])
    assert len(renderings) == 3


def test_raw_text_ends_with_a_stop_id_and_keeps_its_prompts_ids(chatml):
    example, prompt = chatml.encode_training_text("he fox", "t"), chatml.encode("t")
    ((before, learned),) = learned_turns([example])
    assert (before, chatml.decode(learned)) == (prompt, "he fox<|im_end|>")
    assert chatml.encode_training_text("the<|im_end|>")["input_ids"] == chatml.encode("the<|im_end|>")
