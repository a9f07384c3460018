"""Finds lm-eval's task definitions and loads their data sets, from the Hub or from a folder."""

import difflib
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml
from tqdm import tqdm

from tokenseam.errors import TokenseamError, first_line
from tokenseam.params import check_number

logger = logging.getLogger(__name__)

# What a task names as its data set when it lists files of its own.
_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")


def load_tasks(names: Sequence[str], num_fewshot: int | None = None, data: Path | None = None) -> dict[str, Any]:
    """The tasks and groups as `lm_eval.evaluate` takes them, seeded as the `lm_eval` command seeds them."""
    if not names:
        raise TokenseamError("no task is named: give --tasks a name such as arc_easy")
    if num_fewshot is not None:
        check_number("num_fewshot", num_fewshot, Integral, 0)
    if data is not None and not data.is_dir():
        raise TokenseamError(f"{data} is not a folder: give --data the folder that holds the data sets")
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        manager, found = _index(names)
        with _data_sets_from(data):
            loaded: dict[str, Any] = manager.load(found)
    except TokenseamError:
        raise
    except Exception as error:  # A task is arbitrary YAML and Python.
        raise TokenseamError(
            f"lm-eval cannot load {', '.join(names)} ({type(error).__name__}: {first_line(error)}): "
            "check the task's definition and data"
        ) from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise TokenseamError(f"{name} runs code that the model writes, which tokenseam never does: leave it out")
        if getattr(task, "MULTIMODAL", False):
            raise TokenseamError(f"{name} needs images or sound, and tokenseam runs text models: leave it out")
        _set_fewshot(name, task, num_fewshot)
    return loaded


def _index(names: Sequence[str]) -> tuple[TaskManager, list[str]]:
    """A manager that knows the files among the names, and what it calls everything that is named."""
    paths = {name: Path(name) for name in names if name.lower().endswith((".yaml", ".yml")) and Path(name).is_file()}
    configs = {name: load_yaml(path, resolve_func=False) for name, path in paths.items()}
    has_group = any("group" in config for config in configs.values())
    # Indexing lm-eval's own tasks takes seconds. A task's file needs none of them, but a group's may.
    manager = TaskManager(include_defaults=has_group or any(name not in paths for name in names))
    found = []
    for name in names:
        if name not in paths:
            found += _find(manager, name)
        elif "group" in configs[name]:  # lm-eval loads a task by its path, but a group only from the index.
            group = configs[name]["group"]
            manager.task_index[group] = Entry(group, Kind.GROUP, paths[name].resolve())
            found.append(group)
        else:
            found.append(name)
    return manager, list(dict.fromkeys(found))


def _find(manager: TaskManager, name: str) -> list[str]:
    matches: list[str] = manager.match_tasks([name])
    if not matches:
        close = difflib.get_close_matches(name.lower(), manager.all_tasks)
        hint = f"did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them"
        raise TokenseamError(f"'{name}' is neither one of lm-eval's tasks nor a YAML file: {hint}")
    return matches


def _set_fewshot(name: str, task: Any, wanted: int | None) -> None:
    own = task.get_config("num_fewshot")
    if own == 0 and wanted:
        logger.warning("%s is defined as 0-shot, so it runs with no examples, as in lm-eval", name)
    shots = (own or 0) if wanted is None or own == 0 else wanted
    if shots and shots > (available := len(task.sampler.df) if hasattr(task, "sampler") else 0):
        raise TokenseamError(f"{name} has {available} examples to draw from, not {shots}: lower --num-fewshot")
    task.set_config(key="num_fewshot", value=shots)
    task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)


@contextmanager
def _data_sets_from(folder: Path | None) -> Iterator[None]:
    """Tasks call `datasets.load_dataset` as they are built, and lm-eval has no setting for where it looks."""
    load_dataset = datasets.load_dataset

    def load(path: str, *arguments: Any, **options: Any) -> Any:
        if folder is not None and path not in _FILE_FORMATS:
            if (folder / path).is_dir():
                path = str(folder / path)
            elif not Path(path).exists():
                raise TokenseamError(f"the data set {path} is not in {folder}: put it in {folder / path}")
        try:
            data_set = load_dataset(path, *arguments, **options)
        except Exception as error:
            way_out = "check its files" if folder else "go online, or give --data a folder that holds it"
            raise TokenseamError(f"cannot load the data set {path} ({first_line(error)}): {way_out}") from error
        bar.update()
        return data_set

    offline = folder is not None or datasets.config.HF_HUB_OFFLINE
    with (
        tqdm(desc="Loading data sets", unit=" sets", leave=False, disable=None) as bar,
        nullcontext() if folder is None else _without_bars(),
        patch.object(datasets, "load_dataset", load),
        # Left on, the download counter contacts a server even for local files.
        patch.multiple(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False, HF_HUB_OFFLINE=offline),
    ):
        yield


@contextmanager
def _without_bars() -> Iterator[None]:
    """With nothing to download, they only fill the screen: three lines for each of MMLU's 57 subjects."""
    were_on = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            datasets.enable_progress_bars()
