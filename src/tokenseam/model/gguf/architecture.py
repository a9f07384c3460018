"""The shape of a model, from a GGUF header. An unknown key may change the arithmetic, so it is refused."""

from dataclasses import replace
from numbers import Integral
from typing import Any

from tokenseam.checkpoint.gguf_header import Header
from tokenseam.checkpoint.gguf_metadata import under_prefix
from tokenseam.checkpoint.settings import number, size
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.architecture import Architecture, architecture_of
from tokenseam.model.families import FAMILIES
from tokenseam.model.family import Config, Family
from tokenseam.model.gguf.families import ARCHITECTURES, InGguf
from tokenseam.model.gguf.rope import ROPE_KEYS, rope_config
from tokenseam.model.layer_settings import MAX_LAYERS
from tokenseam.params import check_number

# It is far above any real model's, and bounds the work that a damaged header can ask for.
_MAX_HEAD_SIZE = 4096

_TENSORS = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "attention_norm": "blk.{}.attn_norm",
    "query": "blk.{}.attn_q",
    "key": "blk.{}.attn_k",
    "value": "blk.{}.attn_v",
    "query_norm": "blk.{}.attn_q_norm",
    "key_norm": "blk.{}.attn_k_norm",
    "mix": "blk.{}.attn_output",
    "mix_norm": "blk.{}.post_attention_norm",
    "mlp_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "down_norm": "blk.{}.post_ffw_norm",
    "final_norm": "output_norm",
}
_QKV = "blk.{}.attn_qkv"

# These may be given for each layer.
_LAYER_SIZES = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")
_KEYS = {
    *("block_count", "context_length", "embedding_length", "vocab_size", "tensor_data_layout"),
    *("attention.key_length", "attention.value_length"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    *_LAYER_SIZES,
    *ROPE_KEYS,
}
# The numbers among the keys that only some families have, and their names in a config.
_OWN_NUMBERS = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base_swa": "rope_local_base_freq",
}
# Features that are not implemented, each with the value that turns it off.
_MUST_BE_OFF = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_truncate": True,
}
# Keys outside the architecture's own that mark weights which must be transformed before use.
_TRANSFORMS = ("adapter.", "prism.")


def read_gguf_architecture(name: str, header: Header, max_model_len: int | None = None) -> Architecture:
    """Its family names the tensors as the file does."""
    try:
        family, in_gguf = _family(header)
        keys = under_prefix(header.metadata, f"{in_gguf.family}.")
        _check_depth(keys, header)
        _refuse_unknown(keys, in_gguf)
        keys |= {key: _same_in_all_layers(keys, key) for key in _LAYER_SIZES}
        config = _config(keys, family, header)
        config |= in_gguf.implied(config) | _own_settings(keys, in_gguf)
        if "positions" not in family.parts:
            config |= rope_config(header, keys, config["head_dim"], in_gguf.interleaved)
        return architecture_of(_as_stored(family, in_gguf, header), config, max_model_len)
    except TokenseamError as error:
        raise type(error)(f"{name}: {error}") from error


def _family(header: Header) -> tuple[Family, InGguf]:
    metadata = header.metadata
    if (kind := metadata.get("general.type", "model")) != "model":
        raise UnsupportedError(f"it is {'a LoRA adapter' if kind == 'adapter' else f'of the type {kind!r:.40}'}")
    if header.is_big_endian:
        raise UnsupportedError("its big-endian numbers are not supported")
    if str(architecture := metadata.get("general.architecture")) not in ARCHITECTURES:
        raise UnsupportedError(f"its architecture {architecture!r:.40} is none of {', '.join(ARCHITECTURES)}")
    if key := next((key for key in metadata if key.startswith(_TRANSFORMS)), None):
        raise UnsupportedError(f"its key {key!r:.80} is not supported")
    in_gguf = ARCHITECTURES[str(architecture)]
    return FAMILIES[in_gguf.family], in_gguf


def _check_depth(keys: Config, header: Header) -> None:
    """It comes before any refusal that hands the file on, since llama.cpp aborts the process over a wild count."""
    check_number("block_count", keys.get("block_count"), Integral, 1, MAX_LAYERS)
    if keys["block_count"] > len(header.tensors):
        raise TokenseamError(
            f"it has {len(header.tensors)} tensors, too few for {keys['block_count']} layers: name a whole model"
        )


def _refuse_unknown(keys: Config, in_gguf: InGguf) -> None:
    for key, value in keys.items():
        if key not in _KEYS and key not in in_gguf.keys and value != _MUST_BE_OFF.get(key):
            whole = f"{in_gguf.family}.{key}"
            raise UnsupportedError(f"its key {whole!r:.80}, set to {value!r:.40}, is not supported")


def _same_in_all_layers(keys: Config, key: str) -> Any:
    if not isinstance(values := keys.get(key), list):
        return values
    if len(values) != keys["block_count"]:
        raise TokenseamError(f"{key} must list {keys['block_count']} layers: convert the model again")
    if any(value != values[0] for value in values):
        raise UnsupportedError(f"its {key} differs between layers, which is not supported")
    return values[0]


def _config(keys: Config, family: Family, header: Header) -> Config:
    """What every family has. It is all stated, since llama.cpp's defaults are not transformers'."""
    hidden_size, heads = size(keys, "embedding_length"), size(keys, "attention.head_count")
    head_size = size(keys, "attention.key_length", hidden_size // heads)
    check_number("attention.key_length", head_size, Integral, 1, _MAX_HEAD_SIZE)
    if size(keys, "attention.value_length", hidden_size // heads) != head_size:
        raise UnsupportedError("its keys and values differ in size, which is not supported")
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return {
        "vocab_size": len(tokens) if tokens and isinstance(tokens, list) else size(keys, "vocab_size"),
        "max_position_embeddings": int(number(keys, "context_length", None, Integral, 2)),
        "num_hidden_layers": keys["block_count"],
        "hidden_size": hidden_size,
        "intermediate_size": size(keys, "feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": size(keys, "attention.head_count_kv", heads),
        "head_dim": head_size,
        "query_pre_attn_scalar": head_size,
        "rms_norm_eps": number(keys, f"attention.layer_norm{'' if family.norm == 'layer' else '_rms'}_epsilon"),
        # A head that is stored counts all the same.
        "tie_word_embeddings": True,
    }


def _own_settings(keys: Config, in_gguf: InGguf) -> Config:
    own = {key: keys[key] for key in in_gguf.keys if key in keys}
    config: Config = {name: number(own, key) for key, name in _OWN_NUMBERS.items() if key in own}
    if "attention.sliding_window" in own:
        config["sliding_window"] = int(number(own, "attention.sliding_window", None, Integral))
    if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    elif pattern is not None:
        config["sliding_window_pattern"] = size(own, "attention.sliding_window_pattern")
    return config


def _as_stored(family: Family, in_gguf: InGguf, header: Header) -> Family:
    """The converter adds the one to Gemma's norms, and turns every projection to [outputs, inputs]."""
    parts = {part: _TENSORS[part] for part in family.parts}
    if f"{_QKV.format(0)}.weight" in header.tensors:
        parts |= dict.fromkeys(("query", "key", "value"), _QKV)
    if family.parts.get("gate") == family.parts["up"]:
        parts["gate"] = parts["up"]
    return replace(
        family,
        parts=parts,
        prefixes=("",),
        head_names=("output",),
        norm="layer" if family.norm == "layer" else "rms",
        transposed=(),
        interleaved=in_gguf.interleaved,
    )
