"""A model on the Hugging Face Hub: one commit's list of files, each downloaded when it is first needed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import (
    ModelInfo,
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    model_info,
    resolve_revision,
    snapshot_download,
)
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # Its __all__ is computed.
from huggingface_hub.utils.tqdm import tqdm

from tokenseam.errors import TokenseamError, first_line

log = logging.getLogger(__name__)


class _Outage(NamedTuple):
    cause: str
    way_out: str


_UNREACHABLE = _Outage("the Hub cannot be reached", "go online once")


def open_hub_model(
    name: str, revision: str | None, is_whole: Callable[[frozenset[str]], bool]
) -> tuple[frozenset[str], Callable[[str], Path], str]:
    """The files, the function that fetches one, and the commit. Where the Hub fails, the cache answers.

    `is_whole` says whether some files are enough to run the model.
    """
    with _explained(name, name, None):
        answer = _ask_hub(name, revision)
    outage, info = (answer, None) if isinstance(answer, _Outage) else (None, answer)
    with _explained(name, name, outage):
        commit = resolve_revision(name, revision=revision, local_files_only=bool(outage)).resolved
        earlier = _earlier_whole_commit(name, commit, is_whole) if outage and revision in (None, "main") else None
        latest, commit = commit, earlier or commit
        files = _list_files(name, commit, info)
    if outage and earlier:
        log.warning(
            "%s, and the weights of %s are not cached for its commit %s, so the last whole snapshot, %s, is used.",
            *(outage.cause, name, latest[:12], earlier[:12]),
        )
    elif outage and not constants.HF_HUB_OFFLINE:
        log.warning("%s, so the cached copy of %s is used.", outage.cause, name)

    def fetch(file: str) -> Path:
        with _explained(name, f"{file} of {name}", outage):
            return Path(hf_hub_download(name, file, revision=commit, local_files_only=bool(outage)))

    return files, fetch, commit


def _ask_hub(name: str, revision: str | None) -> ModelInfo | _Outage:
    """The model's description, or why there is none. `resolve_revision` would hang, or fail at a proxy's refusal."""
    if constants.HF_HUB_OFFLINE:
        return _Outage("HF_HUB_OFFLINE is set", "unset it once")
    try:
        return model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        passing = status == 429 or status >= 500
        way_out = "try again later" if passing else "check the name, set HF_TOKEN if it is private or gated"
        return _Outage(f"the Hub answered {status}", way_out)
    except (httpx.HTTPError, ValueError):  # A network's login page answers, but not in JSON.
        return _UNREACHABLE


def _earlier_whole_commit(name: str, commit: str, is_whole: Callable[[frozenset[str]], bool]) -> str | None:
    """The last one cached in full, if this one is not. Reading only a tokenizer moves a branch on in the cache."""
    cache = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
    if is_whole(_files_in(cache / "snapshots" / commit)):
        return None
    # What another branch points to may be another model, such as an early step of training.
    taken = {(cache / "refs" / ref).read_text(errors="replace").strip() for ref in _files_in(cache / "refs")}
    whole = [each for each in cache.glob("snapshots/*") if each.name not in taken and is_whole(_files_in(each))]
    return max(whole, key=lambda snapshot: snapshot.stat().st_mtime).name if whole else None


def _files_in(folder: Path) -> frozenset[str]:
    return frozenset(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def _list_files(name: str, commit: str, info: ModelInfo | None) -> frozenset[str]:
    """`info` is None where the Hub is of no use."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return frozenset(file.path for file in get_cached_repo_tree(name, revision=commit))
    if info:
        # Only a snapshot download stores the listing. Its bars would stay open, between those of the later files.
        no_bar: Any = partial(tqdm, disable=True)
        with suppress(errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError, JSONDecodeError):
            snapshot_download(name, revision=commit, allow_patterns="config.json", tqdm_class=no_bar)
            return frozenset(file.path for file in get_cached_repo_tree(name, revision=commit))
        # Some mirrors serve a commit's files and not its tree. The model's description lists them too.
        if info.sha == commit and info.siblings:
            return frozenset(file.rfilename for file in info.siblings)
        log.warning("The Hub did not list the files of %s, so only the cached ones are used.", name)
    return _files_in(Path(snapshot_download(name, revision=commit, local_files_only=True)))


@contextmanager
def _explained(name: str, wanted: str, outage: _Outage | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise TokenseamError(f"{name} is gated: accept its terms on its Hub page, then set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise TokenseamError(f"{name} has no such revision: give one of its branches, tags or commits") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise TokenseamError(
            f"'{name}' is neither a folder nor a model on the Hub: check the name, or set HF_TOKEN if it is private"
        ) from error
    except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError) as error:
        cause, way_out = outage or _UNREACHABLE
        raise TokenseamError(
            f"{wanted} is not in the cache, and {cause}: {way_out}, or give the model's folder"
        ) from error
    except errors.HfHubHTTPError as error:
        raise TokenseamError(
            f"the Hub answered {error.response.status_code} for {wanted}: set HF_TOKEN if it is gated, or try again"
        ) from error
    except (OSError, httpx.HTTPError) as error:
        raise TokenseamError(f"cannot download {wanted} ({first_line(error)}): try again") from error
