"""The GGUF files of a model on the Hub, of which only the headers are downloaded."""

import atexit
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

from huggingface_hub import HfFileSystem, try_to_load_from_cache
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # Its __all__ is computed.

from tokenseam.checkpoint.files import Checkpoint, split_hub_name
from tokenseam.checkpoint.gguf_header import fetch_header
from tokenseam.checkpoint.gguf_names import is_gguf
from tokenseam.errors import TokenseamError, first_line


def with_headers_only(checkpoint: Checkpoint) -> Checkpoint:
    """For reading vocabularies: a GGUF file that is not in the cache comes with a hole where its weights would be."""
    repository, commit = split_hub_name(checkpoint.name)[0], checkpoint.commit

    @cache
    def locate(file: str) -> Path:
        if not is_gguf(file):
            return checkpoint.locate(file)
        if isinstance(cached := try_to_load_from_cache(repository, file, revision=commit), str):
            return Path(cached)
        folder = Path(mkdtemp())
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        path = folder / Path(file).name
        try:
            with HfFileSystem().open(f"{repository}@{commit}/{file}", "rb", cache_type="none") as remote:
                path.write_bytes(fetch_header(remote.read, f"{file} of {repository}"))
                # llama.cpp holds each tensor against the file's length, even where it loads none.
                with path.open("r+b") as copy:
                    copy.truncate(remote.size)
        except (OSError, httpx.HTTPError) as error:
            raise TokenseamError(
                f"cannot fetch the header of {file} of {repository} ({first_line(error)}): "
                "try again, set HF_TOKEN if it is gated, or download the file and name that"
            ) from error
        return path

    return replace(checkpoint, locate=locate)
