"""Run, serve and evaluate language models with exactly the tokens they were trained on.

The names in `__all__` are the public surface. Each is imported on first use, so that `Codec` loads no runtime.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenseam.errors import TokenseamError
    from tokenseam.llm import LLM
    from tokenseam.params import SamplingParams, StructuredOutputsParams
    from tokenseam.text.codec import Codec

__all__ = ["LLM", "Codec", "SamplingParams", "StructuredOutputsParams", "TokenseamError"]

_HOMES = {
    "LLM": "llm",
    "Codec": "text.codec",
    "SamplingParams": "params",
    "StructuredOutputsParams": "params",
    "TokenseamError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenseam' has no attribute '{name}'")
    return getattr(importlib.import_module(f"tokenseam.{_HOMES[name]}"), name)
