"""The decoder, written once over a few operations. A runtime supplies them, and builds its own form of the model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, cast

import numpy as np

from tokenseam.model.layers import Attention, DenseMlp, Experts, Layer, Recurrence
from tokenseam.model.operations import AllOperations, Norm, Operations, Routing, T
from tokenseam.model.parts import Parts

# The gated delta net scales queries and keys to a length of 1, with this under the root.
_LENGTH_EPSILON = 1e-6


class Decoder(Generic[T]):
    def __init__(self, parts: Parts, operations: Operations[T]) -> None:
        """A model that is not plain needs `AllOperations`."""
        self._shape = parts.architecture
        self._parts = parts
        self._ops = cast(AllOperations[T], operations)

    def logits(self) -> T:
        ops, shape = self._ops, self._shape
        hidden = ops.embedded("embedding")
        inputs = [self._layer_inputs(hidden)] if shape.layers[0].input_size else []
        last_mixer = max((index for index, layer in enumerate(shape.layers) if layer.mixer), default=None)
        if last_mixer is None:
            (hidden,) = ops.wanted_rows([hidden])
        for index, layer in enumerate(shape.layers):
            if layer.mixer:
                mixed = self._mix(self._norm(hidden, "attention_norm", index), layer, index)
                if index == last_mixer:
                    # The cache is now written, so the rest is needed only for the rows whose logits are wanted.
                    mixed, hidden, *inputs = ops.wanted_rows([mixed, hidden, *inputs])
                mixed = self._linear(mixed, "mix" if isinstance(layer.mixer, Attention) else "state_mix", index)
                hidden = self._add(hidden, self._norm(mixed, "mix_norm", index))
            if isinstance(layer.mlp, DenseMlp):
                update = self._dense(self._norm(hidden, "mlp_norm", index), layer.mlp, index)
            elif layer.mlp:
                update = self._experts(hidden, layer.mlp, index)
            if layer.mlp:
                hidden = self._add(hidden, self._norm(update, "down_norm", index))
            if layer.input_size:
                hidden = self._add(hidden, self._own_input(hidden, inputs[0], layer, index))
            if self._has("layer_scale", index):
                hidden = ops.apply("multiply", hidden, self._parts.vector("layer_scale", index))
        logits = self._times(self._linear(self._norm(hidden, "final_norm", None), "head", None), shape.logit_scale)
        return ops.apply("soft_cap", logits, shape.logit_cap) if shape.logit_cap else logits

    def _mix(self, x: T, layer: Layer, index: int) -> T:
        match layer.mixer:
            case Attention():
                return self._attention(x, layer.mixer, index)
            case Recurrence(is_delta=True):
                return self._delta_net(x, layer.mixer, index)
            case Recurrence():
                return self._mamba(x, layer.mixer, index)
            case _:
                return self._short_convolution(x, index)

    def _attention(self, x: T, mixer: Attention, layer: int) -> T:
        ops, found = self._ops, self._project(x, ("query", "query_gate", "key", "value"), layer)

        def in_heads(x: T, norm: str) -> T:
            if mixer.norm_width == "row":
                return ops.heads(self._norm(x, norm, layer), mixer.head_size)
            return self._norm(ops.heads(x, mixer.head_size), norm, layer)

        query, new = in_heads(found["query"], "query_norm"), None
        if mixer.rope:
            query = ops.rotate(query, mixer.rope)
        if mixer.borrows_from is None:
            value = found.get("value", found["key"])
            value = in_heads(value, "value_norm") if self._has("value_norm", layer) else value
            key = in_heads(found["key"], "key_norm")
            new = ops.rotate(key, replace(mixer.rope, query_growth=None)) if mixer.rope else key, value
        out = ops.attend(query, new, layer)
        return ops.apply("multiply", out, ops.apply("sigmoid", found["query_gate"])) if "query_gate" in found else out

    def _delta_net(self, x: T, mixer: Recurrence, layer: int) -> T:
        ops, found = self._ops, self._recurrent_inputs(x, mixer, layer)
        size = mixer.key_size
        query, key = (
            ops.norm(found[part], part + " unit", Norm(np.full(size, scale, np.float32), None, _LENGTH_EPSILON / size))
            for part, scale in (("state_query", 1 / size), ("state_key", size**-0.5))
        )
        decay, rate = self._decay(found["time_step"], layer), ops.apply("sigmoid", found["write_rate"])
        out = self._norm(ops.recur(query, key, found["state_value"], decay, rate, mixer), "state_norm", layer)
        return ops.apply("multiply", out, ops.apply("silu", found["state_gate"]))

    def _mamba(self, x: T, mixer: Recurrence, layer: int) -> T:
        ops, found = self._ops, self._recurrent_inputs(x, mixer, layer)
        value, step = found["state_value"], found["time_step"]
        if mixer.step_limits:
            step = ops.apply("at_most", ops.apply("at_least", step, mixer.step_limits[0]), mixer.step_limits[1])
        decay = self._decay(ops.columns(step, "decay", 0, mixer.heads), layer)
        out = ops.recur(found["state_query"], found["state_key"], value, decay, step, mixer)
        skipped = ops.apply("multiply", value, self._parts.vector("skip", layer).repeat(mixer.value_size))
        out = ops.apply("multiply", ops.apply("add", out, skipped), ops.apply("silu", found["state_gate"]))
        group = mixer.heads // mixer.key_heads * mixer.value_size
        out = ops.norm(ops.heads(out, group), "state_norm", Norm(np.ones(group, np.float32), None, self._epsilon))
        return ops.apply("multiply", out, self._parts.vector("state_norm", layer))

    def _recurrent_inputs(self, x: T, mixer: Recurrence, layer: int) -> dict[str, T]:
        """The query, the key and the value in heads after their convolution, the time step, and the rest as it is."""
        ops, sizes = self._ops, {"query": mixer.key_size, "key": mixer.key_size, "value": mixer.value_size}
        parts = [f"state_{name}" for name in sizes]
        found = self._project(x, (*parts, "state_gate", "time_step", "write_rate"), layer)
        convolved = ops.convolve([found[part] for part in parts], [f"{name}_conv" for name in sizes], layer)
        for part, each, size in zip(parts, convolved, sizes.values(), strict=True):
            found[part] = ops.heads(ops.apply(mixer.activation, each), size)
        step = ops.apply("add", found["time_step"], self._parts.vector("time_step_bias", layer))
        return found | {"time_step": ops.apply("softplus", step)}

    def _decay(self, step: T, layer: int) -> T:
        return self._ops.apply("exp", self._ops.apply("multiply", step, self._parts.decay_rates(layer)))

    def _short_convolution(self, x: T, layer: int) -> T:
        ops = self._ops
        input_gate, gate, value = ops.project(x, ("input_gate", "state_gate", "state_value"), layer)
        (out,) = ops.convolve([ops.apply("multiply", value, input_gate)], ["value_conv"], layer)
        return ops.apply("multiply", out, gate)

    def _dense(self, x: T, mlp: DenseMlp, layer: int, prefix: str = "") -> T:
        ops = self._ops
        *gate, up = self._project(x, (f"{prefix}gate", f"{prefix}up"), layer).values()
        if mlp.clamped:
            slope, limit = mlp.clamped
            up = ops.apply("add", ops.apply("at_least", ops.apply("at_most", up, limit), -limit), 1)
            inner = ops.apply("swish", ops.apply("at_most", gate[0], limit), slope)
        else:
            inner = ops.apply(mlp.activation, gate[0] if gate else up)
        return self._linear(ops.apply("multiply", inner, up) if gate else inner, f"{prefix}down", layer)

    def _experts(self, hidden: T, mlp: Experts, layer: int) -> T:
        """In Gemma 4, the router and the experts each have a norm of their own."""
        ops, parts = self._ops, self._parts
        x = routed = chosen_by = self._norm(hidden, "mlp_norm", layer)
        if self._has("router_norm", layer):
            routed = self._norm(hidden, "experts_norm", layer)
            chosen_by = self._times(self._norm(hidden, "router_norm", layer), self._shape.hidden_size**-0.5)
        bias, gains = (
            parts.vector(part, layer) if self._has(part, layer) else np.full(mlp.count, neutral, np.float32)
            for part, neutral in (("choice_bias", 0), ("expert_gains", 1))
        )
        logits = self._linear(chosen_by, "router", layer)
        routed = self._linear(routed, "to_latent", layer) if mlp.latent_size else routed
        rule = Routing(mlp.chosen, mlp.scoring, mlp.normalizes, bias, gains * np.float32(mlp.gain))
        out = ops.through_experts(routed, logits, rule, lambda rows: self._dense(rows, mlp.each, layer, "expert_"))
        out = self._linear(out, "from_latent", layer) if mlp.latent_size else out
        out = self._norm(out, "experts_output_norm", layer)
        if not mlp.shared:
            return out
        shared = self._norm(self._dense(x, mlp.shared, layer, "shared_"), "shared_output_norm", layer)
        if self._has("shared_weight", layer):
            shared = ops.apply("multiply", shared, ops.apply("sigmoid", self._linear(x, "shared_weight", layer)))
        return ops.apply("add", out, shared)

    def _layer_inputs(self, embedded: T) -> T:
        """Those of all layers, side by side."""
        ops, shape = self._ops, self._shape
        projected = self._times(self._linear(embedded, "layer_projection", None), shape.hidden_size**-0.5)
        projected = self._norm(ops.heads(projected, shape.layers[0].input_size), "layer_projection_norm", None)
        return self._times(ops.apply("add", projected, ops.embedded("layer_embedding")), 0.5**0.5)

    def _own_input(self, hidden: T, inputs: T, layer: Layer, index: int) -> T:
        ops, mlp = self._ops, layer.mlp.each if isinstance(layer.mlp, Experts) else cast(DenseMlp, layer.mlp)
        own = ops.columns(inputs, "layer input", index * layer.input_size, layer.input_size)
        gated = ops.apply("multiply", ops.apply(mlp.activation, self._linear(hidden, "layer_gate", index)), own)
        return self._norm(self._linear(gated, "layer_mix", index), "layer_mix_norm", index)

    @property
    def _epsilon(self) -> float:
        return self._shape.norm_epsilon

    def _has(self, part: str, layer: int | None) -> bool:
        return part in self._shape.shapes(layer)

    def _project(self, x: T, parts: Sequence[str], layer: int) -> dict[str, T]:
        """Multiply by those of the matrices that the layer has, and return the products by name."""
        present = [part for part in parts if self._has(part, layer)]
        return dict(zip(present, self._ops.project(x, present, layer), strict=True))

    def _linear(self, x: T, part: str, layer: int | None) -> T:
        return self._ops.project(x, (part,), layer)[0]

    def _norm(self, x: T, part: str, layer: int | None) -> T:
        """A family has only the norms that it names."""
        if not self._has(part, layer):
            return x
        return self._ops.norm(x, part, Norm(*self._parts.norm(part, layer), self._epsilon))

    def _times(self, x: T, factor: float) -> T:
        return x if factor == 1 else self._ops.apply("multiply", x, factor)

    def _add(self, hidden: T, update: T) -> T:
        return self._ops.apply("add", hidden, self._times(update, self._shape.residual_scale))
