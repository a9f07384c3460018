"""What a GGUF file says about its tokenizer."""

import re
import struct
from typing import Any

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.errors import TokenseamError, first_line

# Only the first shard holds metadata, and a projector is not a language model.
_NOT_A_MODEL = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$|(^|/)mmproj")


def gguf_files(checkpoint: Checkpoint) -> list[str]:
    return sorted(file for file in checkpoint.files if file.endswith(".gguf") and not _NOT_A_MODEL.search(file))


def own_gguf_file(checkpoint: Checkpoint) -> str | None:
    """The GGUF file that speaks for the model. One that is offered beside other weights is not worth a download."""
    files = gguf_files(checkpoint)
    is_spare = checkpoint.commit is not None and any(file.endswith(".safetensors") for file in checkpoint.files)
    return files[0] if len(files) == 1 and not is_spare else None


def read_gguf_metadata(checkpoint: Checkpoint, file: str) -> dict[str, Any]:
    """The values under `tokenizer.`, without that prefix. Merges and scores, which only tokenizing needs, are left."""
    from tokenseam.checkpoint.gguf_reader import QuickReader

    path = checkpoint.path(file)
    try:
        return {
            key.removeprefix("tokenizer."): field.contents()
            for key, field in QuickReader(path).fields.items()
            if key.startswith("tokenizer.") and not key.endswith((".merges", ".scores"))
        }
    except (OSError, ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        raise TokenseamError(f"{path} is not a whole GGUF file ({first_line(error)}): download it again") from error
