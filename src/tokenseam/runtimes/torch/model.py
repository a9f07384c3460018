"""Has transformers build a checkpoint's model, on the best device and with no code that was not asked for."""

import inspect
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers.quantizers.auto import AutoHfQuantizer

from tokenseam.checkpoint.adapter import read_adapter
from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.settings import NOT_FOR_TEXT, TOWERS
from tokenseam.checkpoint.weights import weight_paths
from tokenseam.checkpoint.window import WINDOW_NAMES, asked_window, stated_window
from tokenseam.errors import TokenseamError, UnsupportedError, first_line
from tokenseam.patching import patched_environment
from tokenseam.runtimes.torch.adapter import merge_adapter

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# For a model whose config sets no limit, as with Mamba and BLOOM.
DEFAULT_WINDOW = 2048

log = logging.getLogger(__name__)


def choose_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def choose_dtype(dtype: str, device: torch.device) -> str:
    if dtype == "auto":
        return "bfloat16" if _computes_in_bfloat16(device) else "float32"
    if dtype == "int8":
        raise UnsupportedError("only native and openvino quantize to int8")
    if dtype not in DTYPES:
        raise TokenseamError(f"there is no dtype {dtype!r}: use auto, {' or '.join(DTYPES)}")
    return dtype


def read_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    folder = checkpoint.path("config.json").parent
    stated = checkpoint.config("config.json")
    kind = str(stated.get("model_type"))
    has_code = "AutoModelForCausalLM" in (stated.get("auto_map") or ())
    known = kind in transformers.CONFIG_MAPPING
    if trust_remote_code and has_code:
        for file in checkpoint.files:
            if file.endswith(".py"):
                checkpoint.path(file)
    elif not known or not _auto_class(transformers.CONFIG_MAPPING[kind]):
        if has_code:
            raise UnsupportedError(f"{checkpoint.name} brings its own code, which runs only with --trust-remote-code")
        raise UnsupportedError(f"transformers {transformers.__version__} has no causal model of type {kind!r}")
    with _explained(checkpoint):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        quantization = stated.get("quantization_config") or {}
        # transformers would skip a method that it does not know.
        skipped = quantization and not AutoHfQuantizer.supports_quant_method(quantization)  # type: ignore[no-untyped-call]
    if skipped:
        raise UnsupportedError(f"transformers cannot read weights quantized by {quantization['quant_method']!r}")
    if config.is_encoder_decoder:
        raise UnsupportedError(f"{checkpoint.name} is an encoder with a decoder, not a causal model")
    return config


def _auto_class(config_class: Any) -> Any:
    """A wrapper with encoders of images or sound is its text model for as long as it gets only ids."""
    if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if "text_config" in config_class.sub_configs and config_class in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    return None


def read_window(config: Any, max_model_len: int | None) -> int:
    text = config.get_text_config()
    # Only a class that declares RoPE's settings is known to heed them.
    rope = ("rope_parameters", "original_max_position_embeddings") if hasattr(type(text), "rope_parameters") else ()
    trained = stated_window({name: getattr(text, name, None) for name in (*WINDOW_NAMES, *rope)})
    if max_model_len is None and trained is None:
        log.info("The model's config sets no window, so it is %d tokens. max_model_len changes it.", DEFAULT_WINDOW)
    return asked_window(max_model_len, trained) or trained or DEFAULT_WINDOW


