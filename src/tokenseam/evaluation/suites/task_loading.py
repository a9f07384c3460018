"""Finds lm-eval's task definitions and loads their data sets, from the Hub or from a folder."""

import difflib
import fnmatch
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from datasets.exceptions import DatasetGenerationError
from lm_eval.tasks import TaskManager
from tqdm import tqdm

from tokenseam.errors import TokenseamError, first_line
from tokenseam.evaluation.adapter import sampling_params
from tokenseam.evaluation.settings import EvalSettings
from tokenseam.evaluation.suites.data_files import csv_options, warn_of_nulls
from tokenseam.evaluation.suites.lm_eval_internals import OWN_TASKS, cached_index, group_entry, read_yaml, yaml_files
from tokenseam.patching import patched_attributes

log = logging.getLogger(__name__)

# A task that lists its own data files gives one of these in place of a data set's name.
_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")


def load_tasks(names: Sequence[str], settings: EvalSettings) -> dict[str, Any]:
    """The tasks and groups as `lm_eval.evaluate` takes them, seeded as the `lm_eval` command seeds them."""
    if not names:
        raise TokenseamError("no task is named: give --tasks a name such as arc_easy")
    random.seed(settings.seeds.random)
    np.random.seed(settings.seeds.numpy)
    try:
        manager, found = _index(names, settings)
        with _data_sets_from(settings.data):
            loaded: dict[str, Any] = manager.load(found)
    except TokenseamError:
        raise
    except Exception as error:  # A task is arbitrary YAML and Python.
        if "HF_ALLOW_CODE_EVAL" in str(error):  # This error's first line is only hash signs.
            raise TokenseamError(
                "a task runs code that the model writes: in a sandbox, set HF_ALLOW_CODE_EVAL=1 and give "
                "--confirm-run-unsafe-code"
            ) from error
        raise TokenseamError(
            f"lm-eval cannot load {', '.join(names)} ({type(error).__name__}: {first_line(error)}): "
            "check the task's definition and data"
        ) from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) and not settings.confirm_run_unsafe_code:
            raise TokenseamError(
                f"{name} runs code that the model writes: allow it with --confirm-run-unsafe-code, in a sandbox"
            )
        if getattr(task, "MULTIMODAL", False):
            raise TokenseamError(f"{name} needs images or sound, and tokenseam runs text models: leave it out")
        _set_fewshot(name, task, settings)
    _set_generation(loaded["tasks"], settings.gen_kwargs)
    return loaded


def _index(names: Sequence[str], settings: EvalSettings) -> tuple[TaskManager, list[str]]:
    """A task manager that also knows the YAML files among `names`, and the tasks that `names` match."""
    paths = {name: Path(name) for name in names if name.lower().endswith((".yaml", ".yml")) and Path(name).is_file()}
    configs = {name: _definition(path) for name, path in paths.items()}
    manager = TaskManager(
        include_path=list(settings.include_paths), include_defaults=False, metadata=dict(settings.metadata)
    )
    index = manager.task_index
    _warn_of_unread(settings.include_paths, index)
    # lm-eval's own tasks are indexed unless only task files are named. A group's file may refer to them.
    if any("group" in config for config in configs.values()) or any(name not in paths for name in names):
        own = cached_index(OWN_TASKS)
        if hidden := sorted(own.keys() & index.keys()):
            log.warning("--include-path takes the place of lm-eval's own %s.", ", ".join(hidden))
        index.update(own | index)
    found = []
    for name in names:
        if name not in paths:
            found += _find(index, name)
        elif "group" in configs[name]:  # lm-eval loads a task by its path, but a group only from the index.
            group = configs[name]["group"]
            index[group] = group_entry(group, paths[name])
            found.append(group)
        else:
            found.append(name)
    return manager, list(dict.fromkeys(found))


def _definition(path: Path) -> dict[str, Any]:
    config = read_yaml(path)
    if not (config.get("task") or config.get("group")):
        raise TokenseamError(f"{path} names no task: add a line such as `task: my_task`")
    if not isinstance(shots := config.get("num_fewshot"), int | None):
        raise TokenseamError(f"{path}: num_fewshot is {shots!r}: write a whole number, without quotes")
    return config


