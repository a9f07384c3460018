"""Runs llama.cpp's own converter on folders that `gguf_cases` saved, and leaves converted.gguf in each.

    python tests/llama_cpp_converter.py LLAMA_CPP_SOURCE FOLDER...

It needs a process of its own, since the converter brings another version of the `gguf` package.
"""

import json
import sys
from pathlib import Path

_LETTERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}


def as_published(config):
    """transformers now saves two families with other keys than the converter knows from their published models."""
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = [kind.replace("full_", "") for kind in config["layer_types"]]
    if config["model_type"] == "nemotron_h":
        config["hybrid_override_pattern"] = pattern = "".join(map(_LETTERS.get, config.pop("layers_block_type")))
        config["num_hidden_layers"] = len(pattern)
        if "E" not in pattern:
            del config["num_experts_per_tok"], config["n_routed_experts"]
    return config


def convert(folder):
    from conversion import get_model_class
    from conversion.base import gguf

    config = as_published(json.loads((folder / "config.json").read_text()))
    kind = get_model_class(config["architectures"][0])
    kind.no_mtp = True
    model = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "converted.gguf", eager=True, hparams=config)
    # The converter knows tokenizers by their hashes, and this one is not among them.
    inner, size = getattr(model, "impl", model), config["vocab_size"]
    inner.set_vocab = lambda: (inner.gguf_writer.add_tokenizer_model("none"), inner.gguf_writer.add_vocab_size(size))
    model.write()


if __name__ == "__main__":
    source, *folders = map(Path, sys.argv[1:])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for folder in folders:
        convert(folder)
