"""Where a model's chat template comes from."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenseam.checkpoint.files import Checkpoint, given_path, read_text, refuse_blank
from tokenseam.checkpoint.rt_info import TOKENIZER_XML
from tokenseam.errors import TokenseamError
from tokenseam.params import Location
from tokenseam.text.chat.builtin import NAMES, builtin_template, identified_template
from tokenseam.text.model_files import ModelFiles

HOW_TO_SUPPLY = f"give a Jinja file or one of {', '.join(NAMES)} with --chat-template or chat_template="
# This matches neither the templates of a checkpoint in a subfolder, nor macOS's hidden files.
_NAMED_FILE = re.compile(r"additional_chat_templates/([^./][^/]*)\.jinja")
_SAVED_PAGE = re.compile(r"\s*<(!doctype html|html\b)", re.IGNORECASE)
# A config, or a template that was copied from one with its quotes and escapes.
_JSON_WRAPPER = re.compile(r'\s*(\{\s*)?"(\w+"\s*:|\{[{%#])')


@dataclass(frozen=True)
class Templates:
    by_name: Mapping[str, str]
    """`default`, and for some models `tool_use` and others."""
    origin: str


def given_templates(files: ModelFiles, given: Location) -> Templates:
    """The template that the user names: a built-in one, one of the model's, or a file."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        raise TokenseamError("the chat template is given as Jinja text: save it in a file, and name the file")
    path, name = given_path(given, "chat template"), os.fspath(given)
    if isinstance(given, str) and name in NAMES:
        return Templates({"default": builtin_template(name, files)}, f"built-in {name}")
    if name and path.exists():
        return Templates({"default": _read_template(path)}, name)
    if isinstance(given, str) and name.lower() in NAMES:
        return given_templates(files, name.lower())
    if (own := own_templates(files)) and name in own.by_name:
        return Templates({"default": own.by_name[name]}, f"{own.origin}, named {name}")
    raise TokenseamError(f"there is no chat template {name[:200]!r}: {HOW_TO_SUPPLY}")


def own_templates(files: ModelFiles) -> Templates | None:
    for origin, value in _candidates(files):
        if by_name := _by_name(value, origin):
            return Templates(by_name, origin)
    return None


def _candidates(files: ModelFiles) -> Iterator[tuple[str, Any]]:
    for holder in (files.source,) if files.source is files.model else (files.source, files.model):
        yield "chat_template.jinja", _jinja_files(holder)
        for file in ("tokenizer_config.json", "chat_template.json"):
            yield file, holder.config(file).get("chat_template")
    yield f"rt_info of {TOKENIZER_XML}", files.rt_info.get("chat_template")
    keys = [key for key in files.gguf if key.partition(".")[0] == "chat_template"]
    yield "GGUF metadata", {key.partition(".")[2] or "default": files.gguf[key] for key in keys}
    if identified := identified_template(files):
        yield identified[1], identified[0]


def _jinja_files(holder: Checkpoint) -> dict[str, str]:
    names = {found[1]: file for file in sorted(holder.files) if (found := _NAMED_FILE.fullmatch(file))}
    if "chat_template.jinja" in holder.files:
        names["default"] = "chat_template.jinja"
    return {name: _read_template(holder.path(file)) for name, file in names.items()}


def _read_template(path: Path) -> str:
    source = read_text(path)
    refuse_blank(path, source)
    if _SAVED_PAGE.match(source):
        raise TokenseamError(f"{path} is a web page, not a chat template: download the raw file")
    if _JSON_WRAPPER.match(source):
        raise TokenseamError(f"{path} is JSON, not a chat template: save the template's own text in a file")
    return source


def _by_name(value: Any, origin: str) -> dict[str, str]:
    if not value:
        return {}
    if isinstance(value, str):
        return {"default": value}
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    if not isinstance(value, dict) or not all(isinstance(source, str) for source in value.values()):
        raise TokenseamError(f"the chat template in {origin} is neither text nor a list of named ones: {HOW_TO_SUPPLY}")
    return value