def _warn_of_unread(folders: Sequence[Path], index: Mapping[str, Any]) -> None:
    """Warn of broken YAML files, which lm-eval skips silently, running its own task of that name instead."""
    found = {path for folder in folders for path in yaml_files(folder)}
    for path in sorted(found - {entry.yaml_path for entry in index.values()}):
        try:
            read_yaml(path)
        except TokenseamError as error:
            log.warning("%s. Until then it is left out.", error)


def _find(index: Mapping[str, Any], name: str) -> list[str]:
    matches = sorted(fnmatch.filter(index, name))
    if not matches:
        close = difflib.get_close_matches(name.lower(), index)
        hint = f"did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them"
        raise TokenseamError(f"'{name}' is neither one of lm-eval's tasks nor a YAML file: {hint}")
    return matches


def _set_fewshot(name: str, task: Any, settings: EvalSettings) -> None:
    own, wanted = task.get_config("num_fewshot"), settings.num_fewshot
    if own == 0 and wanted:
        log.warning("%s is defined as 0-shot, so it runs with no examples, as in lm-eval", name)
    shots = (own or 0) if wanted is None or own == 0 else wanted
    if shots and shots > (available := len(task.sampler.df) if hasattr(task, "sampler") else 0):
        raise TokenseamError(f"{name} has {available} examples to draw from, not {shots}: lower --num-fewshot")
    task.set_config(key="num_fewshot", value=shots)
    task.set_fewshot_seed(seed=settings.seeds.fewshot)


def _set_generation(tasks: Mapping[str, Any], gen_kwargs: Mapping[str, Any]) -> None:
    generating = {name: task for name, task in tasks.items() if task.get_config("output_type") == "generate_until"}
    if gen_kwargs and not generating:
        log.warning("none of the tasks generates, so --gen-kwargs has no effect.")
    for name, task in generating.items():
        if gen_kwargs:
            task.set_config(key="generation_kwargs", value=dict(gen_kwargs), update=True)
        try:  # Check now, not hours later when the task's turn comes.
            sampling_params(task.get_config("generation_kwargs") or {}, 0)
        except TokenseamError as error:
            raise TokenseamError(f"{name}: {error}") from error


@contextmanager
def _data_sets_from(folder: Path | None) -> Iterator[None]:
    """Redirect `datasets.load_dataset` to the folder, since lm-eval has no setting for where tasks look."""
    load_dataset = datasets.load_dataset

    def load(path: str, *arguments: Any, **options: Any) -> Any:
        name = path
        if folder is not None and path not in _FILE_FORMATS:
            if (folder / path).is_dir():
                path = str(folder / path)
            elif not Path(path).exists():
                raise TokenseamError(f"the data set {path} is not in {folder}: put it in {folder / path}")
        try:
            data_set = load_dataset(path, *arguments, **csv_options(path, options) | options)
        except Exception as error:
            way_out = "check its files" if folder else "go online, or give --data a folder that holds it"
            raise TokenseamError(f"cannot load the data set {path} ({_cause(error)}): {way_out}") from error
        if folder is not None:
            warn_of_nulls(name, data_set)
        bar.update()
        return data_set

    offline = folder is not None or datasets.config.HF_HUB_OFFLINE
    with (
        tqdm(desc="Loading data sets", unit=" sets", leave=False, disable=None) as bar,
        nullcontext() if folder is None else _without_bars(),
        patched_attributes(datasets, load_dataset=load),
        # Left on, the download counter contacts a server even for local files.
        patched_attributes(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False, HF_HUB_OFFLINE=offline),
    ):
        yield


def _cause(error: Exception) -> str:
    """The real cause. `datasets` wraps every fault in one message, and raises StopIteration for an empty file."""
    if isinstance(error, DatasetGenerationError) and error.__cause__:
        return first_line(error.__cause__)
    return "a file is empty" if isinstance(error, StopIteration) else first_line(error)


@contextmanager
def _without_bars() -> Iterator[None]:
    """Hide `datasets`' progress bars, which for local files only fill the screen: 171 lines for MMLU."""
    were_on = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            datasets.enable_progress_bars()
