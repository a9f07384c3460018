"""A model's files, from a folder or the Hub. A Hub file is fetched when it is first asked for."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenseam.checkpoint.gguf_names import is_gguf, is_gguf_model, shards, tagged
from tokenseam.checkpoint.lfs import refuse_lfs_pointer
from tokenseam.errors import TokenseamError, first_line

_WEIGHTS = re.compile(r"(\w*model)(?:\.safetensors)?(?:-\d+-of-(\d+))?\.(safetensors|bin)")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """The model as the user named it."""
    files: frozenset[str]
    """Relative POSIX paths, whether fetched yet or not."""
    locate: Callable[[str], Path]
    commit: str | None = None

    def path(self, file: str) -> Path:
        if file not in self.files:
            raise TokenseamError(f"{self.name} has no {file}: restore the file, or name a complete model")
        path = self.locate(file)
        if path.is_symlink() and not path.exists():
            raise TokenseamError(f"{path} is a link to a file that is missing: copy the model again with cp -rL")
        return path

    def config(self, file: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one where the model has no such file."""
        if file not in self.files:
            return {}
        path = self.path(file)
        value = read_json(path)
        if not isinstance(value, dict):
            raise TokenseamError(f"{path} must hold a JSON object, not {type(value).__name__}: restore the file")
        return value


def find_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Open a folder, a single file such as a GGUF, a Hub id, or a GGUF file there by its path or its tag."""
    path, name = given_path(model, "model"), os.fspath(model)
    if not name or not path.exists():
        is_too_deep = name.count("/") > 1 and not is_gguf(name)
        if not isinstance(model, str) or not name or name.startswith((".", "/", "~")) or is_too_deep:
            raise TokenseamError(f"no model at '{name}': give an existing folder, or a Hub id such as owner/name")
        return _on_the_hub(name, revision)
    if revision is not None:
        raise TokenseamError(f"{name} is on disk, and a revision applies to Hub ids only: leave the revision out")
    if path.name.startswith("models--") and (path / "snapshots").is_dir():
        hub_id = path.name.removeprefix("models--").replace("--", "/")
        raise TokenseamError(f"{name} is the Hub's cache of a model: give {hub_id}, or a folder in its snapshots")
    if path.is_file():
        if path.name in ("config.json", "adapter_config.json") or path.suffix in (".safetensors", ".bin", ".xml"):
            raise TokenseamError(f"{name} is one file of a model: give its folder, {path.parent}")
        present = (file for file in shards(path.name) if path.with_name(file).exists())
        return Checkpoint(name, frozenset(present), path.parent.joinpath)
    # Tokenizers and templates lie at most one folder down, as in original/ and additional_chat_templates/.
    # A broken link is listed, so that an optional file is not taken to be absent.
    found = [file for pattern in ("*", "*/*") for file in path.glob(pattern) if not file.is_dir()]
    return Checkpoint(name, frozenset(file.relative_to(path).as_posix() for file in found), path.joinpath)


def split_hub_name(name: str) -> tuple[str, str]:
    """The repository, and what names a file in it: nothing, `/file.gguf` or `:tag`."""
    repository = "/".join(name.partition(":")[0].split("/")[:2])
    return repository, name.removeprefix(repository)


def _on_the_hub(name: str, revision: str | None) -> Checkpoint:
    from tokenseam.checkpoint.hub import open_hub_model

    repository, choice = split_hub_name(name)
    if choice.startswith(":") and ("/" not in repository or choice == ":"):
        raise TokenseamError(f"no model at '{name}': give an existing folder, or a Hub id such as owner/name:Q4_K_M")
    files, fetch, commit = open_hub_model(repository, revision, partial(_is_whole, choice))
    if not choice:
        return Checkpoint(name, files, fetch, commit)
    is_tag, wanted, found = choice.startswith(":"), choice[1:], _chosen(choice, files)
    if len(found) == 1:
        return Checkpoint(name, files.intersection(shards(found[0])), fetch, commit)
    held = f"{len(found)} files for {wanted}" if found else f"no file for {wanted}" if is_tag else f"no {wanted}"
    offered = found or sorted(filter(is_gguf_model, files))
    if not offered:
        raise TokenseamError(f"{repository} has {held}: name a model that has GGUF files")
    raise TokenseamError(f"{repository} has {held}: name one of {', '.join(offered[:30])}, as {repository}/FILE")


def _chosen(choice: str, files: frozenset[str]) -> list[str]:
    return tagged(files, choice[1:]) if choice.startswith(":") else sorted(files & {choice[1:]})


def _is_whole(choice: str, files: frozenset[str]) -> bool:
    """Whether these files of a repository include all shards of some weights, and a config where those need one."""
    for file in _chosen(choice, files) if choice else filter(is_gguf_model, files):
        if files.issuperset(shards(file)):
            return True
    counts = Counter((found[1], int(found[2] or 1), found[3]) for found in map(_WEIGHTS.fullmatch, files) if found)
    is_complete = any(count == wanted for (_, wanted, _), count in counts.items())
    return is_complete and not choice and not files.isdisjoint(("config.json", "adapter_config.json"))


def given_path(given: str | os.PathLike[str], what: str) -> Path:
    """A user's name for a file or folder, with `~` expanded. It need not exist, but it can be looked for."""
    if not isinstance(given, str | os.PathLike):
        raise TokenseamError(f"the {what} must be a name or a path, not {type(given).__name__}")
    try:
        path = Path(given).expanduser()
        path.exists()
    except (OSError, RuntimeError, TypeError) as error:
        reason = error.strerror if isinstance(error, OSError) else first_line(error)
        raise TokenseamError(f"no {what} at {str(given)[:200]!r} ({reason}): check the path") from error
    return path


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without a byte-order mark and with plain newlines."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TokenseamError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from error
    except OSError as error:
        raise TokenseamError(f"cannot read {path}: {error.strerror}") from error
    refuse_lfs_pointer(path, "the file itself", text[:100].encode())
    return text


def refuse_blank(path: Path, text: str) -> None:
    """For a file that must hold text, and that a broken download may have left empty or filled up with zeros."""
    if not text.strip():
        raise TokenseamError(f"{path} is empty: restore the file")
    if "\0" in text:
        raise TokenseamError(f"{path} holds zero bytes, so it is damaged or not UTF-8: restore it, or save it as UTF-8")


def read_json(path: Path) -> Any:
    text = read_text(path)
    refuse_blank(path, text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TokenseamError(f"{path} is not valid JSON ({error}): correct or restore the file") from error
