"""The tokenizer that lm-eval would use: transformers' AutoTokenizer, which rebuilds some pipelines from a class name.

Importing it takes seconds, so another process saves what it builds, once for each set of files.
"""

import hashlib
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec

from tokenseam.checkpoint.cache import cache_folder
from tokenseam.evaluation.saving import save_cached
from tokenseam.text.codec import Codec
from tokenseam.text.formats.tokenizer_json import lm_eval_encoder

_BESIDE = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
_PRINT_PIPELINE = """
import sys
sys.modules["torch"] = None
out, sys.stdout = sys.stdout.buffer, sys.stderr
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], local_files_only=True, trust_remote_code=False)
out.write(tokenizer.backend_tokenizer.to_str().encode())
"""


def auto_encoder(codec: Codec) -> Callable[[str], list[int]] | None:
    """None where transformers is not installed, or cannot load the vocabulary without running the model's code."""
    source, file = codec.files.source, codec.files.vocabulary_file
    if not find_spec("transformers") or file.endswith(".gguf") or file not in source.files:
        return None
    config = source.config("config.json")
    decisive = [version("transformers"), config.get("model_type"), config.get("tokenizer_class")]
    digest = hashlib.sha256(repr(decisive).encode())
    for each in (file, *_BESIDE):
        if each in source.files:
            digest.update(source.path(each).read_bytes())
    path = cache_folder() / "auto-tokenizers" / f"{digest.hexdigest()}.json"
    if path.is_file():
        saved = path.read_text(encoding="utf-8")
    else:
        command = [sys.executable, "-P", "-c", _PRINT_PIPELINE, str(source.path(file).parent)]
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if process.returncode:
            return None
        save_cached(path, saved := process.stdout.decode())
    return lm_eval_encoder(saved, None if codec.bos_token_id is None else codec.files.spelling_of(codec.bos_token_id))
