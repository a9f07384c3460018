"""The shape of a model, from a GGUF header."""

from dataclasses import replace
from numbers import Integral

from tokenseam.checkpoint.gguf_header import Header
from tokenseam.checkpoint.gguf_metadata import under_prefix
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.architecture import Architecture, architecture_of
from tokenseam.model.families import FAMILIES
from tokenseam.model.family import Config, Family
from tokenseam.model.gguf.description import Description
from tokenseam.model.gguf.families import ARCHITECTURES, InGguf
from tokenseam.model.gguf.part_names import USUAL
from tokenseam.model.gguf.rope import rope_config
from tokenseam.model.gguf.settings import layer_settings, model_settings, refuse_unknown
from tokenseam.model.layer_settings import MAX_LAYERS
from tokenseam.model.layers import Layer, Recurrence
from tokenseam.params import check_number

# Keys outside the architecture's own that mark weights which must be transformed before use.
_TRANSFORMS = ("adapter.", "prism.")


def read_gguf_architecture(name: str, header: Header, max_model_len: int | None = None) -> Architecture:
    """Its family names the tensors as the file does."""
    try:
        architecture = _architecture(header)
        in_gguf = ARCHITECTURES[architecture]
        model = Description(under_prefix(header.metadata, f"{architecture}."), header.tensors.keys())
        _check_depth(model)
        refuse_unknown(architecture, model, in_gguf)
        family = FAMILIES[(model.count("expert_count") and in_gguf.with_experts) or in_gguf.family]
        config = model_settings(model, in_gguf, header.metadata.get("tokenizer.ggml.tokens"), family.norm == "layer")
        if config.get("has_rope", True):
            config |= rope_config(header, model.keys, config["head_dim"], in_gguf)
        shape = architecture_of(_as_stored(family, in_gguf, model, config), config, max_model_len)
        return replace(shape, layers=tuple(map(_with_tiled_heads, shape.layers))) if in_gguf.tiled_heads else shape
    except TokenseamError as error:
        raise type(error)(f"{name}: {error}") from error


def _architecture(header: Header) -> str:
    metadata = header.metadata
    if (kind := metadata.get("general.type", "model")) != "model":
        raise UnsupportedError(f"it is {'a LoRA adapter' if kind == 'adapter' else f'of the type {kind!r:.40}'}")
    if header.is_big_endian:
        raise UnsupportedError("its big-endian numbers are not supported")
    if str(architecture := metadata.get("general.architecture")) not in ARCHITECTURES:
        raise UnsupportedError(f"its architecture {architecture!r:.40} is none of {', '.join(ARCHITECTURES)}")
    if key := next((key for key in metadata if key.startswith(_TRANSFORMS)), None):
        raise UnsupportedError(f"its key {key!r:.80} is not supported")
    return str(architecture)


def _check_depth(model: Description) -> None:
    """It comes before any refusal that hands the file on, since llama.cpp aborts the process over a wild count."""
    check_number("block_count", model.keys.get("block_count"), Integral, 1, MAX_LAYERS)
    count, tensors = model.count("block_count"), len(model.tensors)
    check_number("nextn_predict_layers", model.count("nextn_predict_layers"), Integral, 0, count - 1)
    if count > tensors:
        raise TokenseamError(f"it has {tensors} tensors, too few for {count} layers: name a whole model")


def _as_stored(family: Family, in_gguf: InGguf, model: Description, config: Config) -> Family:
    """The converter adds the one to norms that are around one, and turns every projection to [outputs, inputs].

    What the file states outweighs what the family would derive.
    """
    names = USUAL | dict(in_gguf.parts)
    for stack in in_gguf.fused:
        if model.has_anywhere(next(iter(stack.values()))):
            names |= stack
    # Where the converter takes a stack apart, its parts' rows take turns no more.
    sorted_parts = {"expert_gate"} | ({"state_query"} if names["state_gate"] != names["state_query"] else set())
    layers = layer_settings(model, config)
    return replace(
        family,
        parts={part: names[part] for part in family.parts},
        other_parts={},
        runs={part: count for part, count in family.runs.items() if part not in sorted_parts},
        prefixes=("",),
        head_names=("output",),
        norm="layer" if family.norm == "layer" else "rms",
        transposed=(),
        interleaved=in_gguf.interleaved and config.get("has_rope", True),
        derived=lambda whole: family.derived(whole) | config,
        layer_settings=lambda whole, types, layer: (
            family.layer_settings(whole, types, layer)
            | layers[layer]
            | in_gguf.layer_settings(model, types[layer], layer)
        ),
    )


def _with_tiled_heads(layer: Layer) -> Layer:
    """Their order stays, since it is also that of the output's columns, which may be quantized."""
    return replace(layer, mixer=replace(layer.mixer, neighbours=1)) if isinstance(layer.mixer, Recurrence) else layer
