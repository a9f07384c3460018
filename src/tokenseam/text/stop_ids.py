"""The ids that end a generation, each with the places that name it."""

import logging
import re
from collections.abc import Iterator, Sequence

from tokenseam.checkpoint.rt_info import TOKENIZER_XML
from tokenseam.errors import TokenseamError
from tokenseam.params import EosTokens
from tokenseam.text.model_files import ModelFiles

GIVEN = "--eos-token"
LLAMA_CPP = "llama.cpp"
END_OF_TURN = "the chat template's end of turn"
NONE_FOUND = (
    "no end-of-sequence token is named by generation_config.json, config.json, the tokenizer's configs, rt_info, "
    "GGUF metadata or a chat template: give one with --eos-token or eos_token="
)

log = logging.getLogger(__name__)


def declared_stop_sources(files: ModelFiles, eos_token: EosTokens = None) -> dict[int, list[str]]:
    """The stop ids and what names each. The template's end of turn is added later, by rendering it."""
    sources: dict[int, list[str]] = {}
    for origin, token in (*_from_files(files), *((GIVEN, _given_id(files, each)) for each in _listed(eos_token))):
        if origin not in sources.setdefault(token, []):
            sources[token].append(origin)
    return sources


def _from_files(files: ModelFiles) -> Iterator[tuple[str, int]]:
    config, exported = files.model.config("config.json"), files.rt_info.get("eos_token_id")
    inner = config.get("text_config")
    values = [
        ("generation_config.json", files.generation_config.get("eos_token_id")),
        ("config.json", config.get("eos_token_id")),
        ("config.json", inner.get("eos_token_id") if isinstance(inner, dict) else None),
        (f"rt_info of {TOKENIZER_XML}", int(exported) if exported and _is_number(exported) else exported),
        *(("GGUF metadata", files.gguf.get(f"ggml.{name}_token_id")) for name in ("eos", "eot", "eom")),
        (LLAMA_CPP if files.vocabulary_format == "GGUF" else "the tokenizer's class", list(files.vocabulary.end_ids)),
    ]
    spellings = files.config.eos_tokens
    if not spellings and not files.gguf and "eos_token" in files.vocabulary.named:
        spellings = {files.vocabulary_file: files.vocabulary.named["eos_token"]}
    for origin, spelling in spellings.items():
        token = files.id_of(spelling)
        values.append((origin, spelling if token is None else token))
    for origin, value in values:
        for each in _listed(value):
            if isinstance(each, int) and files.is_id(each):
                yield origin, each
            else:
                log.warning("%s names %r as end of sequence, which is no token here, so it is ignored", origin, each)


def _given_id(files: ModelFiles, given: object) -> int:
    """The id of a token that the user gave. Digits count as an id, since the command line passes only text."""
    if isinstance(given, str):
        token: object = int(given) if _is_number(given) else files.id_of(given)
    else:
        token = given
    if not isinstance(token, int) or not files.is_id(token):
        size = len(files.vocabulary.token_bytes)
        raise TokenseamError(
            f"{GIVEN} {given!r} is not one token: give a token's exact spelling, or an id below {size}"
        )
    return token


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,10}", text) is not None


def _listed(value: object) -> Sequence[object]:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]
