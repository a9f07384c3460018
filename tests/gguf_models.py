"""Writes GGUF files: a vocabulary alone, or a tiny model from a folder that `byte_model` began."""

import json

import numpy as np
from byte_model import BOS, END, SPECIALS
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, TokenType, quantize
from gguf_conversion import convert


def gguf_path(shared, name):
    return shared / "tokenizers" / "gguf" / f"ggml-vocab-{name}.gguf"


def write_gguf(path, metadata, tensors=None, family="llama", **options):
    """A tensor is an array, or the bytes of its rows and their type."""
    writer = GGUFWriter(path, family, **options)
    for key, value in metadata.items():
        kind = GGUFValueType.get_type(value)
        writer.add_key_value(key, value, GGUFValueType.UINT32 if kind == GGUFValueType.INT32 else kind)
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    if tensors:
        writer.write_tensors_to_file()
    writer.close()
    return path


def sentencepiece_metadata(pieces, **more):
    """`pieces` gives each its type. Ids 0 to 2 are <unk>, <s> and </s>."""
    pieces = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL} | pieces
    values = {"model": "llama", "tokens": list(pieces), "token_type": list(map(int, pieces.values()))}
    return {f"tokenizer.ggml.{key}": value for key, value in (values | more).items()}


def byte_metadata(folder):
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*sorted(ids, key=ids.get), *SPECIALS],
        "token_type": [int(TokenType.NORMAL)] * len(ids) + [int(TokenType.CONTROL)] * len(SPECIALS),
        "merges": ["l o"],
        "bos_token_id": BOS,
        "eos_token_id": END,
        "add_bos_token": True,
    }
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | {"tokenizer.chat_template": template}


def write_gguf_model(folder, path, metadata=None, edit=None, **options):
    """As llama.cpp's converter would, in float32. `edit` returns other tensors, and a key set to None is left out."""
    family, keys, tensors = convert(folder)
    config = json.loads((folder / "config.json").read_text())
    settings = {f"{family}.{key}": value for key, value in keys.items()} | byte_metadata(folder)
    padding = range(len(settings["tokenizer.ggml.tokens"]), config["vocab_size"])
    settings["tokenizer.ggml.tokens"] += [f"[PAD{token}]" for token in padding]
    settings["tokenizer.ggml.token_type"] += [int(TokenType.UNUSED)] * len(padding)
    settings = {key: value for key, value in (settings | (metadata or {})).items() if value is not None}
    return write_gguf(path, settings, edit(tensors) if edit else tensors, family, **options)


def stored_as(tensor, name):
    """For `write_gguf`: the tensor in a type that the `gguf` package can round to."""
    kind = GGMLQuantizationType[name]
    return quantize(np.ascontiguousarray(tensor), kind), kind
