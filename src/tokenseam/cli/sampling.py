"""The decoding options of `generate` and `chat`, and the `SamplingParams` that they stand for."""

import re
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from tokenseam.checkpoint.files import read_json, read_text
from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams, StructuredOutputsParams
from tokenseam.text.watch.word_file import read_words

_SHAPES = ("json_object", "json_schema", "regex", "choice", "grammar")

_sampling = partial(Option, rich_help_panel="Sampling (unset: from generation_config.json, else neutral)")
_ending = partial(Option, rich_help_panel="Length and stops")
_bans = partial(Option, rich_help_panel="Banned words")
_shape = partial(Option, rich_help_panel="Structured output (at most one)")
_beams = partial(Option, rich_help_panel="Beam search")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    n: Annotated[int, Option("--n", "-n", help="How many outputs.")] = 1
    logprobs: Annotated[
        int | None, Option(metavar="K", help="Show each token's log-probability, and the K likeliest tokens.")
    ] = None
    prompt_logprobs: Annotated[int | None, Option(metavar="K", help="The same for the prompt's tokens.")] = None
    skip_special_tokens: Annotated[bool, Option(help="Leave special tokens out of the text.")] = True
    token_healing: Annotated[
        bool, Option("--token-healing", help="Choose the prompt's last tokens again, for one that ends inside a word.")
    ] = False

    temperature: Annotated[float | None, _sampling(help="0 is greedy.")] = None
    top_k: Annotated[int | None, _sampling(help="Keep this many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, _sampling(help="Keep the likeliest tokens up to this total probability.")] = None
    min_p: Annotated[float | None, _sampling(help="Drop tokens below this share of the top probability.")] = None
    seed: Annotated[int | None, _sampling(help="Make sampling repeatable.")] = None
    repetition_penalty: Annotated[
        float | None, _sampling(help="Above 1, discourage the tokens of the prompt and output.")
    ] = None
    presence_penalty: Annotated[float, _sampling(help="Lower each token that the output holds.")] = 0.0
    frequency_penalty: Annotated[float, _sampling(help="Lower each token for every time it came.")] = 0.0
    no_repeat_ngram_size: Annotated[int | None, _sampling(help="Never repeat a run of this many tokens.")] = None
    logit_bias: Annotated[
        list[str] | None, _sampling(metavar="ID=BIAS", help="Add -100 to 100 to a token's logit. Repeatable.")
    ] = None
    allowed_token_ids: Annotated[list[str] | None, _sampling(metavar="ID,ID", help="Use only these tokens.")] = None

    max_tokens: Annotated[int | None, _ending(help="The most tokens.", show_default="the rest of the window")] = None
    min_tokens: Annotated[int, _ending(help="Do not stop before this many tokens.")] = 0
    stop: Annotated[
        list[str] | None, _ending(metavar="TEXT", help="End at this text; in bash a newline is $'\\n'. Repeatable.")
    ] = None
    stop_token_ids: Annotated[list[str] | None, _ending(metavar="ID,ID", help="End at any of these tokens.")] = None
    include_stop_str_in_output: Annotated[
        bool, _ending("--include-stop-str-in-output", help="Keep the stop string.")
    ] = False
    ignore_eos: Annotated[bool, _ending("--ignore-eos", help="Go on past the end of sequence.")] = False

    bad_words: Annotated[
        list[str] | None, _bans("--bad-word", metavar="TEXT", help="Never write this word or phrase. Repeatable.")
    ] = None
    bad_words_file: Annotated[
        list[Path] | None, _bans(metavar="FILE", help="Ban the words in this file, one to a line. Repeatable.")
    ] = None
    bad_words_ignore_case: Annotated[bool, _bans("--bad-words-ignore-case", help="Match in any letter case.")] = False
    bad_words_match_inside: Annotated[bool, _bans("--bad-words-match-inside", help="Match inside words too.")] = False

    json_object: Annotated[bool, _shape("--json-object", help="Write a JSON object.")] = False
    json_schema: Annotated[Path | None, _shape(metavar="FILE", help="Write JSON that fits this JSON Schema.")] = None
    regex: Annotated[str | None, _shape(metavar="PATTERN", help="Write text that matches this pattern.")] = None
    choice: Annotated[list[str] | None, _shape(metavar="TEXT", help="Write one of these texts. Repeatable.")] = None
    grammar: Annotated[Path | None, _shape(metavar="FILE", help="Follow this Lark or GBNF grammar.")] = None
    strict_schema: Annotated[
        bool, _shape("--strict-schema", help="With a schema: refuse it if a part cannot be enforced.")
    ] = False

    num_beams: Annotated[int, _beams(help="Above 1, search with this many beams.")] = 1
    num_beam_groups: Annotated[int, _beams(help="Split the beams into groups that differ.")] = 1
    diversity_penalty: Annotated[float, _beams(help="How strongly the groups are pushed apart.")] = 0.0
    length_penalty: Annotated[float | None, _beams(help="A beam's score is divided by length to this power.")] = None

    def params(self) -> SamplingParams:
        values = asdict(self)
        for name in ("bad_words_file", "strict_schema", *_SHAPES):
            del values[name]
        filed = [word for file in self.bad_words_file or () for word in read_words(file)]
        values.update(
            bad_words=[*(self.bad_words or ()), *filed],
            logit_bias=_biases(self.logit_bias) if self.logit_bias else None,
            allowed_token_ids=_ids("--allowed-token-ids", self.allowed_token_ids),
            stop_token_ids=_ids("--stop-token-ids", self.stop_token_ids),
            structured_outputs=self._structure(),
        )
        return SamplingParams(**values)

    def _structure(self) -> StructuredOutputsParams | None:
        given = ["--" + name.replace("_", "-") for name in _SHAPES if getattr(self, name) not in (None, False)]
        if self.strict_schema and not (self.json_schema or self.grammar):
            raise TokenseamError("--strict-schema has no schema to check: give --json-schema or --grammar too")
        if not given:
            return None
        if len(given) > 1:
            raise TokenseamError(f"{' and '.join(given)} each set the output's shape: give only one")
        schema = None
        if self.json_schema and not isinstance(schema := read_json(self.json_schema), dict):
            raise TokenseamError(f'{self.json_schema} must hold a JSON Schema, such as {{"type": "object"}}')
        return StructuredOutputsParams(
            json=schema,
            json_object=self.json_object,
            regex=self.regex,
            choice=self.choice,
            grammar=read_text(self.grammar) if self.grammar else None,
            strict=self.strict_schema,
        )


def _items(values: list[str]) -> list[str]:
    return re.findall(r"[^\s,\[\]]+", " ".join(values))


def _ids(option: str, values: list[str] | None) -> list[int] | None:
    try:
        return None if values is None else [int(item) for item in _items(values)]
    except ValueError as error:
        raise TokenseamError(f"{option} takes ids such as 11,13: `tokenseam tokens` shows a text's ids") from error


def _biases(values: list[str]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, bias in (item.split("=") for item in _items(values))}
    except ValueError as error:
        raise TokenseamError("--logit-bias takes ID=BIAS, such as 13=-5: `tokenseam tokens` shows ids") from error
