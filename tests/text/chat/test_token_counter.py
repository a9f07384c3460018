"""A text that is counted word by word has as many tokens as its encoding."""

import re
from random import Random

import pytest

from tokenseam.text.chat.token_counter import TokenCounter

PIECES = ["Hello", " there", " a", "b", "  ", " ", "\n", "\n\n1.", " 1234", "写诗", " é", "🙂", ". ", "\xa0", "> </"]


def assert_counts(encode, tokens, markers):
    counter, random = TokenCounter(encode, tokens, markers), Random(0)
    for _ in range(60):
        text = "".join(random.choices([*PIECES, *markers], k=random.randint(0, 30)))
        assert counter.count(text) == len(encode(text)), text


def toy_vocabulary(spanning):
    tokens = ["<end>", spanning, *sorted(set("".join(PIECES)))]
    pattern = re.compile(f"<end>\\s*|{re.escape(spanning)}|.", re.DOTALL)

    def encode(text):
        return [0 if each.startswith("<end>") else tokens.index(each) for each in pattern.findall(text)]

    return encode, [each.encode() for each in tokens], ["<end>"]


@pytest.mark.parametrize("spanning", ["b a", ". ", "a there"])
def test_a_token_may_span_a_space_and_a_marker_may_strip_one(spanning, monkeypatch):
    monkeypatch.setattr("tokenseam.text.chat.token_counter._MAX_WORDS", 20)
    assert_counts(*toy_vocabulary(spanning))


def test_a_word_is_encoded_once():
    (encode, tokens, markers), texts = toy_vocabulary("b a"), []
    counter = TokenCounter(lambda text: texts.append(text) or encode(text), tokens, markers)
    assert [counter.count("a Hello there Hello") for _ in range(2)] == [19, 19]
    assert "".join(texts).count("Hello") == 1


@pytest.mark.parametrize("name", ["llama-2-7b", "llama-3.2-3b-instruct", "phi-3-mini", "qwen2.5-7b-instruct", "falcon"])
def test_real_vocabularies(real, name):
    vocabulary = real(name).files.vocabulary
    assert_counts(vocabulary.encode, vocabulary.token_bytes, sorted(vocabulary.markers)[:3])