class Model:
    def __init__(
        self, checkpoint: Checkpoint, config: Any, dtype: str, device: torch.device, trust_remote_code: bool
    ) -> None:
        adapter = read_adapter(checkpoint)
        weight_paths(checkpoint)
        has_code = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        auto_class = transformers.AutoModelForCausalLM if has_code else _auto_class(type(config))
        with _explained(checkpoint):
            loaded: Any = auto_class.from_pretrained(
                checkpoint.path("config.json").parent,
                config=config,
                dtype=DTYPES[dtype],
                device_map=device,
                # Every model has this one, and it leaves nothing out. A config could name a kernel on the Hub.
                attn_implementation="eager",
                trust_remote_code=trust_remote_code,
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        module, report = loaded
        _check_weights(checkpoint.name, report)
        if not has_code:
            _drop_towers(module)
        if adapter:
            merge_adapter(module, adapter)
        self.name = checkpoint.name
        self.module: Any = module.eval()
        self.device = device
        self.parameters: int = module.num_parameters()
        self.arguments = inspect.signature(module.forward).parameters.keys()
        # These settings make transformers look for kernels in each forward pass, not only as the model loads.
        stated = str(checkpoint.config("config.json"))
        self._seeks_kernels = "quantization_config" in stated or "experts_implementation" in stated

    def run(self, ids: list[int], rows: list[int], **inputs: Any) -> tuple[Tensor, Any]:
        """The logits of the given rows, in float32 and on the device, and the model's whole output."""
        # Not every model copes with no rows at all.
        kept = torch.tensor(rows or [0], device=self.device)
        selects = "logits_to_keep" in self.arguments
        if selects:
            inputs["logits_to_keep"] = kept
        with no_hub_kernels() if self._seeks_kernels else nullcontext():
            output = self.module(input_ids=torch.tensor([ids], device=self.device), return_dict=True, **inputs)
        logits = output.logits[0] if selects else output.logits[0, kept]
        return logits[: len(rows)].float(), output

    def settle_rope(self, window: int) -> None:
        """LongRoPE picks its factors from a batch's last position. Cached keys need one choice, so the window picks."""
        for module in self.module.modules():
            if "longrope" in str(getattr(module, "rope_type", "")):
                _add_position(module, window - 1)


def _drop_towers(model: Any) -> None:
    for parent in (model, model.base_model):
        for name in [name for name, _ in parent.named_children() if TOWERS.search(name)]:
            delattr(parent, name)


def _add_position(rope: Any, position: int) -> None:
    forward = rope.forward

    def padded(states: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        positions = torch.nn.functional.pad(position_ids, (0, 1), value=position)
        return tuple(table[..., :-1, :] for table in forward(states, positions, *args, **kwargs))

    rope.forward = padded


def _computes_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def _check_weights(model: str, report: dict[str, Any]) -> None:
    """transformers fills in what is missing or misshapen with random values."""
    if report["mismatched_keys"]:
        name, stored, implied = min(report["mismatched_keys"])
        raise TokenseamError(
            f"{name} in {model} has shape {list(stored)}, but config.json implies {list(implied)}: "
            "use the config that was saved with these weights"
        )
    if missing := [name for name in report["missing_keys"] if not TOWERS.search(name)]:
        raise TokenseamError(f"the weights of {model} lack {min(missing)}: export or download the model again")
    if unused := [name for name in report["unexpected_keys"] if not NOT_FOR_TEXT.search(name)]:
        log.warning("The config of %s has no use for %d of its tensors, such as %s.", model, len(unused), min(unused))


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back transformers' progress bars, reports and advice. What matters in them is checked and said here."""
    settings: Any = transformers.logging
    verbosity, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if bars:
            settings.enable_progress_bar()


def no_hub_kernels() -> AbstractContextManager[None]:
    """Otherwise transformers downloads code from the Hub and runs it."""
    return patched_environment({"USE_HUB_KERNELS": os.environ.get("USE_HUB_KERNELS", "0")})


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, UnpicklingError) as error:
        raise TokenseamError(
            f"the weights of {checkpoint.name} are damaged, or hold more than tensors ({reason(error)}): "
            "download them again, or use a copy in safetensors"
        ) from error
    except Exception as error:  # A model's code may raise anything.
        raise UnsupportedError(f"transformers cannot load {checkpoint.name} ({reason(error)})") from error


def reason(error: Exception) -> str:
    # A config's validation names the field, and leaves what is wrong with it to its cause.
    cause = error.__cause__ if first_line(error).endswith(":") and error.__cause__ else error
    return f"{type(cause).__name__}: {first_line(cause).partition('. ')[0]}"
