"""The files of an OpenVINO IR, and where its graph falls short of its config."""

import logging
from typing import Any

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.settings import text_settings
from tokenseam.checkpoint.window import asked_window, cut_window, stated_window
from tokenseam.errors import TokenseamError

MODEL_XML = "openvino_model.xml"
MODEL_BIN = "openvino_model.bin"

log = logging.getLogger(__name__)


def read_window(checkpoint: Checkpoint, max_model_len: int | None, graph_slides: bool) -> int:
    config = text_settings(checkpoint.config("config.json"))
    if config.get("attn_logit_softcapping"):
        # Only attention without a cap can be paged, and the exporter drops the cap to write that kind.
        log.warning("%s lacks the soft cap on attention that its source has, so their logits differ.", checkpoint.name)
    trained = stated_window(config)
    window = asked_window(max_model_len, trained) or trained
    if window is None:
        raise TokenseamError(f"{checkpoint.name} has no config.json that states its window: give --max-model-len")
    for limit, why in _limits(config, graph_slides):
        window = cut_window(checkpoint.name, window, max_model_len is not None, limit, why)
    return window


def _limits(config: dict[str, Any], graph_slides: bool) -> list[tuple[object, str]]:
    limits = []
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, dict) and "long_factor" in rope:
        short = (config | rope).get("original_max_position_embeddings")
        limits.append((short, "its graph picks LongRoPE's factors by the longest sequence of a batch"))
    kinds = config.get("layer_types") or ["sliding_attention"]
    if config.get("use_sliding_window", True) and "sliding_attention" in kinds and not graph_slides:
        limits.append((config.get("sliding_window"), "its sliding window is lost when its attention is paged"))
    limits.append((config.get("attention_chunk_size"), "its attention's chunks are lost when it is paged"))
    return limits
