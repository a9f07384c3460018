"""The shape of a model, from its config.json. A feature that the runtime lacks is refused, never ignored."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.settings import count_of, number, size
from tokenseam.checkpoint.window import asked_window
from tokenseam.errors import TokenseamError
from tokenseam.model.config_file import read_config
from tokenseam.model.family import Config, Family
from tokenseam.model.layer_settings import read_layers
from tokenseam.model.layers import Attention, DenseMlp, Experts, Layer, Recurrence, Shapes, ShortConvolution, is_matrix


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: Family
    vocab_size: int
    trained_window: int
    window: int
    """The longest sequence that this shape may run."""
    layers: tuple[Layer, ...]
    spare_layers: int
    """Those after the others in the file, which guess further tokens and are not run."""
    hidden_size: int
    norm_epsilon: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    logit_cap: float
    tied_head: bool
    normalized_head: bool
    unbiased_parts: frozenset[str]
    """Those that have no bias by the config's word, whatever the weights hold."""

    def shapes(self, layer: int | None) -> Shapes:
        """The parts of a layer, or of the model outside its layers."""
        return self._shapes[layer]

    @cached_property
    def _shapes(self) -> dict[int | None, Shapes]:
        hidden, table = self.hidden_size, (self.vocab_size, self.hidden_size)
        outside: Shapes = {"embedding": table, "positions": (self.trained_window, hidden), "final_norm": (hidden,)}
        if inputs := sum(layer.input_size for layer in self.layers):
            outside |= {"layer_embedding": (self.vocab_size, inputs), "layer_projection": (inputs, hidden)}
            outside["layer_projection_norm"] = (self.layers[0].input_size,)
        possible = [*((index, layer.shapes(hidden)) for index, layer in enumerate(self.layers)), (None, outside)]
        shapes = {at: {part: each[part] for part in self.family.parts if part in each} for at, each in possible}
        shapes[None]["head"] = table
        return shapes

    @cached_property
    def attention_layers(self) -> dict[int, Attention]:
        return {index: layer.mixer for index, layer in enumerate(self.layers) if isinstance(layer.mixer, Attention)}

    @property
    def cached_values(self) -> int:
        """For each token."""
        own = (each for each in self.attention_layers.values() if each.borrows_from is None)
        return sum(2 * each.kv_heads * each.head_size for each in own)

    @property
    def state_values(self) -> int:
        """For each sequence."""
        mixers = (layer.mixer for layer in self.layers)
        return sum(each.state_values for each in mixers if isinstance(each, Recurrence | ShortConvolution))

    @property
    def parameters(self) -> int:
        """The weights that a token is multiplied by."""
        count = 0
        for index, shapes in self._shapes.items():
            mlp = None if index is None else self.layers[index].mlp
            for part, shape in shapes.items():
                copies = mlp.chosen if isinstance(mlp, Experts) and len(shape) == 3 else 1
                count += copies * math.prod(shape[-2:]) * is_matrix(part, shape)
        return count

    @property
    def is_plain(self) -> bool:
        """Whether all layers are the same ordinary attention, apart from windows and RoPE, and a dense MLP."""
        mixers = {replace(each, sliding_window=0, rope=None) for each in self.attention_layers.values()}
        return (
            len(mixers) == 1
            and all(isinstance(each.mixer, Attention) and isinstance(each.mlp, DenseMlp) for each in self.layers)
            and not self.family.parts.keys() & {"sinks", "query_gate", "layer_scale"}
        )


def read_architecture(checkpoint: Checkpoint, max_model_len: int | None = None) -> Architecture:
    checkpoint.path("config.json")
    stated = checkpoint.config("config.json")
    try:
        return architecture_of(*read_config(stated), max_model_len)
    except TokenseamError as error:
        raise type(error)(f"config.json of {checkpoint.name}: {error}") from error


def architecture_of(family: Family, settings: Config, max_model_len: int | None) -> Architecture:
    """The settings go by our names."""
    config: Config = {"hidden_act": "silu", "rotates_part": "partial_rotary_factor" in family.defaults}
    config = config | family.defaults | settings
    config |= family.derived(config)
    trained_window = size(config, "max_position_embeddings")
    # YaRN stretches RoPE, so it does nothing for a model without any.
    longest = max(trained_window, config.get("yarn_window", 0) if config.get("has_rope", True) else 0)
    window = asked_window(max_model_len, longest) or longest
    return Architecture(
        family=family,
        vocab_size=size(config, "vocab_size"),
        trained_window=trained_window,
        window=window,
        hidden_size=size(config, "hidden_size"),
        layers=read_layers(config, family, window),
        spare_layers=count_of(config, "num_nextn_predict_layers"),
        norm_epsilon=number(config, "rms_norm_eps", 1e-6),
        embedding_scale=number(config, "embedding_multiplier", 1),
        residual_scale=number(config, "residual_multiplier", 1),
        logit_scale=1 / number(config, "logits_scaling", 1, low=1e-6),
        logit_cap=number(config, "final_logit_softcapping", 0),
        tied_head=bool(config.get("tie_word_embeddings")),
        normalized_head=bool(config.get("normalized_head")),
        unbiased_parts=frozenset(config.get("unbiased_parts", ())),
    )
