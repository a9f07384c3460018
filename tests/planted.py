"""A healthy model's files, in which a test plants one fault, and what `check` finds in them."""

import json

from tokenizers import pre_tokenizers, processors
from vocabularies import byte_level_tokenizer, write_byte_level

from tokenseam.audit.checked_model import open_checked_model
from tokenseam.audit.report import CheckReport, run_probes

TEXT_END, START, END = range(3)
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML = TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
ALPACA = (
    "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}### assistant:\n{% endif %}"
)
WRONG_EOS = {"config": {"eos_token_id": 0}, "generation_config": {"eos_token_id": 0}, "eos_token": "<|endoftext|>"}
ROLE_IDS = {"generation_config": {"user_token_id": TEXT_END, "assistant_token_id": START}}


def adding_bos():
    tokenizer = byte_level_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", TEXT_END)]
    )
    return tokenizer


def write_model(folder, tokenizer=None, config=(), generation_config=(), **tokenizer_config):
    """A value of None takes a key out."""
    configs = {
        "config": {"vocab_size": 384, "eos_token_id": END, **dict(config)},
        "generation_config": {"eos_token_id": [END, TEXT_END], "pad_token_id": END, **dict(generation_config)},
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|endoftext|>",
            "eos_token": "<|im_end|>",
            "pad_token": "<|im_end|>",
            "chat_template": CHATML,
            **tokenizer_config,
        },
    }
    kept = {name: {key: value for key, value in each.items() if value is not None} for name, each in configs.items()}
    return write_byte_level(folder, tokenizer, **kept)


def with_a_token_more():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|tool|>"])
    return tokenizer


def splitting_otherwise(tokenizer):
    """AutoTokenizer drops this first step for some classes, such as GPT2Tokenizer."""
    steps = [pre_tokenizers.Split("h", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def edit_tokenizer(folder, change):
    path = folder / "tokenizer.json"
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    return folder


def swap_two_words(content):
    vocab = content["model"]["vocab"]
    vocab["Ġthe"], vocab["Ġand"] = vocab["Ġand"], vocab["Ġthe"]


def checked(model, **options):
    return run_probes(CheckReport(), "model", open_checked_model(str(model), **options))


def compared(model, source):
    return run_probes(CheckReport(), "against", open_checked_model(str(model)), open_checked_model(str(source)))


def found(report):
    return {f"{each.severity} {each.code}" for each in report.findings}


def finding(report, code):
    (only,) = (each for each in report.findings if each.code == code)
    return only


def sides(report, code):
    """The expected and the actual ids."""
    return [side.ids for side in finding(report, code).evidence[1:]]
