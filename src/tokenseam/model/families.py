"""How each supported family of models differs from Llama. A new family is one more row of FAMILIES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenseam.checkpoint.adapter import HEAD

Config = dict[str, Any]

# Each part of a model, and the name of its tensors. A family has exactly the parts that it names, and parts that
# share a name are stacked in one tensor, in this order. `{}` is the layer's number.
_LLAMA = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "mix": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
}
_QK_NORMS = {"query_norm": "layers.{}.self_attn.q_norm", "key_norm": "layers.{}.self_attn.k_norm"}
_OUTPUT_NORMS = {
    "mix_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "down_norm": "layers.{}.post_feedforward_layernorm",
}
_QKV = ("query", "key", "value")
_GPT2 = {
    "embedding": "wte",
    "positions": "wpe",
    "attention_norm": "h.{}.ln_1",
    **dict.fromkeys(_QKV, "h.{}.attn.c_attn"),
    "mix": "h.{}.attn.c_proj",
    "mlp_norm": "h.{}.ln_2",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
    "final_norm": "ln_f",
}


@dataclass(frozen=True)
class InGguf:
    """How llama.cpp's converter writes a family."""

    architecture: str
    interleaved: bool = False
    keys: tuple[str, ...] = ()
    """The keys of its metadata that only some families have."""
    implied: Callable[[Config], Config] = lambda config: {}
    """What llama.cpp assumes where the metadata is silent."""


@dataclass(frozen=True, kw_only=True)
class Family:
    gguf: InGguf | None = None
    parts: Mapping[str, str] = field(default_factory=lambda: _LLAMA)
    prefixes: tuple[str, ...] = ("model.",)
    """What may stand before every name in `parts`."""
    head_names: tuple[str, ...] = (HEAD, f"language_model.{HEAD}")
    defaults: Config = field(default_factory=dict)
    """What transformers assumes where a config is silent."""
    config_names: Mapping[str, str] = field(default_factory=dict)
    """Llama's name for a setting, and this family's."""
    norm: Literal["rms", "rms around one", "layer"] = "rms"
    scaled_embedding: bool = False
    transposed: bool = False
    """Whether projections are stored as [inputs, outputs]."""
    interleaved: bool = False
    """Whether the two rows of a query or key that RoPE turns together are neighbours, and not half a head apart."""
    slides: Callable[[Config, int], bool] = lambda config, layer: False
    """Whether a layer sees only a sliding window, where the config lists no layer types."""
    normalized_head: Callable[[Config], bool] = lambda config: False
    uses_alibi: Callable[[Config], bool] = lambda config: False


def _qwen(gguf: InGguf, parts: Mapping[str, str], **defaults: Any) -> Family:
    return Family(
        gguf=gguf,
        parts=parts,
        defaults={"sliding_window": 4096, "max_window_layers": 28, **defaults},
        slides=lambda config, layer: bool(config.get("use_sliding_window")) and layer >= config["max_window_layers"],
    )


def _gemma(gguf: InGguf, parts: Mapping[str, str], **defaults: Any) -> Family:
    shared = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    shared |= {"sliding_window": 4096, "tie_word_embeddings": True}
    return Family(
        gguf=gguf,
        parts=parts,
        prefixes=("model.", "language_model.model.", "model.language_model."),
        defaults={"hidden_act": "gelu_pytorch_tanh", **shared, **defaults},
        config_names={"hidden_act": "hidden_activation"},
        norm="rms around one",
        scaled_embedding=True,
        slides=lambda config, layer: (layer + 1) % config["sliding_window_pattern"] > 0,
    )


def _gemma_scale(config: Config, layers_of_27b: int) -> Config:
    """GGUF does not keep the attention scale. Only the 27B models, known by their depth, have an unusual one."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    return {"query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]} if is_27b else {}


_GEMMA_KEYS = ("attention.sliding_window", "attention.sliding_window_pattern", "final_logit_softcapping")
_GEMMA3 = _gemma(
    InGguf(
        "gemma3",
        keys=(*_GEMMA_KEYS, "rope.freq_base_swa"),
        implied=lambda config: {"sliding_window": 0} | _gemma_scale(config, 62),
    ),
    _LLAMA | _OUTPUT_NORMS | _QK_NORMS,
    vocab_size=262_208,
    max_position_embeddings=131_072,
    sliding_window_pattern=6,
    rope_theta=1_000_000,
    rope_local_base_freq=10_000,
)

FAMILIES = {
    "llama": Family(gguf=InGguf("llama", interleaved=True)),
    # In GGUF it is a Llama, with no sliding window.
    "mistral": Family(defaults={"sliding_window": 4096, "num_key_value_heads": 8}, slides=lambda config, layer: True),
    "qwen2": _qwen(InGguf("qwen2"), _LLAMA),
    "qwen3": _qwen(InGguf("qwen3"), _LLAMA | _QK_NORMS, head_dim=128),
    "phi3": Family(
        gguf=InGguf("phi3", keys=("attention.sliding_window",)),
        parts=_LLAMA
        | dict.fromkeys(_QKV, "layers.{}.self_attn.qkv_proj")
        | dict.fromkeys(("gate", "up"), "layers.{}.mlp.gate_up_proj"),
        defaults={"rms_norm_eps": 1e-5},
        slides=lambda config, layer: True,
    ),
    "gemma2": _gemma(
        InGguf(
            "gemma2", keys=(*_GEMMA_KEYS, "attn_logit_softcapping"), implied=lambda config: _gemma_scale(config, 46)
        ),
        _LLAMA | _OUTPUT_NORMS,
        sliding_window_pattern=2,
        attn_logit_softcapping=50,
        final_logit_softcapping=30,
    ),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
    # One model type covers four models, and the difference is in their remote code. Baichuan 2 has the larger
    # vocabulary. The 13B, which has ALiBi, has a width of 5120 and no RoPE window.
    "baichuan": Family(
        gguf=InGguf("baichuan", interleaved=True),
        parts=_LLAMA | dict.fromkeys(_QKV, "layers.{}.self_attn.W_pack"),
        normalized_head=lambda config: config["vocab_size"] >= 125_696,
        uses_alibi=lambda config: config.get("hidden_size") == 5120 or "max_position_embeddings" not in config,
    ),
    "gpt2": Family(
        gguf=InGguf("gpt2"),
        parts=_GPT2,
        prefixes=("transformer.", ""),
        defaults={"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        config_names={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
        },
        norm="layer",
        transposed=True,
    ),
}
