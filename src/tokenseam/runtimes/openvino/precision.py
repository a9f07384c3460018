"""What each dtype means on this processor."""

from dataclasses import dataclass
from typing import Any

import openvino as ov

from tokenseam.errors import TokenseamError

# Each dtype's element type, and the capability that a processor needs to compute in it.
_FLOATS = {"float32": (ov.Type.f32, "FP32"), "bfloat16": (ov.Type.bf16, "BF16"), "float16": (ov.Type.f16, "FP16")}
_ACTIVATION_GROUP = 32


@dataclass(frozen=True)
class Precision:
    name: str
    element_type: Any
    """Of the arithmetic and the cache."""

    def settings(self) -> dict[str, Any]:
        return {
            "INFERENCE_PRECISION_HINT": self.element_type,
            # Left alone, OpenVINO quantizes the cache and the activations to 8 bits.
            "KV_CACHE_PRECISION": self.element_type,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0 if self.name in _FLOATS else _ACTIVATION_GROUP,
        }


def choose_precision(dtype: str, quantized: str | None = None) -> Precision:
    """`quantized` names the type of weights that are stored as integers."""
    if dtype in ("auto", quantized) and quantized:
        # The integer kernels take float32 activations, which they round to 8 bits where the processor has VNNI.
        return Precision(quantized, ov.Type.f32)
    capabilities = ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    usable = [name for name, (_, capability) in _FLOATS.items() if capability in capabilities]
    name = dtype if dtype != "auto" else "bfloat16" if "bfloat16" in usable else "float32"
    if name not in usable:
        problem = "does not run on this processor" if name in _FLOATS else "is unknown"
        raise TokenseamError(f"dtype {dtype!r} {problem}: use {', '.join(['auto', *usable])} or int8")
    return Precision(name, _FLOATS[name][0])
