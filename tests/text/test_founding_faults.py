"""Four faults that other engines had, on vocabularies that need no shared folder."""

import numpy as np
import pytest
from fakes import fake_llm
from sentencepiece import SentencePieceProcessor
from vocabularies import GPT2, MISTRAL_V1, TEKKEN, cached_codec, said, user, write_configs, write_sentencepiece

from tokenseam import Codec, SamplingParams, TokenseamError


def test_a_continuation_is_not_encoded_apart():
    codec, library = cached_codec(MISTRAL_V1), SentencePieceProcessor(model_file=str(MISTRAL_V1))
    context, continuation = codec.encode_pair("Answer:", " A")
    assert context + continuation == [1, *library.encode("Answer: A")]
    assert continuation == [library.piece_to_id("▁A")] != library.encode(" A")


def test_a_bad_word_has_no_bos():
    assert cached_codec(TEKKEN).bad_words_token_ids(["the"]) == [[3265], [1278]]


@pytest.mark.parametrize(
    ("params", "speculation"),
    [
        ({"temperature": 0}, None),
        ({"temperature": 1, "seed": 0}, None),
        ({"num_beams": 2}, None),
        ({"temperature": 0}, "draft"),
        ({"temperature": 0}, "lookup"),
    ],
)
def test_gpt2_stops_on_its_own_eos_and_not_on_2(params, speculation):
    def logits_of(ids):
        logits = np.zeros(50257, np.float32)
        logits[{2: 3, 3: 50256}.get(ids[-1], 2)] = 50
        return logits

    draft = logits_of if speculation == "draft" else None
    llm = fake_llm(cached_codec(GPT2), logits_of, draft, prompt_lookup=speculation == "lookup")
    output = llm.generate([7, 2, 3, 50256, 2, 7], SamplingParams(max_tokens=8, **params))[0].outputs[0]
    assert (output.token_ids, output.finish_reason) == ([2, 3, 50256], "stop")


def test_a_model_without_a_template_is_not_given_chatml(tmp_path):
    folder = write_sentencepiece(tmp_path, ["<reserved_102>", "<reserved_103>"], dummy_space=False)
    bare = Codec.load(folder)
    with pytest.raises(TokenseamError, match=r"no chat template.*--chat-template"):
        bare.encode_chat(user("hello"))
    hello = bare.encode("hello")

    codec = Codec.load(write_configs(folder, generation_config={"user_token_id": 3, "assistant_token_id": 4}))
    assert codec.encode_chat([said("system", "hello"), *user("hello")]) == [*hello, 3, *hello, 4]
    assert codec.stop_token_ids == {2}
