"""Where each of lm-eval's own tasks is defined. Reading their thousands of files takes seconds, so it is done once."""

import hashlib
import json
import os
from pathlib import Path

import lm_eval.tasks
from lm_eval.tasks._index import Entry, Kind, TaskIndex

from tokenseam.checkpoint.cache import cache_folder
from tokenseam.evaluation.saving import save_cached

OWN_TASKS = Path(lm_eval.tasks.__file__).parent
_VERSION = 1


def cached_index(folder: Path) -> dict[str, Entry]:
    """As lm-eval indexes the folder, but for each entry's config, which it reads again to build the task."""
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
    """Changes with any file, since a checkout of lm-eval is edited with no change of version."""
    digest = hashlib.sha256(str(_VERSION).encode())
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for file in sorted(files):
            status = os.lstat(f"{parent}/{file}")
            digest.update(os.fsencode(f"{parent}/{file} {status.st_size} {status.st_mtime_ns}\n"))
    return digest.hexdigest()
