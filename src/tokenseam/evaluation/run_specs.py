"""Turns a command's models, backends and dtypes into a checked list of runs, of which the first is the baseline."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.lora import open_model
from tokenseam.checkpoint.weights import has_weights
from tokenseam.defaults import read_defaults
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.evaluation.execution.request_runner import check_pair_encoding
from tokenseam.model_options import LOCAL_ONLY, REMOTE_ONLY, ModelOptions, is_url
from tokenseam.patching import patched_log_level
from tokenseam.pipeline import load_codec
from tokenseam.runtimes.backends import BACKENDS, WEIGHTS, backends_for, backends_named
from tokenseam.runtimes.loading import choose_format, formats_in


@dataclass(frozen=True)
class RunSpec:
    """One model, run in one way."""

    options: ModelOptions
    pair_encoding: str = "joint"
    is_against: bool = False
    """Whether --against names it."""

    @property
    def is_remote(self) -> bool:
        return is_url(self.options.backend)

    @contextmanager
    def with_against_flags(self) -> Iterator[None]:
        """Make an error from the baseline suggest --against-backend and --against-dtype, its own flags."""
        try:
            yield
        except TokenseamError as error:
            if not self.is_against:
                raise
            raise TokenseamError(re.sub(r"(?<= )--(backend|dtype) ", r"--against-\1 ", str(error))) from error


def expand_specs(
    models: Sequence[str],
    options: Mapping[str, Any],
    backends: Sequence[str],
    dtypes: Sequence[str],
    pair_encodings: Sequence[str],
    against: Mapping[str, Any],
) -> list[RunSpec]:
    """A run for every combination. `against` holds a baseline's model, revision, backend and dtype, each or None."""
    backends, dtypes, pair_encodings = backends or ["auto"], dtypes or ["auto"], pair_encodings or ["joint"]
    for name in pair_encodings:
        check_pair_encoding(name)
    if len(models) > 1 and any(map(is_url, backends)):
        raise TokenseamError("a server holds one model, so it cannot run several: name one MODEL")
    chosen = [
        ({**options, "model": model, "backend": backend, "dtype": dtype}, pair_encoding)
        for model, backend in product(models, backends)
        for dtype, pair_encoding in product(dtypes[:1] if is_url(backend) else dtypes, pair_encodings)
    ]
    if given := {name: value for name, value in against.items() if value is not None}:
        if "model" not in given:
            raise TokenseamError(f"--against-{next(iter(given))} describes another model: name it with --against")
        # The baseline takes the first backend, with two exceptions. A server holds only the model that is being
        # compared. And a backend for exports alone cannot run the source that an export is usually compared with.
        only_exports = backends_named(backends[0]) and not backends_for(WEIGHTS, backends[0])
        backend = "auto" if is_url(backends[0]) or only_exports else backends[0]
        own = {"revision": None, "base": None, "backend": backend, "dtype": dtypes[0]}
        chosen.insert(0, ({**options, **own, **given}, "joint"))
    kinds = {is_url(each["backend"]) for each, _ in chosen}
    if kinds == {True} and len(dtypes) > 1:
        raise TokenseamError("dtype cannot work with a remote backend, where it is the server's to set: leave it out")
    if len(kinds) > 1:
        # Local and remote runs are mixed, so each drops the options that only the other kind takes.
        for each, _ in chosen:
            each |= LOCAL_ONLY if is_url(each["backend"]) else REMOTE_ONLY
    return [
        RunSpec(ModelOptions(**each), encoding, is_against=bool(given) and not at)
        for at, (each, encoding) in enumerate(chosen)
    ]


def check_models(specs: Sequence[RunSpec], as_chats: bool) -> None:
    """Find faults in the models' configs now, since a model's turn to load may come hours later.

    No weights are read or fetched. A model that runs alone is only looked for, since it is about to load.
    """
    for spec in specs:
        checkpoint = open_model(spec.options.model, spec.options.revision, spec.options.base)
        if len(specs) > 1:
            # Loading the model gives its warnings again.
            with patched_log_level("tokenseam", logging.ERROR), spec.with_against_flags():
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
