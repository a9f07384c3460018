"""What all routes share: the model, its names, the engine's thread and the limit on open sequences."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tokenseam.pipeline import Pipeline
from tokenseam.server.errors import ApiError
from tokenseam.server.limits import MAX_OPEN_SEQUENCES, MAX_SEQUENCES_PER_REQUEST
from tokenseam.server.metrics import Metrics
from tokenseam.server.worker import EngineThread


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_names: Sequence[str] = ()
    """What requests may call the model. By default, the name that it was loaded by."""
    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    max_open_sequences: int = MAX_OPEN_SEQUENCES
    max_output_tokens: int | None = None
    """No output is longer, whatever its request asks for."""
    default_penalties: Mapping[str, float] = field(default_factory=dict)
    """presence_penalty and frequency_penalty, for requests that do not set them."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Variables of the chat template, for requests that do not set them."""


class Service:
    def __init__(self, pipeline: Pipeline, settings: ServerSettings) -> None:
        self.pipeline, self.settings = pipeline, settings
        self.names = list(settings.model_names) or [pipeline.name]
        self.worker = EngineThread(pipeline.engine)
        self.metrics = Metrics()

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            message = f"the model {asked!r} is not served here: ask for {self.names[0]!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return asked or self.names[0]

    @contextmanager
    def admitted(self, sequences: int = 1) -> Iterator[None]:
        """Hold a place in the queue, or refuse before any work is done."""
        if sequences > MAX_SEQUENCES_PER_REQUEST:
            raise ApiError(
                f"the prompts times their outputs make {sequences} sequences, and a request may have "
                f"{MAX_SEQUENCES_PER_REQUEST}: split it"
            )
        if self.metrics.open_sequences + sequences > (most := self.settings.max_open_sequences):
            message = f"the queue of {most} sequences is full: send the request again later"
            raise ApiError(message, status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self.metrics.open_sequences += sequences
        try:
            yield
        finally:
            self.metrics.open_sequences -= sequences
