"""`--fix`: writes the model's vocabulary and its repaired configs and template to a new folder, or a Modelfile."""

import difflib
import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from tokenseam.audit.checked_model import CheckedModel, open_checked_model
from tokenseam.audit.modelfile.chat_format import NoModelfileError
from tokenseam.audit.modelfile.writing import mends, modelfile
from tokenseam.audit.probes import RepairedFiles
from tokenseam.audit.report import CheckReport, run_probes
from tokenseam.checkpoint.files import read_text
from tokenseam.errors import TokenseamError
from tokenseam.text.model_files import ModelFiles, read_model_files

_TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_JINJA, _NAMED = "chat_template.jinja", "additional_chat_templates"
# Probes run again after each repair, which can reveal another fault: a new template has a new end of turn.
_ROUNDS = 8
_MODELFILE = "Modelfile"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FixResult:
    folder: str
    diff: str
    mended: list[str]
    """Codes that a check of the new folder no longer finds."""
    left: list[str]
    """The codes of its errors and warnings."""


def copy_text_files(files: ModelFiles, folder: Path) -> None:
    """Copy what a tokenizer needs: the vocabulary and the configs, but neither weights nor code."""
    vocabulary = PurePosixPath(files.vocabulary_file)
    if str(vocabulary) not in files.source.files:
        raise TokenseamError(f"{vocabulary} lies apart from the model's configs: put it in their folder")
    merges = [str(vocabulary.with_name("merges.txt"))] if vocabulary.name == "vocab.json" else []
    wanted = [(files.source, file) for file in (str(vocabulary), *merges, *_TOKENIZER_CONFIGS)] + [
        (files.model, "config.json")
    ]
    (folder / vocabulary).parent.mkdir(parents=True, exist_ok=True)
    for holder, file in wanted:
        if file in holder.files:
            shutil.copyfile(holder.path(file), folder / file)


def check_destination(model: CheckedModel, folder: Path) -> None:
    """Refuse a folder that --fix cannot use, and a GGUF file that it cannot write a Modelfile for."""
    if model.is_gguf:
        modelfile(model)
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise TokenseamError(f"{folder} exists already: give --fix a new folder")
        if folder.resolve().is_relative_to(Path(model.name).expanduser().resolve()):
            raise TokenseamError(f"{folder} is inside the model, which --fix leaves untouched: give a folder outside")
    except OSError as error:
        raise TokenseamError(f"cannot use {folder} ({error.strerror}): give --fix another folder") from error


def write_fixed(
    model: CheckedModel, report: CheckReport, folder: Path, eos_token: list[str] | None, skip: set[str]
) -> FixResult:
    """Configs for a model that has them, and a Modelfile for a GGUF file. With --tokenizer, a model has both."""
    if model.is_gguf:
        return _write_modelfile(model, report, folder)
    fixed = _write_configs(model, report, folder, eos_token, skip)
    if not model.gguf_file:
        return fixed
    mended = CheckedModel(read_model_files(model.files.model, folder), eos_token=eos_token)
    try:
        return replace(fixed, diff=fixed.diff + _write_modelfile(mended, report, folder).diff)
    except NoModelfileError as reason:
        log.warning("%s", reason)
        return fixed


def _write_modelfile(model: CheckedModel, report: CheckReport, folder: Path) -> FixResult:
    text = modelfile(model)
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MODELFILE).write_text(text, encoding="utf-8", newline="\n")
    faults = [each for each in report.findings if each.severity != "note"]
    left = {each.code for each in faults if not mends(model, each)}
    diff = _unified_diff("", text, "/dev/null", folder / _MODELFILE)
    return FixResult(str(folder), diff, sorted({each.code for each in faults} - left), sorted(left))


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TokenseamError(f"cannot write {folder} ({error.strerror}): give --fix another folder") from error


