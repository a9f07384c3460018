"""A model on the Hugging Face Hub: one commit's list of files, each downloaded when it is first needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, hf_hub_download, resolve_revision, snapshot_download
from huggingface_hub.utils import httpx

from tokenseam.errors import TokenseamError, first_line


def open_hub_model(name: str, revision: str | None) -> tuple[frozenset[str], Callable[[str], Path], str]:
    """The files, the function that fetches one, and the commit. With no network, the cache answers."""
    with _explained(name):
        commit = resolve_revision(name, revision=revision).resolved
        files = _list_files(name, commit)

    def fetch(file: str) -> Path:
        with _explained(name):
            return Path(hf_hub_download(name, file, revision=commit))

    return files, fetch, commit


def _list_files(name: str, commit: str) -> frozenset[str]:
    try:
        return frozenset(file.path for file in get_cached_repo_tree(name, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        # Only a snapshot download stores the listing.
        snapshot = Path(snapshot_download(name, revision=commit, allow_patterns="config.json"))
    try:
        return frozenset(file.path for file in get_cached_repo_tree(name, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        # Offline, with a cache that another program filled file by file.
        return frozenset(file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())


@contextmanager
def _explained(name: str) -> Iterator[None]:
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
        raise TokenseamError(
            f"{name} is not in the cache and the Hub cannot be reached: go online once, or give the model's folder"
        ) from error
    except errors.HfHubHTTPError as error:
        raise TokenseamError(
            f"'{name}' is not a folder, and the Hub answered {error.response.status_code} for it: "
            "check the name, or set HF_TOKEN if it is private or gated"
        ) from error
    except (OSError, httpx.HTTPError) as error:
        raise TokenseamError(f"cannot download {name} ({first_line(error)}): try again") from error
