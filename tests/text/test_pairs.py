from types import SimpleNamespace

import pytest
from lm_eval.api.model import TemplateLM
from tokenizers import processors
from vocabularies import GPT2, MISTRAL_V1, byte_level_tokenizer, cached_codec, write_byte_level

from tokenseam import Codec, TokenseamError


@pytest.mark.parametrize("pair", [("Answer:", " A"), ("Answer: ", "A")])
def test_llama_2_scores_the_letter_with_its_space(real, pair):
    assert real("llama-2-7b").encode_pair(*pair) == ([1, 673, 29901], [319])


@pytest.mark.parametrize("model", [GPT2, MISTRAL_V1])
@pytest.mark.parametrize(
    "pair", [("Question: why?\nAnswer:", " Because."), ("The sky is ", "blue"), ("def f():\n    ", "return 1")]
)
def test_ids_equal_lm_evals_where_those_are_sound(model, pair):
    codec = cached_codec(model)
    peer = SimpleNamespace(backend="causal", tok_encode=codec.encode)
    assert codec.encode_pair(*pair) == TemplateLM._encode_pair(peer, *pair)


def test_a_token_that_spans_the_seam_is_scored():
    codec = cached_codec(GPT2)
    assert codec.encode_pair("hel", "lo") == ([50256], codec.encode("hello"))
    context, continuation = codec.encode_pair("He said.", '"Hi')
    assert (codec.decode(context), codec.decode(continuation)) == ("He said", '."Hi')
    assert context + continuation == codec.encode('He said."Hi')


def test_choices_share_one_cut():
    codec = cached_codec(GPT2)
    context, choices = codec.encode_choices("He said.", ['"Hi', " Then"])
    assert [codec.decode(ids) for ids in (context, *choices)] == ["He said", '."Hi', ". Then"]


@pytest.mark.parametrize("context", ["", " ", "\n"])
def test_an_empty_context_is_one_bos(context):
    for codec in (cached_codec(GPT2), cached_codec(MISTRAL_V1)):
        assert codec.encode_pair(context, "Hi") == ([codec.bos_token_id], codec.encode(context + "Hi", False))
        bos = codec.decode([codec.bos_token_id])
        assert codec.encode_pair("", bos + "Hi") == ([codec.bos_token_id], codec.encode("Hi", False))


def test_eos_stands_in_where_there_is_no_bos(tmp_path):
    with pytest.raises(TokenseamError, match="--eos-token"):
        Codec.load(write_byte_level(tmp_path)).encode_pair("", "the")
    assert Codec.load(write_byte_level(tmp_path, config={"eos_token_id": 2})).encode_pair("", "the")[0] == [2]


def test_an_empty_continuation_scores_nothing():
    codec = cached_codec(GPT2)
    assert codec.encode_pair("Answer: ", "") == (codec.encode("Answer: "), [])
    assert codec.encode_pair("", "") == ([50256], [])
    assert codec.encode_choices("Answer: ", ["", "A"]) == (codec.encode("Answer:"), [[], codec.encode(" A")])


def test_an_eos_that_the_tokenizer_appends_is_not_in_a_pair(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A end", special_tokens=[("end", 0)])
    codec = Codec.load(write_byte_level(tmp_path, tokenizer))
    context, continuation = codec.encode_pair("the", " fox")
    assert [*context, *continuation, 0] == codec.encode("the fox") == tokenizer.encode("the fox").ids


def test_a_long_context_is_cut_on_the_left_and_keeps_bos():
    codec = cached_codec(MISTRAL_V1)
    context = [1, *range(10, 30)]
    assert codec.fit_choices(context, [[5], [5, 6, 7]], 6) == [1, 27, 28, 29]
    assert codec.fit_choices(context[1:], [[5]], 3) == [27, 28, 29]
    assert codec.fit_choices(context, [[]], 3) == [1, 28, 29]
    assert codec.fit_choices(context, [[5]], 21) == context
    with pytest.raises(TokenseamError, match="longer than the window"):
        codec.fit_choices(context, [[5] * 7], 6)
