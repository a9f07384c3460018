"""How llama.cpp's converter writes each family."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenseam.model.family import Config


@dataclass(frozen=True)
class InGguf:
    family: str
    interleaved: bool = False
    keys: tuple[str, ...] = ()
    """The keys of its metadata that only some families have."""
    implied: Callable[[Config], Config] = lambda config: {}
    """What llama.cpp assumes where the metadata is silent."""


def _gemma_scale(config: Config, layers_of_27b: int) -> Config:
    """GGUF does not keep the attention scale. Only the 27B models, known by their depth, have an unusual one."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    return {"query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]} if is_27b else {}


_GEMMA = ("attention.sliding_window", "attention.sliding_window_pattern", "final_logit_softcapping")
ARCHITECTURES = {
    "llama": InGguf("llama", interleaved=True),
    "qwen2": InGguf("qwen2"),
    "qwen3": InGguf("qwen3"),
    "phi3": InGguf("phi3", keys=("attention.sliding_window",)),
    "gemma2": InGguf("gemma2", keys=(*_GEMMA, "attn_logit_softcapping"), implied=lambda each: _gemma_scale(each, 46)),
    "gemma3": InGguf(
        "gemma3",
        keys=(*_GEMMA, "rope.freq_base_swa"),
        implied=lambda config: {"sliding_window": 0} | _gemma_scale(config, 62),
    ),
    "baichuan": InGguf("baichuan", interleaved=True),
    "gpt2": InGguf("gpt2"),
}
