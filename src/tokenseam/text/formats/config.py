"""What the JSON files beside a vocabulary declare about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.errors import TokenseamError

FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


@dataclass(frozen=True)
class AddedEntry:
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class TokenizerConfig:
    options: Mapping[str, Any]
    """tokenizer_config.json as it is."""
    declared: str | None
    """The tokenizer's class, else the model's type."""
    named: Mapping[str, str]
    """Spellings by role, such as `eos_token`. Templates see them under these names."""
    eos_tokens: Mapping[str, str]
    """The EOS token's spelling in each file that names one, since the files may disagree."""
    specials: frozenset[str]
    added: Mapping[int, AddedEntry]

    def flag(self, name: str, default: bool) -> bool:
        value = self.options.get(name)
        if value not in (None, True, False):
            raise TokenseamError(f"{name} in tokenizer_config.json is {value!r:.40}: make it true or false, unquoted")
        return default if value is None else bool(value)


def read_tokenizer_config(source: Checkpoint) -> TokenizerConfig:
    options, model = source.config("tokenizer_config.json"), source.config("config.json")
    files = {"special_tokens_map.json": source.config("special_tokens_map.json"), "tokenizer_config.json": options}
    named: dict[str, str] = {}
    eos_tokens: dict[str, str] = {}
    specials: set[str] = set()
    for file, config in files.items():
        for key, value in config.items():
            if key.endswith("_token") and (spelling := _spelling(value)):
                named[key] = spelling
                specials.add(spelling)
            elif key in ("additional_special_tokens", "extra_special_tokens") and isinstance(value, list | dict):
                specials.update(filter(None, map(_spelling, value.values() if isinstance(value, dict) else value)))
        if eos := _spelling(config.get("eos_token")):
            eos_tokens[file] = eos
    declared = options.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type")
    declared = declared.removesuffix("Fast") if isinstance(declared, str) else None
    return TokenizerConfig(options, declared, named, eos_tokens, frozenset(specials), _added(source, options))


def _spelling(value: object) -> str | None:
    value = value.get("content") if isinstance(value, dict) else value
    return value if isinstance(value, str) else None


def _added(source: Checkpoint, options: Mapping[str, Any]) -> dict[int, AddedEntry]:
    try:
        added = {int(token): AddedEntry(content) for content, token in source.config("added_tokens.json").items()}
        for token, entry in (options.get("added_tokens_decoder") or {}).items():
            added[int(token)] = AddedEntry(str(entry["content"]), *(bool(entry.get(flag)) for flag in FLAGS))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TokenseamError(
            f"the added tokens of {source.name} are malformed: restore tokenizer_config.json and added_tokens.json"
        ) from error
    return added
