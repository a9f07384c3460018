"""One request's rules on text, compiled once for all its outputs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams, StructuredOutputsParams
from tokenseam.text.table import TokenTable
from tokenseam.text.watch.bans import Bans
from tokenseam.text.watch.stops import StopStrings

if TYPE_CHECKING:
    from tokenseam.text.codec import Codec
    from tokenseam.text.watch.grammar import Grammar

_compile_bans = lru_cache(maxsize=8)(Bans)


@dataclass(frozen=True, eq=False)
class OutputRules:
    table: TokenTable
    params: SamplingParams
    stop_ids: frozenset[int]
    """The requested stop ids and, unless ignore_eos is set, the model's own."""
    answer_stop_ids: frozenset[int]
    """The stop ids outside a reply's reasoning, which may be one more."""
    stops: StopStrings | None
    bans: Bans | None
    grammars: tuple[Grammar, ...]
    """An output must follow one of these, if there are any."""


def compile_rules(
    codec: Codec,
    params: SamplingParams,
    eos_ids: Iterable[int],
    end_of_answer: int | None = None,
    calls: StructuredOutputsParams | None = None,
) -> OutputRules:
    size = len(codec.table.token_bytes)
    if (highest := max(params.stop_token_ids, default=0)) >= size:
        raise TokenseamError(f"stop_token_ids holds {highest}, and the vocabulary ends at {size - 1}: remove it")
    stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else eos_ids)
    if params.min_tokens and params.allowed_token_ids and stop_ids.issuperset(params.allowed_token_ids):
        raise TokenseamError("min_tokens cannot work with allowed_token_ids that are all stop ids: allow another id")
    bans = None
    if params.bad_words:
        bans = _compile_bans(tuple(params.bad_words), params.bad_words_ignore_case, params.bad_words_match_inside)
    return OutputRules(
        codec.table,
        params,
        stop_ids,
        stop_ids if end_of_answer is None or params.ignore_eos else stop_ids | {end_of_answer},
        StopStrings(params.stop) if params.stop else None,
        bans,
        tuple(_compile_structure(codec, params, shape) for shape in (params.structured_outputs, calls) if shape),
    )


def _compile_structure(codec: Codec, params: SamplingParams, shape: StructuredOutputsParams) -> Grammar:
    for option in ("min_tokens", "ignore_eos"):
        if getattr(params, option):
            raise TokenseamError(
                f"{option} cannot work with structured_outputs, whose output must end when it is complete: drop one"
            )
    from tokenseam.text.watch.grammar import compile_grammar
    from tokenseam.text.watch.grammar_source import grammar_source

    return compile_grammar(codec.table, codec.encode_literal, grammar_source(shape))
