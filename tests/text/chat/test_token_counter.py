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
    return counter


@pytest.mark.parametrize(("spanning", "is_cut"), [("b a", True), (". Hello", True), ("a there", False)])
def test_a_token_may_span_a_space_and_a_marker_may_strip_one(spanning, is_cut):
    encode = re.compile(f"<end> *|{re.escape(spanning)}|.", re.DOTALL).findall
    assert bool(assert_counts(encode, [spanning.encode()], ["<end>"])) == is_cut


@pytest.mark.parametrize("name", ["llama-2-7b", "llama-3.2-3b-instruct", "phi-3-mini", "qwen2.5-7b-instruct", "falcon"])
def test_real_vocabularies(real, name):
    vocabulary = real(name).files.vocabulary
    assert_counts(vocabulary.encode, vocabulary.token_bytes, sorted(vocabulary.markers)[:3])
