"""Compares the ids with those of other engines' tokenizers, where these are installed."""

import importlib
import logging
from functools import lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import TEXTS
from tokenseam.audit.differences import Encoder, encoding_difference
from tokenseam.audit.fixing import copy_text_files
from tokenseam.audit.probes import Finding, Findings, Repair, Skip, probe
from tokenseam.checkpoint.rt_info import TOKENIZER_XML
from tokenseam.errors import first_line
from tokenseam.patching import patched_log_level

_CLASS, _PLAIN = "tokenizer_class", "PreTrainedTokenizerFast"


@lru_cache(1)
def load_auto_tokenizer(model: CheckedModel) -> Any:
    if model.is_gguf:
        raise Skip("AutoTokenizer is not compared with a GGUF file")
    if not find_spec("transformers"):
        raise Skip("transformers is not installed")
    if model.files.config.options.get("auto_map"):
        raise Skip("the tokenizer is the model's own code, which check never runs")
    # A copy of only these files leaves transformers nothing to download and no code to run.
    with TemporaryDirectory() as folder:
        copy_text_files(model.files, Path(folder))
        try:
            transformers: Any = importlib.import_module("transformers")
            # Its log is silenced because it quotes the configs, which may hold a terminal's control sequences.
            with patched_log_level("transformers", logging.CRITICAL):
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise Skip(f"transformers cannot load the tokenizer ({first_line(error)[:200]})") from error
    if len(tokenizer) < len(model.codec.table.token_bytes) / 2:
        raise Skip(f"transformers does not read {model.files.vocabulary_file}")
    return tokenizer


@probe("tokenizer-mismatch", "AutoTokenizer")
def auto_tokenizer(model: CheckedModel) -> Findings:
    if model.is_gguf:
        return
    tokenizer = load_auto_tokenizer(model)
    # This class runs tokenizer.json as it is, where a model's own class builds parts of it anew.
    can_mend = model.files.vocabulary_file == "tokenizer.json" and model.files.config.options.get(_CLASS) != _PLAIN
    yield from _compared(
        model,
        tokenizer.encode,
        f"AutoTokenizer of transformers {version('transformers')}",
        "vLLM, lm-eval and most training code",
        f'Set {_CLASS} to "{_PLAIN}" in tokenizer_config.json.' if can_mend else "Send ids in place of text.",
        (lambda repaired: repaired.tokenizer_config.update({_CLASS: _PLAIN})) if can_mend else None,
    )


@probe("tokenizer-mismatch", TOKENIZER_XML)
def exported_tokenizer(model: CheckedModel) -> Findings:
    if TOKENIZER_XML not in model.files.model.files:
        return
    if not find_spec("openvino_tokenizers"):
        raise Skip("openvino-tokenizers is not installed")
    graph, _ = (model.files.model.path(file) for file in (TOKENIZER_XML, TOKENIZER_XML.replace(".xml", ".bin")))
    try:
        importlib.import_module("tokenseam.runtimes.openvino")  # It imports OpenVINO with telemetry off.
        importlib.import_module("openvino_tokenizers")  # This registers the tokenizer's operations.
        compiled = importlib.import_module("openvino").Core().compile_model(graph, "CPU")
    except Exception as error:
        raise Skip(f"OpenVINO cannot load it ({first_line(error)[:200]})") from error
    yield from _compared(
        model,
        lambda text: compiled([text])["input_ids"][0].tolist(),
        TOKENIZER_XML,
        "OpenVINO GenAI",
        "Give the pipeline ids in place of text, or convert the tokenizer again from one that agrees with the file.",
    )


def _compared(
    model: CheckedModel, encode: Encoder, name: str, users: str, fix: str, repair: Repair | None = None
) -> Findings:
    if evidence := encoding_difference(model, model.codec.encode, encode, TEXTS):
        message = f"{name} gives other ids than {model.files.vocabulary_file} does. These are the ids in {users}."
        yield Finding("warning", message, evidence, fix, repair)
