"""How llama.cpp's converter writes each family. A new one is one more row of ARCHITECTURES."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tokenseam.model.family import Config, Names
from tokenseam.model.gguf import family_rules as rules
from tokenseam.model.gguf import part_names as names
from tokenseam.model.gguf.description import Description


@dataclass(frozen=True)
class InGguf:
    family: str
    """Its row of `FAMILIES`."""
    with_experts: str | None = None
    """The row for a file with experts, if that is another."""
    keys: tuple[str, ...] = ()
    """The keys of its metadata that only some families have."""
    fixed: Config = field(default_factory=dict)
    """Keys that are taken with this value only."""
    varying: tuple[str, ...] = ()
    """The sizes that may differ between layers."""
    parts: Names = field(default_factory=dict)
    """Names that differ from the usual ones."""
    fused: tuple[Names, ...] = (names.FUSED_QKV, names.FUSED_EXPERTS)
    """Stacks that count instead in the files that have them."""
    interleaved: bool = False
    """Whether the two rows of a query or key that RoPE turns together are neighbours."""
    tiled_heads: bool = False
    """Whether recurrent heads take the keys in turn, where transformers has neighbours share one."""
    truncates_yarn: bool = True
    """Whether YaRN's band ends at whole waves, where the file does not say."""
    implied: Callable[[Description], Config] = lambda model: {}
    """Settings that no single key gives, and those that hold where the metadata is silent."""
    layer_settings: Callable[[Description, str, int], Config] = lambda model, kind, layer: {}


_SLIDING = ("attention.sliding_window", "attention.sliding_window_pattern")
_GEMMA = (*_SLIDING, "final_logit_softcapping")
_EXPERTS = ("expert_count", "expert_used_count", "expert_feed_forward_length")
_SHARED = (*_EXPERTS, "expert_shared_feed_forward_length")
_SIGMOID_ROUTER = ("expert_shared_count", "expert_weights_scale", "expert_weights_norm")
_SIGMOID_ROUTER_KEYS = (*_SIGMOID_ROUTER, "expert_group_count", "expert_group_used_count", "nextn_predict_layers")
_SIGMOID = {"expert_gating_func": 2}
_SSM = ("ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank", "ssm.group_count")
_DELTA_NET = (*_SSM, "attention.recurrent_layers", "full_attention_interval", "nextn_predict_layers")
_KV_HEADS, _MLP = "attention.head_count_kv", "feed_forward_length"

_GRANITE = InGguf(
    "granitemoehybrid",
    keys=(*_SHARED, *_SSM, "attention.scale", "embedding_scale", "residual_scale", "logit_scale"),
    varying=(_KV_HEADS,),
    interleaved=True,
    implied=rules.granite,
    layer_settings=rules.granite_layer,
)
# The sections divide RoPE's waves among the axes of an image. Text has the same position on all of them.
_QWEN3_5 = InGguf(
    "qwen3_5",
    keys=(*_DELTA_NET, "rope.dimension_sections"),
    parts=names.QWEN3_5,
    fused=(*names.QWEN3_5_FUSED, names.FUSED_EXPERTS),
    tiled_heads=True,
    implied=rules.delta_net,
)
# The converter reorders its queries and keys alike, which changes nothing without RoPE.
_NEMOTRON_H = InGguf(
    "nemotron_h",
    keys=(*_SSM, *_SHARED, *_SIGMOID_ROUTER_KEYS, "moe_latent_size"),
    fixed=_SIGMOID,
    varying=(_KV_HEADS, _MLP),
    parts=names.in_block(mlp_norm="attn_norm"),
    fused=(names.FUSED_QKV,),
    implied=rules.nemotron_h,
)

ARCHITECTURES = {
    # Mistral is one too, and loses its sliding window.
    "llama": InGguf("llama", with_experts="mixtral", keys=_EXPERTS, interleaved=True),
    "qwen2": InGguf("qwen2"),
    "qwen3": InGguf("qwen3"),
    "phi3": InGguf("phi3", keys=("attention.sliding_window",), parts=names.in_block(gate="ffn_up")),
    "gemma2": InGguf(
        "gemma2", keys=(*_GEMMA, "attn_logit_softcapping"), implied=lambda model: rules.gemma_scale(model, 46)
    ),
    "gemma3": InGguf(
        "gemma3",
        keys=(*_GEMMA, "rope.freq_base_swa"),
        implied=lambda model: {"sliding_window": 0} | rules.gemma_scale(model, 62),
    ),
    "gemma4": InGguf(
        "gemma4",
        keys=(
            *(*_GEMMA, *_EXPERTS, "attention.shared_kv_layers", "embedding_length_per_layer_input"),
            *("attention.key_length_swa", "attention.value_length_swa"),
            *("rope.freq_base_swa", "rope.dimension_count_swa"),
        ),
        varying=(_KV_HEADS, _MLP),
        parts=names.GEMMA4,
        fused=(names.FUSED_EXPERTS,),
        implied=rules.gemma4,
        layer_settings=rules.gemma4_layer,
    ),
    "baichuan": InGguf("baichuan", interleaved=True),
    "gpt2": InGguf("gpt2", implied=lambda model: {"has_rope": False}),
    "smollm3": InGguf("smollm3", keys=("attention.rope_pattern",), interleaved=True),
    "olmo2": InGguf("olmo3", keys=(*_SLIDING, "rope.freq_base_swa"), implied=rules.olmo),
    "mistral3": InGguf(
        "ministral3",
        keys=("attention.temperature_scale", "rope.scaling.yarn_log_multiplier"),
        interleaved=True,
        implied=lambda model: {"scales_queries": bool(model.keys.get("attention.temperature_scale"))},
    ),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _GRANITE),
    "qwen3moe": InGguf("qwen3_moe", keys=_EXPERTS, implied=lambda model: {"norm_topk_prob": True}),
    "glm4moe": InGguf(
        "glm4_moe",
        keys=(*_EXPERTS, *_SIGMOID_ROUTER_KEYS, "leading_dense_block_count"),
        fixed=_SIGMOID,
        parts=names.NORM_AFTER_ATTENTION,
        implied=rules.glm4_moe,
    ),
    "gpt-oss": InGguf("gpt_oss", keys=(*_EXPERTS, *_SLIDING), parts=names.NORM_AFTER_ATTENTION, truncates_yarn=False),
    "qwen35": _QWEN3_5,
    "qwen35moe": replace(_QWEN3_5, family="qwen3_5_moe", keys=(*_QWEN3_5.keys, *_SHARED)),
    "qwen3next": InGguf(
        "qwen3_next",
        keys=(*_DELTA_NET, *_SHARED),
        parts=names.QWEN3_NEXT,
        fused=(names.QWEN3_NEXT_FUSED, names.FUSED_EXPERTS),
        implied=rules.delta_net,
    ),
    "lfm2": InGguf("lfm2", keys=("shortconv.l_cache",), varying=(_KV_HEADS,), parts=names.LFM2, implied=rules.lfm2),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON_H),
}
