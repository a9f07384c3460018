"""What a caller may ask of one generation. Every option is checked here, before any work starts."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from tokenseam.errors import TokenseamError

Location = str | os.PathLike[str]
EosTokens = str | int | Sequence[str | int] | None

MAX_OUTPUTS = 128
MAX_LOGPROBS = 100
MAX_SALT_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The shape that the output must have. Give exactly one kind."""

    json: Mapping[str, Any] | str | None = None
    """A JSON Schema, as an object or as its text."""
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """A Lark or GBNF grammar."""
    strict: bool = False
    """Refuse a JSON Schema with a part that cannot be enforced. Otherwise a warning names that part."""

    def __post_init__(self) -> None:
        if not isinstance(self.strict, bool):
            raise TokenseamError(f"structured_outputs.strict must be True or False, not {self.strict!r}")
        kinds = {"json": Mapping | str, "json_object": bool, "regex": str, "choice": list | tuple, "grammar": str}
        given = [name for name in kinds if (value := getattr(self, name)) is not None and value is not False]
        if len(given) != 1:
            raise TokenseamError(
                "structured_outputs takes exactly one of json, json_object, regex, choice and grammar, "
                f"not {' and '.join(given) or 'none'}"
            )
        value = getattr(self, given[0])
        if not isinstance(value, kinds[given[0]]):
            raise TokenseamError(f"structured_outputs.{given[0]} cannot be a {type(value).__name__}")
        if self.choice is not None and not (self.choice and all(isinstance(each, str) for each in self.choice)):
            raise TokenseamError("structured_outputs.choice must be a list of at least one string")


def _within(low: float, high: float = math.inf, default: float | None = None) -> Any:
    return field(default=default, metadata={"low": low, "high": high})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Options for one prompt. One left at None comes from the model's generation_config.json, else is neutral."""

    n: int = _within(1, MAX_OUTPUTS, default=1)
    max_tokens: int | None = _within(0)
    """None is the rest of the window."""
    min_tokens: int = _within(0, default=0)
    seed: int | None = _within(-(2**63), 2**64 - 1)

    temperature: float | None = _within(0, 1000)
    top_k: int | None = _within(-1)
    top_p: float | None = _within(0, 1)
    min_p: float | None = _within(0, 1)

    repetition_penalty: float | None = _within(0.001, 1000)
    presence_penalty: float = _within(-2, 2, default=0.0)
    frequency_penalty: float = _within(-2, 2, default=0.0)
    no_repeat_ngram_size: int | None = _within(0, 1000)
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None

    stop: Sequence[str] = ()
    """A single string is one stop string."""
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    bad_words: Sequence[str] = ()
    bad_words_ignore_case: bool = False
    bad_words_match_inside: bool = False
    structured_outputs: StructuredOutputsParams | None = None

    logprobs: int | None = _within(0, MAX_LOGPROBS)
    prompt_logprobs: int | None = _within(0, MAX_LOGPROBS)

    num_beams: int = _within(1, MAX_OUTPUTS, default=1)
    num_beam_groups: int = _within(1, MAX_OUTPUTS, default=1)
    diversity_penalty: float = _within(0, 1000, default=0.0)
    length_penalty: float | None = _within(-10, 10)

    token_healing: bool = False
    """Let the model choose the prompt's last tokens again, among those that spell the same bytes."""
    cache_salt: str | None = None
    """Cached work is shared only between prompts with the same salt. The output does not depend on it."""
    logprob_token_ids: Sequence[int] | None = None
    """With `logprobs`, each output token's `top` holds these ids, in place of the likeliest."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if each.metadata and (value is not None or each.default is not None):
                check_number(each.name, value, Integral if each.type in (int, int | None) else Real, **each.metadata)
            elif each.type is bool and not isinstance(value, bool):
                raise TokenseamError(f"{each.name} must be True or False, not {value!r}")
        if self.top_p == 0:
            raise TokenseamError("top_p must be above 0; 1 turns it off")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise TokenseamError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}): lower it")
        salt = self.cache_salt
        if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_LENGTH):
            raise TokenseamError(f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH:,} characters")
        self._freeze_lists()
        self._check_beams()

    def _freeze_lists(self) -> None:
        frozen: dict[str, object] = {
            "stop": _strings("stop", self.stop),
            "bad_words": _strings("bad_words", self.bad_words),
            "stop_token_ids": _ids("stop_token_ids", () if self.stop_token_ids is None else self.stop_token_ids),
        }
        if self.allowed_token_ids is not None:
            frozen["allowed_token_ids"] = _ids("allowed_token_ids", self.allowed_token_ids)
            if not frozen["allowed_token_ids"]:
                raise TokenseamError("allowed_token_ids is empty: name at least one id, or leave it out")
        if self.logprob_token_ids is not None:
            frozen["logprob_token_ids"] = listed = _ids("logprob_token_ids", self.logprob_token_ids)
            if len(listed) > MAX_LOGPROBS:
                raise TokenseamError(f"logprob_token_ids has {len(listed):,} ids: name at most {MAX_LOGPROBS}")
            if listed and (self.logprobs is None or self.num_beams > 1):
                raise TokenseamError("logprob_token_ids works only with logprobs and without beams: set them so")
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise TokenseamError("logit_bias must map token ids to numbers")
            _ids("logit_bias", list(self.logit_bias))
            for token, bias in self.logit_bias.items():
                check_number(f"logit_bias[{token}]", bias, Real, -100, 100)
            frozen["logit_bias"] = dict(self.logit_bias)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise TokenseamError("structured_outputs must be a StructuredOutputsParams")
        for name, value in frozen.items():
            object.__setattr__(self, name, value)
        if any(not word.strip() for word in self.bad_words):
            raise TokenseamError("bad_words holds a blank entry: remove it")

    def _check_beams(self) -> None:
        if self.num_beams == 1:
            for name, neutral in (("num_beam_groups", 1), ("diversity_penalty", 0), ("length_penalty", 1)):
                if getattr(self, name) not in (None, neutral):
                    raise TokenseamError(f"{name} works only in beam search: set num_beams above 1")
            return
        for name, neutrals in (("temperature", (0,)), ("top_k", (0, -1)), ("top_p", (1,)), ("min_p", (0,))):
            if getattr(self, name) not in (None, *neutrals):
                raise TokenseamError(f"beam search does not sample, so {name} cannot work with num_beams: drop one")
        if self.n > self.num_beams:
            raise TokenseamError(f"n ({self.n}) is above num_beams ({self.num_beams}): raise num_beams")
        if self.num_beams % self.num_beam_groups:
            raise TokenseamError(
                f"num_beams ({self.num_beams}) must be a multiple of num_beam_groups ({self.num_beam_groups})"
            )
        if (self.num_beam_groups > 1) != (self.diversity_penalty > 0):
            raise TokenseamError("diverse beams need both num_beam_groups above 1 and diversity_penalty above 0")


def check_number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "a whole number" if kind is Integral else "a number"
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise TokenseamError(f"{name} must be {noun} {span}, not {value!r}")


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(strings, list | tuple | set | frozenset) or not all(isinstance(each, str) for each in strings):
        raise TokenseamError(f"{name} must be a string or a list of strings")
    if "" in strings:
        raise TokenseamError(f"{name} holds a blank entry: remove it")
    return tuple(strings)


def _ids(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise TokenseamError(f"{name} must be a list of token ids")
    for token in value:
        check_number(f"each id in {name}", token, Integral, 0)
    return tuple(map(int, value))
