"""Finds what is wrong with a model's small files before any work, since its turn to load may come hours later."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.lora import open_model
from tokenseam.checkpoint.weights import has_weights
from tokenseam.defaults import read_defaults
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.evaluation.run_specs import RunSpec
from tokenseam.pipeline import load_codec
from tokenseam.runtimes.backends import BACKENDS, WEIGHTS, backends_for
from tokenseam.runtimes.loading import choose_format, formats_in


def check_models(specs: Sequence[RunSpec], as_chats: bool) -> None:
    """No weights are read or fetched. A model that runs alone is only looked for, since it is about to load."""
    for spec in specs:
        checkpoint = open_model(spec.options.model, spec.options.revision)
        if len(specs) > 1:
            with _without_notices(), spec.with_against_flags():
                _check_files(checkpoint, spec, as_chats)


def _check_files(checkpoint: Checkpoint, spec: RunSpec, as_chats: bool) -> None:
    backend = spec.options.backend
    if not spec.is_remote:
        choose_format(checkpoint, backend)
        if not formats_in(checkpoint):
            raise TokenseamError(f"{checkpoint.name} has no weights that run here: name a complete model")
    codec = load_codec(checkpoint, spec.options)
    if as_chats:
        codec.encode_chat([{"role": "user", "content": "Hi"}])
    read_defaults(checkpoint)
    for name in backends_for(WEIGHTS, backend) if has_weights(checkpoint) else ():
        with suppress(UnsupportedError):  # Another backend may run it.
            BACKENDS[name].check_config(checkpoint, spec.options.max_model_len)


@contextmanager
def _without_notices() -> Iterator[None]:
    """Loading the model gives them again."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
