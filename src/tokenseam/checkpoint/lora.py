"""A LoRA adapter's folder, as PEFT saves it: finds its base, and lays the adapter's files over the base's."""

import os
import re

from tokenseam.checkpoint.files import Checkpoint, find_checkpoint
from tokenseam.checkpoint.quantized import is_readable
from tokenseam.errors import TokenseamError

ADAPTER_CONFIG = "adapter_config.json"
_BASE_WEIGHTS = re.compile(r"(model|pytorch_model)[^/]*\.(safetensors|bin)(\.index\.json)?")


def open_model(
    model: str | os.PathLike[str], revision: str | None = None, base: str | os.PathLike[str] | None = None
) -> Checkpoint:
    """Like `find_checkpoint`, and an adapter comes with its base: the given one, or else the one that it names."""
    adapter = find_checkpoint(model, revision)
    if ADAPTER_CONFIG not in adapter.files:
        if base is not None:
            raise TokenseamError(f"{adapter.name} is no LoRA adapter, so it takes no base: leave --base out")
        return adapter
    if any(map(_BASE_WEIGHTS.fullmatch, adapter.files)):
        raise TokenseamError(
            f"{adapter.name} holds both an adapter and whole weights, which may have it merged in already: "
            "move one of them to another folder"
        )
    found = _find_base(adapter, base)
    # Trainers save a config that describes how they loaded the base, such as in 4 bits, and not its files.
    own = frozenset(file for file in adapter.files if file != "config.json" and not file.endswith(".py"))
    inherited = found.files
    if "tokenizer_config.json" in own:
        # A tokenizer is taken whole, or the base's template could outrank the one that the adapter was trained with.
        inherited = frozenset(file for file in inherited if not _describes_text(file))
    return Checkpoint(
        adapter.name, own | inherited, lambda file: (adapter if file in own else found).locate(file), adapter.commit
    )


def check_base_is_whole(adapter: Checkpoint) -> None:
    if not is_readable(adapter.config("config.json")):
        raise TokenseamError(
            f"the base of the adapter {adapter.name} is quantized, so they cannot be merged: "
            "name its 16-bit original with --base"
        )


def _find_base(adapter: Checkpoint, given: str | os.PathLike[str] | None) -> Checkpoint:
    config, way_out = adapter.config(ADAPTER_CONFIG), "name the base's folder or Hub id with --base"
    name, revision = given, None
    if name is None:
        name, revision = config.get("base_model_name_or_path"), config.get("revision")
        if not name or not isinstance(name, str):
            raise TokenseamError(f"the adapter {adapter.name} names no base model: {way_out}")
    try:
        base = find_checkpoint(name, str(revision) if revision else None)
    except TokenseamError as error:
        raise TokenseamError(f"the base of the adapter {adapter.name} cannot be opened ({error}): {way_out}") from error
    if ADAPTER_CONFIG in base.files or "config.json" not in base.files:
        raise TokenseamError(f"{name}, the base of {adapter.name}, is not a model in transformers' layout: {way_out}")
    return base


def _describes_text(file: str) -> bool:
    is_model = file in ("config.json", "generation_config.json") or file.endswith((".py", ".safetensors"))
    return not is_model and not _BASE_WEIGHTS.fullmatch(file)
