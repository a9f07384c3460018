import json
from collections import Counter
from itertools import pairwise

from byte_model import ASSISTANT, BOS, END, SYSTEM, TEMPLATE, USER, write_byte_model
from serving import Script, fake_pipeline

from tokenseam import Codec

FOUR_AS = ["--allowed-token-ids", ord("a"), "--max-tokens", 4, "--json"]


def turns(outcome):
    assert outcome.status == 0, outcome
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_each_line_is_a_turn_that_reuses_the_cache(command, byte_model):
    first, second = turns(command("chat", byte_model, *FOUR_AS, stdin=b"hi\r\n\r\nmore"))
    assert first["prompt_token_ids"] == [BOS, USER, *b"hi", END, ASSISTANT]
    assert second["prompt_token_ids"] == [*first["prompt_token_ids"], *b"aaaa", END, USER, *b"more", END, ASSISTANT]
    # The reply's last token was sampled and never run.
    assert second["num_cached_tokens"] == len(first["prompt_token_ids"]) + 3


def test_old_turns_are_dropped_aloud_and_the_system_message_stays(command, byte_model):
    lines = b"".join(b"turn %d\n" % number for number in range(6))
    outcome = command("chat", byte_model, "--system", "s", "--max-model-len", 64, *FOUR_AS, stdin=lines)
    prompts = [turn["prompt_token_ids"] for turn in turns(outcome)]
    assert [prompt.count(USER) for prompt in prompts] == [1, 2, 3, 4, 3, 4]
    assert all(prompt[:4] == [BOS, SYSTEM, *b"s", END] for prompt in prompts)
    assert prompts[4][4:11] == [USER, *b"turn 2"]
    assert outcome.err.count("dropped") == 1
    assert "dropped the oldest 2 turns to fit the window of 64 tokens" in outcome.err


def test_a_turn_renders_its_history_once_and_at_most_three_times_near_the_window(command, byte_model, monkeypatch):
    renders, encode_chat = Counter(), Codec.encode_chat

    def counting(codec, messages, *arguments, **options):
        renders[messages[-1]["content"]] += len(messages) > 3
        return encode_chat(codec, messages, *arguments, **options)

    monkeypatch.setattr(Codec, "encode_chat", counting)
    lines = b"".join(b"%d%b\n" % (number, b"x" * (number % 7)) for number in range(60))
    outcome = command("chat", byte_model, "--max-model-len", 256, *FOUR_AS, stdin=lines)
    lengths = [len(turn["prompt_token_ids"]) for turn in turns(outcome)]
    trimmed = [after for before, after in pairwise(lengths) if after < before]
    assert len(trimmed) == outcome.err.count("dropped") > 3
    expected = [3 if after < before else 2 if after + 32 > 252 else 1 for before, after in pairwise(lengths)]
    # The model is tried with one message first, and the first two turns have no more history than one.
    assert list(renders.values())[3:] == expected[1:]
    assert 1 in expected[30:]
    # Each time, just enough goes to come under three quarters of the room. No turn has more than 16 tokens.
    assert all(189 - 16 < length <= 189 for length in trimmed)


def test_a_message_longer_than_the_window_is_refused(command, byte_model):
    assert command("chat", byte_model, "--max-model-len", 32, stdin=b"a" * 40).refused("shorten the message")


def test_a_model_with_no_template_is_refused_before_any_input(command, tmp_path):
    assert command("chat", write_byte_model(tmp_path / "base", template=None)).refused("chat template")


def test_reasoning_is_a_field_of_its_own_in_json_and_in_the_history(command, tmp_path, monkeypatch):
    thought = "{{ '<think>' ~ message.reasoning ~ '</think>' if message.reasoning }}{{ message.content }}"
    codec = Codec.load(write_byte_model(tmp_path, TEMPLATE.replace("{{ message.content }}", thought)))
    pipeline = fake_pipeline(codec, Script(codec, "<think>\nHm.\n</think>\nYes"))
    monkeypatch.setattr("tokenseam.llm.load_pipeline", lambda **options: pipeline)
    first, second = turns(command("chat", tmp_path, "--temperature", 0, "--json", stdin=b"hi\nmore"))
    fields = [first["outputs"][0][name] for name in ("text", "reasoning", "content", "tool_calls")]
    assert fields == ["<think>\nHm.\n</think>\nYes", "Hm.", "Yes", []]
    assert "<|assistant|><think>Hm.</think>Yes<|end|>" in codec.decode(second["prompt_token_ids"])
