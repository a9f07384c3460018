"""Codecs for any template over a vocabulary of single bytes, and a small template for each form of call."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenseam import Codec

TURNS = """\
{%- if tools %}{{ '<|turn|>tools\\n' + tools | tojson + '<|end|>' }}{% endif %}
{%- for message in messages %}
{{- '<|turn|>' + message.role + '\\n' }}
{%- if message.reasoning_content %}{{ THOUGHT }}{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{%- set name, arguments = call.function.name, call.function.arguments | tojson %}{{ CALL }}
{%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn|>assistant\\n' + START }}{% endif %}"""
OBJECT = """ '{"name": "' + name + '", "arguments": ' + arguments """
CALLS = {
    "tags": f"""('' if loop.first else '\\n') + '<tool_call>\\n' + {OBJECT} + '}}\\n</tool_call>'""",
    "bare": """ '{"name": "' + name + '", "parameters": ' + arguments + '}' if loop.first else raise_exception('1')""",
    "list": f"""('[TOOL_CALLS][' if loop.first else ', ') + {OBJECT} + ', "id": "' + call.id + '"}}'"""
    """ + (']' if loop.last else '')""",
    "markers": "'[TOOL_CALLS]' + name + '[CALL_ID]' + call.id + '[ARGS]' + arguments",
    "python": "name + '(probe_key=' + call.function.arguments.probe_key + ')'",
}
MARKERS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<think>", "</think>")


@pytest.fixture(scope="session")
def byte_codec(tmp_path_factory):
    def load(template, markers=MARKERS):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({char: token for token, char in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<s>", "<|turn|>", "<|end|>", *markers])
        folder = tmp_path_factory.mktemp("bytes")
        tokenizer.save(str(folder / "tokenizer.json"))
        config = {"bos_token": "<s>", "eos_token": "<|end|>", "chat_template": template}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return Codec.load(folder)

    return load


@pytest.fixture(scope="session")
def form_codec(byte_codec):
    def load(form, thinks=False, start="''", markers=MARKERS):
        thought = "'<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n'" if thinks else "''"
        template = TURNS.replace("THOUGHT", thought).replace("START", start).replace("{{ CALL", "{{ " + CALLS[form])
        return byte_codec(template, markers)

    return load
