"""Real vocabularies, loaded once, and small ones trained on the spot."""

import io
import json
import re
from functools import cache
from importlib.resources import files
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tokenseam import Codec

GPT2 = "openai-community/gpt2"
MISTRAL_DATA = Path(str(files("mistral_common"))) / "data"
TEKKEN = MISTRAL_DATA / "tekken_240718.json"
MISTRAL_V1 = MISTRAL_DATA / "tokenizer.model.v1"
MISTRAL_V3 = MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3"

CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CORPUS = [
    "the quick brown fox jumps over the lazy dog and says hello to the world",
    "Answer: A question is asked by the user, and the assistant answers it.",
] * 20

cached_codec = cache(Codec.load)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def user(content):
    return [said("user", content)]


def controls(codec, ids):
    return [token for token in ids if token in codec.table.control_ids]


def write_configs(folder, **configs):
    """Write each keyword as the JSON file of that name."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return folder


@cache
def _byte_level_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": CHATML_TOKENS}
    tokenizer.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=330, show_progress=False, **options))
    tokenizer.add_tokens(["<think>", "</think>", "<unused>", "ü"])
    return tokenizer.to_str()


def byte_level_tokenizer():
    """Ids 0 to 2 are `CHATML_TOKENS`."""
    return Tokenizer.from_str(_byte_level_json())


def write_byte_level(folder, tokenizer=None, **configs):
    (tokenizer or byte_level_tokenizer()).save(str(write_configs(folder, **configs) / "tokenizer.json"))
    return folder


def write_sentencepiece(folder, user_defined=(), dummy_space=True, **configs):
    """Ids 0 to 2 are <unk>, <s> and </s>, and the user-defined pieces follow."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=380 + len(user_defined),
        byte_fallback=True,
        user_defined_symbols=list(user_defined),
        add_dummy_prefix=dummy_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (write_configs(folder, **configs) / "tokenizer.model").write_bytes(model.getvalue())
    return folder


def templated(folder, source, **options):
    """A small vocabulary whose own template is `source`."""
    return Codec.load(write_byte_level(folder, tokenizer_config={"chat_template": source}), **options)


def with_markers_of(folder, source, eos_tokens):
    """A small model whose template is `source`, and whose special tokens are the markers that it writes."""
    markers = re.findall(r"<[|｜][^\s<>'\"]+>|<\w+\|>|</?s>|<[be]os>|<\w+_of_\w+>|</?think>|\[/?[A-Z_]{4,}\]", source)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([*markers, *eos_tokens, "<s>"])
    config = {"chat_template": source, "bos_token": "<s>", "eos_token": eos_tokens[0]}
    ends = {"eos_token_id": list(map(tokenizer.token_to_id, eos_tokens))}
    return write_byte_level(folder, tokenizer, tokenizer_config=config, generation_config=ends)
