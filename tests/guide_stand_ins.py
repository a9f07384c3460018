"""Writes stand-ins for the files that the guides make with TRL and llama.cpp, into the current folder."""

import json
from functools import partial
from pathlib import Path

import numpy as np
from byte_model import write_byte_model
from gguf_models import stored_as, write_gguf_model
from safetensors.numpy import save_file


def write_adapter(folder):
    """A random LoRA on one matrix of SmolLM2-135M."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    config["base_model_name_or_path"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    (folder / "adapter_config.json").write_text(json.dumps(config))
    down, up = np.random.default_rng(0).normal(0, 0.02, (2, 2, 576)).astype(np.float32)
    matrix = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{matrix}.lora_A.weight": down, f"{matrix}.lora_B.weight": up.T.copy()}
    save_file(tensors, folder / "adapter_model.safetensors")


def quantized(kind, tensors):
    return {name: stored_as(tensor, kind) if tensor.ndim == 2 else tensor for name, tensor in tensors.items()}


if __name__ == "__main__":
    write_adapter(Path("tuned"))
    # A folder is found before the Hub's model of the same name.
    source = write_byte_model(Path("HuggingFaceTB/SmolLM2-360M-Instruct"))
    # The gguf package cannot round to Q4_K, and a random model passes the guide's gate only in 8 bits.
    for file, kind in {"q8_0.gguf": "Q8_0", "q4_k_m.gguf": "Q8_0", "q4_0.gguf": "Q4_0"}.items():
        write_gguf_model(source, Path(file), edit=partial(quantized, kind))