def _write_configs(
    model: CheckedModel, report: CheckReport, folder: Path, eos_token: list[str] | None, skip: set[str]
) -> FixResult:
    files = model.files
    # Once there is a generation_config.json, transformers no longer looks for these ids in config.json.
    ids = {key: value for key, value in files.model.config("config.json").items() if key.endswith("_token_id")}
    repaired = RepairedFiles(
        dict(files.generation_config or {key: value for key, value in ids.items() if value is not None}),
        dict(files.config.options),
        dict(model.templates.by_name) if model.templates else {},
    )
    # The scratch folder lacks the weights and the other vocabularies, so what was found in those stays found.
    unchanged = {"tokenizer-mismatch", "vocab-size"}
    # AutoTokenizer is slow to load, so it is compared again only for a repair.
    not_run = unchanged - {each.code for each in report.findings if each.repair}
    if model.template_error and not (model.templates or model.declared_format):
        not_run.add("template-error")  # An unreadable template is dropped, not repaired.
    with TemporaryDirectory() as scratch:
        copy_text_files(files, Path(scratch))
        for rounds_left in reversed(range(_ROUNDS)):
            _write(repaired, Path(scratch))
            after = run_probes(
                CheckReport(), "model", open_checked_model(scratch, eos_token=eos_token), skip=skip | not_run
            )
            if not (rounds_left and _apply_one_repair(repaired, after)):
                break
    with _writing_to(folder):
        copy_text_files(files, folder)
        _write(repaired, folder)
    still = [
        each
        for each in report.findings
        if (each.code in unchanged and not each.repair) or each.code in not_run or each.code not in after.tried
    ]
    left = {each.code for each in (*after.findings, *still) if each.severity != "note"}
    mended = {each.code for each in report.findings} & set(after.passed) - left
    diff = "".join(_diff(model, folder, name, text) for name, text in _contents(repaired).items())
    return FixResult(str(folder), diff, sorted(mended), sorted(left))


def _apply_one_repair(repaired: RepairedFiles, report: CheckReport) -> bool:
    """Apply the first repair that changes anything. The other findings are then out of date."""
    before = deepcopy(repaired)
    for repair in filter(None, (finding.repair for finding in report.findings)):
        repair(repaired)
        if repaired != before:
            return True
    return False


def _write(repaired: RepairedFiles, folder: Path) -> None:
    for name, text in _contents(repaired).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


def _contents(repaired: RepairedFiles) -> dict[str, str]:
    """Each file's text. A template gets its own file, and any copy in the config is updated for older engines."""
    config, templates = dict(repaired.tokenizer_config), repaired.templates
    if templates and "chat_template" in config:
        listed = [{"name": name, "template": source} for name, source in templates.items()]
        config["chat_template"] = templates["default"] if list(templates) == ["default"] else listed
    contents = {"generation_config.json": _json(repaired.generation_config), "tokenizer_config.json": _json(config)}
    return contents | {_template_file(name): source for name, source in templates.items()}


def _template_file(name: str) -> str:
    if not re.fullmatch(r"[\w .-]{1,100}", name):
        raise TokenseamError(f"--fix cannot write a file for the chat template named {name!r:.80}: rename it")
    return _JINJA if name == "default" else f"{_NAMED}/{name}.jinja"


def _json(config: object) -> str:
    return json.dumps(config, indent=2, ensure_ascii=False) + "\n"


def _diff(model: CheckedModel, folder: Path, name: str, text: str) -> str:
    """A file's diff. Both sides of a JSON file are formatted alike, so that only real changes show."""
    files = model.files
    if name.endswith(".json"):
        config = files.generation_config if name == "generation_config.json" else files.config.options
        old = _json(config) if config else ""
    elif name in files.source.files:
        old = read_text(files.source.path(name))
    else:
        own = model.templates.by_name if model.templates and not model.is_template_given else {}
        old = next((source for each, source in own.items() if _template_file(each) == name), "")
    return _unified_diff(old, text, f"{model.name}/{name}", folder / name)


def _unified_diff(old: str, new: str, old_name: str, new_path: Path) -> str:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), old_name, str(new_path), n=1)
    return "".join(line.removesuffix("\n") + "\n" for line in lines)
