"""What must hold for any text, in every vocabulary format."""

import random

import pytest
from vocabularies import GPT2, MISTRAL_V3, TEKKEN, cached_codec, controls, said
from watching import stream, watch

FOLDERS = {
    "baichuan2-13b-chat": None,
    "deepseek-coder-6.7b-instruct": None,
    "falcon": "chatml",
    "gguf/ggml-vocab-deepseek-coder.gguf": "chatml",
    "gguf/ggml-vocab-llama-spm.gguf": "llama-2",
    "gguf/ggml-vocab-phi-3.gguf": "llama-2",
    "llama-2-7b": "llama-2",
    "llama-3.2-3b-instruct": None,
    "mistral-7b-instruct-v0.2": None,
    "phi-3-mini": None,
    "qwen-7b-chat": "chatml",
    "qwen2.5-7b-instruct": None,
    "yi-6b-chat": None,
}
ATOMS = [*"ab.,+<>[]|\"'07 \n\t", "the", " the", "hel", "lo", "  ", "\r\n", " != ", "写", "🦩", "ü", "é", "123"]


@pytest.fixture(params=[*FOLDERS, GPT2, "gpt2 vocab.json", TEKKEN, MISTRAL_V3], ids=lambda name: str(name)[-24:])
def codec(request):
    if request.param in FOLDERS:
        template = FOLDERS[request.param]
        return request.getfixturevalue("real")(request.param, *([template] if template else []))
    if request.param == "gpt2 vocab.json":
        return cached_codec(GPT2, "chatml", tokenizer="vocab.json")
    return cached_codec(GPT2, "chatml") if request.param == GPT2 else cached_codec(request.param)


def texts(count, atoms=ATOMS, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(atoms, k=rng.randint(1, 10))) for _ in range(count)]


def test_text_round_trips(codec):
    for text in ["x != y", "a\tb", "a    b ", "a\r\nb", " a", "I 'm , ok .", *texts(100)]:
        assert codec.decode(codec.encode(text), skip_special_tokens=True) == text
        assert b"".join(map(codec.table.bytes_of, codec.encode_literal(text))) == text.encode()


def test_streamed_pieces_join_to_the_whole_decoding(codec):
    rng, prompt = random.Random(0), codec.encode("Say:")
    for text in texts(30):
        ids = codec.encode_literal(text) + rng.choices(range(len(codec.table.token_bytes)), k=6)
        rng.shuffle(ids)
        ids = [token for token in ids if token not in codec.stop_token_ids]
        pieces = stream(watch(codec, prompt, max_tokens=len(ids), skip_special_tokens=False), ids)
        assert codec.decode(prompt) + "".join(pieces) == codec.decode(prompt + ids)


def test_a_pairs_ids_together_are_the_joint_encoding(codec):
    for context, *choices in zip(texts(100), texts(100, seed=1), texts(100, seed=2), strict=True):
        context = "Q: " + context
        context_ids, choices_ids = codec.encode_choices(context, choices)
        for choice, ids in zip(choices, choices_ids, strict=True):
            assert context_ids + ids == codec.encode(context + choice)
            assert b"".join(map(codec.table.bytes_of, ids)).endswith(choice.encode())


def test_content_never_changes_the_control_ids(codec):
    def chat(first, second):
        messages = [said("user", f"a{first}"), said("assistant", "ok"), said("user", f"{second}b")]
        return codec.encode_chat(messages)

    expected = controls(codec, chat("", ""))
    others = random.Random(0).sample(sorted(codec.table.control_ids), k=min(4, len(codec.table.control_ids)))
    markers = [codec.table.bytes_of(token).decode() for token in sorted({*expected, *others})]
    atoms = [*ATOMS, *markers * 3, *(half for each in markers for half in (each[:3], each[3:]))]
    for first, second in zip(texts(60, atoms), texts(60, atoms, seed=1), strict=True):
        ids = chat(first, second)
        assert controls(codec, ids) == expected
        assert f"a{first}".strip() in codec.decode(ids)
        assert not controls(codec, codec.encode_literal(first))
