"""What a LoRA adapter does to its base's weights. The merged model computes what PEFT's unmerged one does."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_types import value_shape
from tokenseam.checkpoint.lora import ADAPTER_CONFIG
from tokenseam.checkpoint.quantized import Rows
from tokenseam.checkpoint.settings import NOT_FOR_TEXT, number
from tokenseam.checkpoint.weights import Weights, as_float32, weight_paths
from tokenseam.errors import TokenseamError

HEAD = "lm_head"

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# These variants are not a sum of the base's weights and a low-rank product.
_MUST_BE_OFF = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("use_bdlora", "use_qalora"),
)
# The others, such as PiSSA and LoftQ, change the base as well, and the adapter holds only its own share.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
_TOKEN_ROWS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta(\.default)?")
# The untrained twins of what was trained whole.
_UNTRAINED = re.compile(r"\.(original_module|trainable_tokens_original)\.")
# A model's files, its modules and its adapters put different wrappers around the same names.
_WRAPPERS = re.compile(
    r"^((base_model|model|transformer|backbone|language_model)\.)+|\.(base_layer|modules_to_save|token_adapter|weight$)"
)
# The tensors that hold all experts' matrices, in the order of their module.
_EXPERT_TENSORS = ("gate_up_proj", "up_proj", "down_proj")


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
        self._token_rows: dict[str, str] = {}
        self._targets: dict[str, str] = {}
        for name in self.weights.names:
            if match := _FACTOR.fullmatch(name):
                target = self._target(match[1])
                self._factors[_plain(target)][match[2]], self._targets[_plain(target)] = name, target
            elif match := _TOKEN_ROWS.fullmatch(name):
                self._token_rows[_plain(match[1])] = name
            elif not _UNTRAINED.search(name):
                self._whole[_plain(name)] = name
        self._unused = {*self._whole, *self._factors, *self._token_rows}
        if any({"embedding_A", "magnitude_vector"} <= kinds.keys() for kinds in self._factors.values()):
            raise _unsupported(self.name, "DoRA on an embedding")
        if not self._unused:
            raise TokenseamError(f"the adapter {self.name} holds no tensors: save it again")

    @property
    def vocab_size(self) -> int | None:
        """Where the adapter brings a head of its own, as it does when tokens were added."""
        name = self._whole.get(HEAD)
        return len(self.weights.tensor(name)) if name else None

    def changes(self, name: str) -> bool:
        return any(_plain(name) in each for each in (self._whole, self._factors, self._token_rows))

    def replacement(self, name: str, *shape: int) -> NDArray[Any] | None:
        """The tensor, if it was trained or saved whole."""
        stored = self._whole.get(_plain(name))
        return self.weights.tensor(stored, *shape) if stored else None

    def with_token_rows(self, name: str, matrix: NDArray[Any]) -> NDArray[Any]:
        """An embedding or a head. It comes back in float32 if the adapter has trained some of its tokens."""
        if not (stored := self._token_rows.get(_plain(name))):
            return matrix
        indices: Any = self._config.get("trainable_token_indices")
        if isinstance(indices, dict):
            module = stored.partition(".token_adapter.")[0]
            indices = next((each for end, each in indices.items() if module.endswith(end)), None)
        rows = as_float32(self.weights.tensor(stored))
        if not isinstance(indices, list) or not all(type(each) is int and 0 <= each < len(matrix) for each in indices):
            raise self._misfit(
                f"its trainable_token_indices are not all among the {len(matrix)} rows of {name}",
                "If it adds tokens, save it again with save_embedding_layers=True, which keeps the resized table",
            )
        if rows.shape != (len(indices), matrix.shape[1]):
            raise self._misfit(f"its tokens for {name} are {rows.shape}, and not {(len(indices), matrix.shape[1])}")
        matrix = as_float32(matrix)
        matrix[indices] = rows
        return matrix

    def tie_token_rows(self, embedding: str) -> None:
        """PEFT gives a tied head the embedding's trained tokens, unless it has some of its own."""
        if stored := self._token_rows.get(_plain(embedding)):
            self._token_rows.setdefault(HEAD, stored)

    def update(
        self, name: str, matrix: NDArray[Any], rows: Rows, height: int, expert: int = 0, experts: int = 1
    ) -> LowRankUpdate | None:
        """The update of `matrix`, which is these rows of [height, inputs], and one expert's if the tensor has many."""
        stored = self._factors.get(_plain(name))
        if not stored:
            return None
        factors = {kind: self.weights.tensor(tensor) for kind, tensor in stored.items()}
        if factors.keys() == {"embedding_A", "embedding_B"}:
            factors = {"A": factors["embedding_B"].T, "B": factors["embedding_A"].T}
        magnitudes = factors.pop("magnitude_vector", None)
        rank, width = len(factors.get("A", ())) // experts, value_shape(matrix)[1]
        shapes = {kind: factor.shape for kind, factor in factors.items()}
        if not rank or shapes != {"A": (experts * rank, width), "B": (height, experts * rank)}:
            raise self._misfit(f"its factors for {name} are {shapes}, and the base's is {(height, width)}")
        # The experts' rows of A follow one another, and their columns of B take turns.
        down, up = factors["A"][expert * rank : (expert + 1) * rank], factors["B"][rows, expert::experts]
        update = LowRankUpdate(as_float32(down), as_float32(up) * self._scale(self._targets[_plain(name)], rank), None)
        if magnitudes is None:
            return update
        lengths = np.linalg.norm(update.merged_into(matrix), axis=1)
        return update._replace(gains=as_float32(magnitudes).ravel()[rows] / lengths)

    def mark_used(self, name: str) -> None:
        self._unused.discard(_plain(name))

    def check_all_used(self) -> None:
        if unused := [name for name in self._unused if not NOT_FOR_TEXT.search(name)]:
            raise self._misfit(f"it changes {min(unused)}, which the base lacks")

    def _target(self, wrapper: str) -> str:
        """The module, or with `target_parameters` the tensor, that the factors stored under this name change.

        PEFT does not name the tensor. It wraps the module once for each, so the last one has the outermost wrapper.
        """
        module, depth = re.subn(r"\.base_layer", "", wrapper.removeprefix("base_model.model."))
        ends = tuple(f".{each}" for each in self._config.get("target_parameters") or ())
        own = _EXPERT_TENSORS if module.endswith(".experts") else ("weight",)
        tensors = [name for each in own if f".{(name := f'{module}.{each}')}".endswith(ends)]
        return tensors[-1 - depth] if depth < len(tensors) else module

    def _scale(self, target: str, rank: int) -> np.float32:
        try:
            patterns = (self._config.get("alpha_pattern") or {}).items()
            own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", target))
            alpha = number({"lora_alpha": next(own, self._config.get("lora_alpha"))}, "lora_alpha", 8)
        except (AttributeError, re.error, TokenseamError) as error:
            raise TokenseamError(
                f"{ADAPTER_CONFIG} of {self.name} has a wrong lora_alpha or alpha_pattern ({error}): restore the file"
            ) from error
        return np.float32(alpha / (rank**0.5 if self._config.get("use_rslora") else rank))

    def _misfit(self, how: str, way_out: str = "Name its own base with --base") -> TokenseamError:
        return TokenseamError(f"the adapter {self.name} does not fit the base: {how}. {way_out}")


def read_adapter(checkpoint: Checkpoint) -> Adapter | None:
    return Adapter(checkpoint) if ADAPTER_CONFIG in checkpoint.files else None


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _check_variant(name: str, config: dict[str, Any]) -> None:
    unsupported = [setting for setting in _MUST_BE_OFF if config.get(setting)]
    if not isinstance(config.get("target_parameters") or [], list):
        unsupported.append("target_parameters other than a list")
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
