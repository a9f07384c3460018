"""What each dtype means on this processor."""

from dataclasses import dataclass
from typing import Any

import openvino as ov

from tokenseam.errors import TokenseamError

# Each dtype's element type, and the capability that a processor needs to compute in it.
_FLOATS = {"float32": (ov.Type.f32, "FP32"), "bfloat16": (ov.Type.bf16, "BF16"), "float16": (ov.Type.f16, "FP16")}
# With integer weights and VNNI, activations are rounded to 8 bits in groups. Larger ones are quicker, and err more.
# Not rounding them would speed up one stream by 14%, and slow down 16 by 35%.
_ACTIVATION_GROUP = 32


@dataclass(frozen=True)
class Precision:
    name: str
    element_type: Any
    """The type of the arithmetic and of the cache."""

    def settings(self) -> dict[str, Any]:
        return {
            "INFERENCE_PRECISION_HINT": self.element_type,
            # Left alone, OpenVINO quantizes the cache and the activations to 8 bits.
            "KV_CACHE_PRECISION": self.element_type,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0 if self.name in _FLOATS else _ACTIVATION_GROUP,
        }


def choose_precision(dtype: str, quantized: str | None = None) -> Precision:
    """`quantized` names the type of an export's integer weights."""
    if dtype in ("auto", quantized) and quantized:
        # bfloat16 would add its own rounding to the export's, and hardly speeds up a lone stream.
        return Precision(quantized, ov.Type.f32)
    capabilities = ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    usable = [name for name, (_, capability) in _FLOATS.items() if capability in capabilities]
    fastest = "bfloat16" if "bfloat16" in usable else "float32"
    if dtype == "int8":
        return Precision(dtype, _FLOATS[fastest][0])
    name = fastest if dtype == "auto" else dtype
    if name not in usable:
        problem = "does not run on this processor" if name in _FLOATS else "is unknown"
        raise TokenseamError(f"dtype {dtype!r} {problem}: use {', '.join(['auto', *usable])} or int8")
    return Precision(name, _FLOATS[name][0])
