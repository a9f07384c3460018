"""Finds each data set's file of the baseline's distributions: in an output folder, or for one command in the cache."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

from tokenseam.checkpoint.cache import cache_folder
from tokenseam.errors import TokenseamError
from tokenseam.evaluation.execution.distributions import DistributionFile

FOLDER = "distributions"
SUFFIX = ".logits"


class DistributionFolder:
    def __init__(self, output: Path | None, closing: ExitStack) -> None:
        self.files: dict[str, DistributionFile] = {}
        self.names: dict[str, str] = {}
        """The files that outlast the command, by their data sets."""
        self.is_complete = False
        """Whether the baseline has run, so that the files are read and no longer written."""
        self._output, self._closing = output, closing

    def create(self, task: str, identity: bytes) -> DistributionFile:
        """Another baseline's file has another name, so a run that is killed spoils none that results.json names."""
        folder = self._output / FOLDER if self._output else cache_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if self._output:
                self.names[task] = hashlib.sha256(identity + task.encode()).hexdigest()[:16] + SUFFIX
                path = folder / self.names[task]
                self.files[task] = DistributionFile(self._closing.enter_context(path.open("a+b")), path)
            else:
                # The system's temporary folder is often in memory.
                unnamed = self._closing.enter_context(TemporaryFile(dir=folder))  # noqa: SIM115
                self.files[task] = DistributionFile(unnamed, folder)
        except OSError as error:
            raise TokenseamError(
                f"cannot write the baseline's distributions in {folder} ({error.strerror}): give --output another "
                "folder, or add --no-kl"
            ) from error
        return self.files[task]

    def open_earlier(self, folder: Path, names: Mapping[str, str], tasks: Iterable[str]) -> None:
        for task in tasks:
            path = folder / FOLDER / Path(names.get(task, "none")).name
            try:
                self.files[task] = DistributionFile(self._closing.enter_context(path.open("rb")), path)
            except OSError as error:
                raise TokenseamError(
                    f"{folder} has no distributions of {task} that can be read ({error.strerror}): run the baseline "
                    "again with --output, or add --no-kl to compare the scores alone"
                ) from error
            self.files[task].begin_reading()
        self.is_complete = True


def remove_unused(output: Path, names: Iterable[str]) -> None:
    """Delete the distributions of the folder's earlier baselines, which are large and which nothing names any more."""
    for path in {*(output / FOLDER).glob("[0-9a-f]" * 16 + SUFFIX)} - {output / FOLDER / name for name in names}:
        path.unlink()
