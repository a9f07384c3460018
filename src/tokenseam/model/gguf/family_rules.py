"""The settings that follow from a GGUF file's keys and tensors, where a row of `ARCHITECTURES` has no room for them."""

from numbers import Integral

from tokenseam.checkpoint.settings import number, size
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.family import Config
from tokenseam.model.gguf.description import Description
from tokenseam.model.gguf.part_names import USUAL
from tokenseam.params import check_number

# These are far above any real model's, and bound the work that a damaged header can ask for.
MAX_HEAD_SIZE, MAX_WIDTH = 4096, 2**16


def bounded(keys: Config, key: str, limit: int, default: int | None = None) -> int:
    check_number(key, value := size(keys, key, default), Integral, 1, limit)
    return value


def gemma_scale(model: Description, layers_of_27b: int) -> Config:
    """GGUF does not keep the attention scale. Only the 27B models, known by their depth, have an unusual one."""
    if model.layers != layers_of_27b:
        return {}
    return {"query_pre_attn_scalar": model.count("embedding_length") // max(model.counts("attention.head_count"))}


def gemma4(model: Description) -> Config:
    if not isinstance(model.keys.get("attention.sliding_window_pattern"), list):
        raise TokenseamError("attention.sliding_window_pattern must list every layer: convert the model again")
    return {"rope_local_base_freq": 10_000, "hidden_size_per_layer_input": 0}


def gemma4_layer(model: Description, kind: str, layer: int) -> Config:
    own: Config = {"shared_intermediate_size": model.counts("feed_forward_length")[layer]}
    own["value_is_key"] = not model.has(USUAL["value"], layer)
    if kind == "sliding_attention":
        own["head_dim"] = head_size = bounded(model.keys, "attention.key_length_swa", MAX_HEAD_SIZE)
        for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
            if size(model.keys, key, head_size) != head_size:
                raise UnsupportedError(f"its {key} differs from the size of its keys, which is not supported")
    return own


def olmo(model: Description) -> Config:
    """Layers that slide have no RoPE scaling."""
    return {"sliding_window": 0, "rope_local_base_freq": number(model.keys, "rope.freq_base", 10_000)}


def glm4_moe(model: Description) -> Config:
    return {"use_qk_norm": model.has_anywhere(USUAL["query_norm"]), "norm_topk_prob": False}


def _recurrence(model: Description) -> tuple[int, int, int, int, int]:
    """The heads, the key heads, the size of a key and of a value, and the taps."""
    keys = model.keys
    width, heads = bounded(keys, "ssm.inner_size", MAX_WIDTH), size(keys, "ssm.time_step_rank")
    if width % heads:
        raise TokenseamError(f"ssm.inner_size is no multiple of its {heads} heads: convert the model again")
    key_size = bounded(keys, "ssm.state_size", MAX_HEAD_SIZE)
    key_heads = bounded(keys, "ssm.group_count", MAX_WIDTH // key_size)
    return heads, key_heads, key_size, width // heads, size(keys, "ssm.conv_kernel")


def delta_net(model: Description) -> Config:
    names = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    config: Config = {f"linear_{name}": value for name, value in zip(names, _recurrence(model), strict=True)}
    if "attention.recurrent_layers" in model.keys:
        flags = model.each_layer("attention.recurrent_layers")
        config["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in flags]
    return config


def _mamba(model: Description) -> Config:
    names = ("n_heads", "n_groups", "d_state", "d_head", "d_conv")
    return {f"mamba_{name}": value for name, value in zip(names, _recurrence(model), strict=True)}


def _attention_or(model: Description, other: str) -> list[str]:
    return ["full_attention" if count else other for count in model.counts("attention.head_count_kv", 1)]


def lfm2(model: Description) -> Config:
    return {"layer_types": _attention_or(model, "conv"), "conv_L_cache": size(model.keys, "shortconv.l_cache")}


def granite(model: Description) -> Config:
    """Its `finetuned` is a switch for RoPE."""
    types = _attention_or(model, "linear_attention")
    config = {"layer_types": types, "has_rope": bool(model.keys.get("rope.scaling.finetuned", True))}
    config |= {"attention_multiplier": None, "shared_intermediate_size": 0}
    return config | (_mamba(model) if "linear_attention" in types else {})


def granite_layer(model: Description, kind: str, layer: int) -> Config:
    """Without experts, the shared MLP is stored as the ordinary one."""
    shared = model.count("expert_shared_feed_forward_length")
    return {"intermediate_size": shared} if shared else {}


def nemotron_h(model: Description) -> Config:
    mixers, widths = _attention_or(model, "linear_attention"), model.counts("feed_forward_length")
    types = ["mlp" if width else mixer for mixer, width in zip(mixers, widths, strict=True)]
    return _mamba(model) | {"layer_types": types, "has_rope": False, "norm_topk_prob": False}
