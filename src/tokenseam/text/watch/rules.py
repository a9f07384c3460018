"""One request's rules on text, compiled once for all its outputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokenseam.params import SamplingParams
from tokenseam.text.table import TokenTable


@dataclass(frozen=True, eq=False)
class Rules:
    table: TokenTable
    params: SamplingParams
    stop_ids: frozenset[int]


def compile_rules(codec: Any, params: SamplingParams, eos_ids: Iterable[int]) -> Rules:
    return Rules(codec.table, params, frozenset(params.stop_token_ids).union(() if params.ignore_eos else eos_ids))
