"""Run, serve and evaluate language models with exactly the tokens they were trained on.

The names in `__all__` are the public surface. Each is imported on first use, so that `Codec` loads no runtime.
`TokenseamLM` is public too. It needs the `eval` extra, so `import *` leaves it out.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenseam.errors import TokenseamError
    from tokenseam.evaluation.adapter import TokenseamLM as TokenseamLM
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
    "TokenseamLM": "evaluation.adapter",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenseam' has no attribute '{name}'")
    if name == "TokenseamLM":
        importlib.import_module("tokenseam.errors").import_extra("lm_eval", "eval", name)
    return getattr(importlib.import_module(f"tokenseam.{_HOMES[name]}"), name)
