"""What a LoRA adapter does to its base's weights. The merged model computes what PEFT's unmerged one does."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.lora import ADAPTER_CONFIG
from tokenseam.checkpoint.settings import number
from tokenseam.checkpoint.weights import Weights, as_float32, weight_paths
from tokenseam.errors import TokenseamError

HEAD = "lm_head"

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# These variants are not a sum of the base's weights and a low-rank product.
_MUST_BE_OFF = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
# The others, such as PiSSA and LoftQ, change the base as well, and the adapter holds only its own share.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
# A model's files, its modules and its adapters put different wrappers around the same names.
_WRAPPERS = re.compile(r"^((base_model|model|transformer|language_model)\.)+|\.(base_layer|modules_to_save)")


class LowRankUpdate(NamedTuple):
    """The adapted matrix is the base's plus up @ down, and with DoRA each row of that is multiplied by its gain."""

    down: NDArray[np.float32]
    up: NDArray[np.float32]
    gains: NDArray[np.float32] | None

    def merged_into(self, matrix: NDArray[Any]) -> NDArray[np.float32]:
        merged = as_float32(matrix)
        merged += self.up @ self.down
        if self.gains is not None:
            merged *= self.gains[:, np.newaxis]
        return merged


class Adapter:
    """Tensors are named as in the base's files or modules."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self._config = checkpoint.config(ADAPTER_CONFIG)
        _check_variant(self.name, self._config)
        self.weights = Weights(self.name, weight_paths(checkpoint, _FILES))
        self._whole: dict[str, str] = {}
        self._factors: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self.weights.names:
            if match := _FACTOR.fullmatch(name):
                self._factors[_plain(match[1]) + ".weight"][match[2]] = name
            elif ".original_module." not in name:  # The untrained twin of a module that was trained whole.
                self._whole[_plain(name)] = name
        self._unused = {*self._whole, *self._factors}
        if any({"embedding_A", "magnitude_vector"} <= kinds.keys() for kinds in self._factors.values()):
            raise _unsupported(self.name, "DoRA on an embedding")
        if not self._unused:
            raise TokenseamError(f"the adapter {self.name} holds no tensors: save it again")

    @property
    def vocab_size(self) -> int | None:
        """Where the adapter brings a head of its own, as it does when tokens were added."""
        name = self._whole.get(f"{HEAD}.weight")
        return len(self.weights.tensor(name)) if name else None

    def changes(self, name: str) -> bool:
        return _plain(name) in self._whole or _plain(name) in self._factors

    def replacement(self, name: str, *shape: int) -> NDArray[Any] | None:
        """The tensor, if it was trained or saved whole."""
        stored = self._whole.get(_plain(name))
        return self.weights.tensor(stored, *shape) if stored else None

    def merge(self, name: str, matrix: NDArray[Any], rows: slice | NDArray[np.intp], height: int) -> NDArray[Any]:
        """`matrix` is these rows of [height, inputs]. It comes back in float32 if the adapter changes it."""
        update = self.update(name, matrix, rows, height)
        return update.merged_into(matrix) if update else matrix

    def update(
        self, name: str, matrix: NDArray[Any], rows: slice | NDArray[np.intp], height: int
    ) -> LowRankUpdate | None:
        """What `merge` would add."""
        stored = self._factors.get(_plain(name))
        if not stored:
            return None
        factors = {kind: as_float32(self.weights.tensor(tensor)) for kind, tensor in stored.items()}
        if factors.keys() == {"embedding_A", "embedding_B"}:
            factors = {"A": factors["embedding_B"].T, "B": factors["embedding_A"].T}
        magnitudes = factors.pop("magnitude_vector", None)
        rank = len(factors["A"]) if "A" in factors else 0
        shapes = {kind: factor.shape for kind, factor in factors.items()}
        if shapes != {"A": (rank, matrix.shape[1]), "B": (height, rank)}:
            raise self._misfit(f"its factors for {name} are {shapes}, and the base's is {(height, matrix.shape[1])}")
        update = LowRankUpdate(factors["A"], factors["B"][rows] * self._scale(min(stored.values()), rank), None)
        if magnitudes is None:
            return update
        return update._replace(gains=magnitudes.ravel()[rows] / np.linalg.norm(update.merged_into(matrix), axis=1))

    def mark_used(self, name: str) -> None:
        self._unused.discard(_plain(name))

    def check_all_used(self, spare: re.Pattern[str] | None = None) -> None:
        if unused := [name for name in self._unused if not (spare and spare.search(name))]:
            raise self._misfit(f"it changes {min(unused)}, which the base lacks")

    def _scale(self, tensor: str, rank: int) -> np.float32:
        module = tensor.removeprefix("base_model.model.").rpartition(".lora_")[0]
        try:
            patterns = (self._config.get("alpha_pattern") or {}).items()
            own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
            alpha = number({"lora_alpha": next(own, self._config.get("lora_alpha"))}, "lora_alpha", 8)
        except (AttributeError, re.error, TokenseamError) as error:
            raise TokenseamError(
                f"{ADAPTER_CONFIG} of {self.name} has a wrong lora_alpha or alpha_pattern ({error}): restore the file"
            ) from error
        return np.float32(alpha / (rank**0.5 if self._config.get("use_rslora") else rank))

    def _misfit(self, how: str) -> TokenseamError:
        base = self._config.get("base_model_name_or_path")
        return TokenseamError(
            f"the adapter {self.name} does not fit {base}: {how}. Name its own base in {ADAPTER_CONFIG}"
        )


def read_adapter(checkpoint: Checkpoint) -> Adapter | None:
    return Adapter(checkpoint) if ADAPTER_CONFIG in checkpoint.files else None


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _check_variant(name: str, config: dict[str, Any]) -> None:
    unsupported = [setting for setting in _MUST_BE_OFF if config.get(setting)]
    if config.get("init_lora_weights") not in _PLAIN_STARTS:
        unsupported.append(f"init_lora_weights {config['init_lora_weights']!r}")
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        unsupported.insert(0, f"peft_type {config['peft_type']!r}")
    if unsupported:
        raise _unsupported(name, unsupported[0])


def _unsupported(name: str, feature: str) -> TokenseamError:
    return TokenseamError(
        f"the adapter {name} has {feature}, which is not supported: "
        "merge it with PEFT's merge_and_unload, and save that model to a new folder"
    )
