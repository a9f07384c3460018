"""Chat formats for models that ship no template."""

import json

from tokenseam.errors import TokenseamError
from tokenseam.text.model_files import ModelFiles

NAMES = ("baichuan", "chatml", "llama-2")

_CHATML = r"""
{%- for message in messages -%}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt -}}
"""

_QWEN_SYSTEM = r"""
{{- '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' if messages[0].role != 'system' -}}
"""

_LLAMA_2 = r"""
{%- if not bos_token or not eos_token -%}
    {{- raise_exception('it writes BOS and EOS, so name bos_token and eos_token in tokenizer_config.json') -}}
{%- endif -%}
{%- set has_system = messages[0].role == 'system' -%}
{%- set preamble = '<<SYS>>\n' ~ messages[0].content ~ '\n<</SYS>>\n\n' if has_system else '' -%}
{%- for message in (messages[1:] if has_system else messages) -%}
    {%- if message.role != loop.cycle('user', 'assistant') -%}
        {{- raise_exception('after one system message at most, user and assistant must take turns') -}}
    {%- elif message.role == 'user' -%}
        {{- bos_token ~ '[INST] ' ~ ((preamble if loop.first else '') ~ message.content) | trim ~ ' [/INST]' -}}
    {%- else -%}
        {{- ' ' ~ message.content | trim ~ ' ' ~ eos_token -}}
    {%- endif -%}
{%- endfor -%}
"""

_BAICHUAN = r"""
{%- for message in messages -%}
    {%- if message.role in openers -%}
        {{- openers[message.role] -}}
    {%- elif message.role != 'system' or not loop.first -%}
        {{- raise_exception('after one system message at most, only user and assistant may speak') -}}
    {%- endif -%}
    {{- message.content -}}
{%- endfor -%}
{{- openers.assistant if add_generation_prompt and messages[-1].role != 'assistant' -}}
"""

# Baichuan 1 and 2 both use these ids, under different spellings.
_BAICHUAN_ROLE_IDS = (195, 196)


def builtin_template(name: str, files: ModelFiles) -> str:
    if name != "baichuan":
        return {"chatml": _CHATML, "llama-2": _LLAMA_2}[name]
    spellings = [files.spelling_of(token) for token in files.role_ids or _BAICHUAN_ROLE_IDS if files.is_id(token)]
    reserved = [each for each in spellings if each.startswith("<reserved_") and each in files.vocabulary.markers]
    if not files.role_ids and len(reserved) < 2:
        raise TokenseamError(
            "the baichuan format needs role tokens that this model lacks: "
            "set user_token_id and assistant_token_id in generation_config.json"
        )
    openers = json.dumps(dict(zip(("user", "assistant"), spellings, strict=True)), ensure_ascii=False)
    return f"{{%- set openers = {openers} -%}}{_BAICHUAN}"


def identified_template(files: ModelFiles) -> tuple[str, str] | None:
    """The built-in template that the model's files call for, and a description of why."""
    if files.role_ids:
        return builtin_template("baichuan", files), "built-in baichuan, by the role ids in generation_config.json"
    if files.generation_config.get("chat_format") == "chatml":
        return _QWEN_SYSTEM + _CHATML, "built-in chatml, by chat_format in generation_config.json"
    return None
