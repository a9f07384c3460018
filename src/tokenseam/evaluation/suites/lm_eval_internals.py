"""Every use of lm-eval's private parts. Check these before pyproject.toml allows another release of it."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import lm_eval.api.task
import lm_eval.tasks
from lm_eval._cli.utils import key_val_to_dict, try_parse_json
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml
from tqdm import tqdm

from tokenseam.checkpoint.cache import cache_folder
from tokenseam.errors import TokenseamError, first_line
from tokenseam.evaluation.saving import save_cached
from tokenseam.patching import patched_attributes

OWN_TASKS = Path(lm_eval.tasks.__file__).parent
_VERSION = 1


def cached_index(folder: Path) -> dict[str, Entry]:
    """lm-eval's index of a folder of tasks, cached because reading its thousands of files takes seconds.

    The entries have no configs, which lm-eval reads again anyway when it builds a task.
    """
    path = cache_folder() / "task-indexes" / f"{_stamp(folder)}.json"
    if path.is_file():
        rows = json.loads(path.read_bytes())
    else:
        rows = [
            [name, entry.kind.name, entry.yaml_path and str(entry.yaml_path), sorted(entry.tags)]
            for name, entry in TaskIndex.build([folder]).items()
        ]
        save_cached(path, json.dumps(rows))
    return {name: Entry(name, Kind[kind], file and Path(file), tags=set(tags)) for name, kind, file, tags in rows}


def _stamp(folder: Path) -> str:
    """A hash of every file's size and time, since a checkout of lm-eval can be edited with no change of version."""
    digest = hashlib.sha256(str(_VERSION).encode())
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for file in sorted(files):
            status = os.lstat(f"{parent}/{file}")
            digest.update(os.fsencode(f"{parent}/{file} {status.st_size} {status.st_mtime_ns}\n"))
    return digest.hexdigest()


def group_entry(name: str, path: Path) -> Entry:
    return Entry(name, Kind.GROUP, path.resolve())


def yaml_files(folder: Path) -> Iterable[Path]:
    return list(TaskIndex._iter_yaml_files(folder))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        config: dict[str, Any] = load_yaml(path, resolve_func=False)
    except Exception as error:  # PyYAML gives the line and the column on its message's later lines.
        raise TokenseamError(f"cannot read {path} ({' '.join(str(error).split())[:600]}): correct it") from error
    return config


def read_keywords(option: str, texts: Sequence[str]) -> dict[str, Any]:
    """As lm-eval reads them: JSON objects, or `key=value` pairs with commas between."""
    keywords: dict[str, Any] = {}
    for text in texts:
        try:
            parsed = try_parse_json(text)
            keywords |= parsed if isinstance(parsed, dict) else key_val_to_dict(text)
        except (ValueError, RecursionError) as error:
            raise TokenseamError(
                f"cannot read {option} ({first_line(error)[:200]}): give key=value,key=value or a JSON object"
            ) from error
    return keywords


def only_records_outputs(task: Any) -> bool:
    """Whether a task has the metric `bypass`, which lm-eval accepts only while it logs samples."""
    return "bypass" in getattr(task, "_metric_fn_list", ())


def transient_progress_bars() -> AbstractContextManager[None]:
    """Clear each task's progress bar when its requests are built."""
    return patched_attributes(lm_eval.api.task, tqdm=partial(tqdm, desc="Building requests", leave=False, disable=None))
