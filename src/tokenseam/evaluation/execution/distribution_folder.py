"""Finds each data set's file of the baseline's distributions: in an output folder, or for one command in the cache."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from tokenseam.checkpoint.cache import cache_folder
from tokenseam.errors import TokenseamError
from tokenseam.evaluation.execution.distributions import DistributionFile, file_size

FOLDER = "distributions"
SUFFIX = ".logits"
MOST_BYTES_UNASKED = 2_000_000_000
_MENTIONED_BYTES = 100_000_000

log = logging.getLogger(__name__)


class DistributionFolder:
    def __init__(self, output: Path | None, closing: ExitStack, is_needed: bool) -> None:
        """Unless they are needed, the distributions are only for a later run, and are kept only if they are small."""
        self.files: dict[str, DistributionFile] = {}
        self.is_complete = False
        """Whether the baseline has run, so that the files are read and no longer written."""
        self._output, self._closing, self._is_needed = output, closing, is_needed
        self._kept: dict[str, tuple[str, int]] = {}
        """The name and the number of documents of each file that outlasts the command, by its data set."""

    def create(
        self, task: str, width: int, vocabulary: bytes, identity: bytes, documents: int, tokens: int
    ) -> DistributionFile | None:
        """None if the distributions are not kept."""
        folder = self._output / FOLDER if self._output else cache_folder()  # The temporary folder is often in memory.
        # Another baseline's file has another name, so that its run spoils none that results.json names.
        path = folder / (hashlib.sha256(identity + task.encode()).hexdigest()[:16] + SUFFIX)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            room = shutil.disk_usage(folder).free + (path.stat().st_size if path.exists() else 0)
            if not self._will_keep(task, tokens, file_size(width, documents, tokens), folder, room):
                return None
            if self._output:
                self._kept[task] = path.name, documents
                file = DistributionFile(self._closing.enter_context(path.open("a+b")), path)
            else:
                file = DistributionFile(self._closing.enter_context(TemporaryFile(dir=folder)), folder)  # noqa: SIM115
        except OSError as error:
            raise TokenseamError(
                f"cannot write the baseline's distributions in {folder} ({error.strerror}): give --output another "
                "folder, or add --no-kl"
            ) from error
        file.begin_writing(width, vocabulary, identity)
        self.files[task] = file
        return file

    def _will_keep(self, task: str, tokens: int, size: int, folder: Path, room: int) -> bool:
        """Decide, and tell the user before anything is written."""
        takes = f"KL divergence needs {size / 1e9:.3g} GB of distributions for the {tokens:,} tokens of {task}"
        if not self._is_needed and size > min(MOST_BYTES_UNASKED, room / 2):
            log.info("%s, so this run keeps none. Add --kl if it is to be the baseline of a later one.", takes)
            return False
        if size > room:
            raise TokenseamError(
                f"{takes}, and {folder} has room for {room / 1e9:.3g} GB: lower --limit, give --output a larger disk, "
                "or add --no-kl"
            )
        if size >= _MENTIONED_BYTES:
            until = "for a later --against" if self._output else "until this command ends"
            log.info("%s. They stay in %s %s. --limit makes them fewer, and --no-kl keeps none.", takes, folder, until)
        return True

    def finish(self) -> dict[str, dict[str, Any]]:
        """End the baseline's run, and describe the files that a later run can use."""
        self.is_complete = True
        return {
            task: {"file": name, "documents": documents, "sha256": self.files[task].digest(documents)}
            for task, (name, documents) in self._kept.items()
        }

    def open_earlier(self, folder: Path, described: Mapping[str, Mapping[str, Any]], tasks: Iterable[str]) -> None:
        way_out = "run the baseline again with --kl and --output, or add --no-kl to compare the scores alone"
        for task in tasks:
            try:
                path, documents = (
                    folder / FOLDER / Path(described[task]["file"]).name,
                    int(described[task]["documents"]),
                )
                self.files[task] = DistributionFile(self._closing.enter_context(path.open("rb")), path)
            except (OSError, LookupError, TypeError, ValueError) as error:
                cause = f" that can be read ({error.strerror})" if isinstance(error, OSError) else ""
                raise TokenseamError(f"{folder} has no distributions of {task}{cause}: {way_out}") from error
            # A later run on other prompts rewrites the file, and leaves results.json as it was if it is killed.
            if self.files[task].digest(documents) != described[task].get("sha256"):
                raise TokenseamError(f"{path} is not of the run that results.json describes: {way_out}")
        self.is_complete = True


def remove_unused(output: Path, described: Mapping[str, Mapping[str, Any]]) -> None:
    """Delete the distributions of the folder's earlier baselines, which are large and which nothing names any more."""
    used = {output / FOLDER / each["file"] for each in described.values()}
    for path in {*(output / FOLDER).glob("[0-9a-f]" * 16 + SUFFIX)} - used:
        path.unlink()
