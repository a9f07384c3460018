"""The settings of an evaluation that are the same for every model in it."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from tokenseam.errors import TokenseamError
from tokenseam.params import check_number


class Seeds(NamedTuple):
    """lm-eval's four seeds, with its defaults. lm-eval gives the third to torch."""

    random: int = 0
    numpy: int = 1234
    sampling: int = 1234
    fewshot: int = 1234


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    num_fewshot: int | None = None
    limit: float | None = None
    """A number of documents, or below 1 a share of them."""
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = True
    system_instruction: str | None = None
    gen_kwargs: Mapping[str, Any] = field(default_factory=dict)
    seeds: Seeds = field(default_factory=Seeds)
    data: Path | None = None
    include_paths: Sequence[Path] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    confirm_run_unsafe_code: bool = False
    template_date: date | None = None
    generate: bool = False
    """Whether a data set's answers are also generated."""
    max_tokens: int | None = None
    with_kl: bool | None = None
    """None measures KL divergence in a comparison, and keeps a lone model's distributions only if they are small."""
    output: Path | None = None
    """The folder where finished requests are kept, so that a run can resume."""
    keep_samples: bool = False
    workers: int | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        if self.num_fewshot is not None:
            check_number("num_fewshot", self.num_fewshot, Integral, 0)
        if self.max_tokens is not None:
            check_number("max_tokens", self.max_tokens, Integral, 1)
        if self.limit is not None and not (self.limit > 0 and (self.limit < 1 or self.limit % 1 == 0)):
            raise TokenseamError(f"the limit is {self.limit:g}: give a number of documents, or a share such as 0.1")
        if self.data is not None and not self.data.is_dir():
            raise TokenseamError(f"{self.data} is not a folder: give --data the folder that holds the data sets")
        for path in self.include_paths:
            if not path.is_dir():
                raise TokenseamError(f"{path} is not a folder: give --include-path a folder of task YAML files")

    @property
    def has_workers(self) -> bool:
        return self.workers is not None or self.ray_address is not None

    def limited(self, documents: int) -> int:
        if self.limit is None:
            return documents
        return math.ceil(documents * self.limit) if self.limit < 1 else min(int(self.limit), documents)

    def config(self) -> dict[str, Any]:
        """The settings that results.json records, under lm-eval's names."""
        return {
            "limit": int(self.limit) if self.limit and self.limit >= 1 else self.limit,
            "num_fewshot": self.num_fewshot,
            "apply_chat_template": self.apply_chat_template,
            "fewshot_as_multiturn": self.apply_chat_template and self.fewshot_as_multiturn,
            "system_instruction": self.system_instruction,
            "gen_kwargs": dict(self.gen_kwargs),
            "generate": self.generate,
            "max_tokens": self.max_tokens,
            **dict(zip(("random_seed", "numpy_seed", "torch_seed", "fewshot_seed"), self.seeds, strict=True)),
        }


def read_seeds(text: str) -> Seeds:
    """Parse one seed for all, or three or four. "None" draws a seed now, so that it is recorded and shared."""
    words = [word.strip().lower() for word in text.split(",")]
    is_seed = [word == "none" or (word.isdecimal() and len(word) <= 10 and int(word) < 2**32) for word in words]
    if len(words) not in (1, 3, 4) or not all(is_seed):
        raise TokenseamError(f"{text[:80]!r} is no seed: give one whole number below 2^32, or four as in 0,1,2,3")
    seeds = [secrets.randbits(32) if word == "none" else int(word) for word in words]
    return Seeds(*(seeds * 4 if len(seeds) == 1 else seeds))


def read_date(given: date | str | None) -> date | None:
    try:
        return given if given is None or isinstance(given, date) else date.fromisoformat(str(given))
    except ValueError as error:
        raise TokenseamError(f"the template's date is {str(given)[:80]!r}: write it as in 2025-01-31") from error
