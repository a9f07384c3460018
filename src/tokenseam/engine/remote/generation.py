"""One output, written by a server and held to its watcher.

The server streams freely, and each id is checked against the watcher's mask. Where one is not allowed, or the watcher
rewinds, the stream is dropped: a request for one id names what may come there, and a new stream goes on from it.
Drawing again from what is allowed gives the same odds as masking first, unless top_k, top_p or min_p cut the
distribution. With those, the server is told of every mask beforehand.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenseam.engine.generation import Completion, Generation, W
from tokenseam.engine.remote.tasks import Task
from tokenseam.engine.remote.wire import Object, Piece, ServerError, completion_body
from tokenseam.engine.requests import Stats
from tokenseam.engine.sampling import Sampling, adjust
from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams
from tokenseam.watcher import Verdict

# The most that vLLM's GPU sampler holds of logit_bias, and of allowed_token_ids.
MAX_LISTED_IDS = 1024
_DRAWS_BEFORE_HEATS = 8
_LOWEST_BIAS = -100.0

log = logging.getLogger(__name__)


class RemoteGeneration(Generation[W]):
    stop_ids: Collection[int] = ()
    """Those at which the watchers end, so that the server can end there too."""


def refuse_inexact(params: SamplingParams, sampling: Sampling) -> None:
    if params.num_beams > 1:
        raise TokenseamError("num_beams cannot work with a remote backend, which gives no logits: drop one of them")
    restarting = {
        "bad_words": params.bad_words,
        "structured_outputs": params.structured_outputs,
        "min_tokens": params.min_tokens,
        "no_repeat_ngram_size": sampling.no_repeat_ngram_size,
    }
    if (penalty := _output_penalty(sampling)) and (rule := next(filter(restarting.get, restarting), None)):
        raise TokenseamError(
            f"{rule} cannot work with {penalty} on a remote backend, which would lose count whenever the output is "
            "taken up again: drop one, or use repetition_penalty"
        )


def _output_penalty(sampling: Sampling) -> str | None:
    return next((name for name in ("presence_penalty", "frequency_penalty") if getattr(sampling, name)), None)


class _Limits(NamedTuple):
    """What a request tells the server of a mask."""

    allowed: tuple[int, ...] = ()
    forbidden: tuple[int, ...] = ()


_FREE = _Limits()


class OutputTask(Task):
    request: RemoteGeneration[Any]

    def __init__(self, request: RemoteGeneration[Any], completion: Completion[Any], size: int, stats: Stats) -> None:
        self.request, self._completion, self._size, self._stats = request, completion, size, stats
        self._watcher, self._sampling = completion.watcher, request.sampling
        sampling = request.sampling
        tokens, biases = sampling.logit_bias or (np.empty(0, np.intp), np.empty(0, np.float32))
        self._bias: dict[int, float] = dict(zip(tokens.tolist(), biases.tolist(), strict=True))
        self._is_cut = sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0)
        self._sent: _Limits | None = None
        self._mask: NDArray[np.bool_] | None = None
        self._rewound = False
        self._refused: list[int] = []
        """The ids that the server offered at this position, and the mask does not allow."""
        self._heats: list[tuple[int, ...]] = []
        self._winners: list[int] = []

    def body(self) -> Object | None:
        request, written = self.request, self._watcher.token_ids
        if self._sent is None:
            self._look_ahead()
            if self.finished:
                return None
        if written and (penalty := _output_penalty(self._sampling)):
            raise ServerError(f"ended early, and an output with {penalty} cannot be taken up again: send it anew")
        limits, before = self._limits(), self._sent
        self._sent = limits
        # A mask that has held for two positions is likely to hold for more.
        streams = limits == _FREE or (limits == before and not self._refused and not self._rewound)
        allowed = self._sampling.allowed
        return completion_body(
            request.prompt + written,
            request.max_tokens - len(written) if streams else 1,
            replace(self._sampling, seed=self._seed()),
            bias=self._bias | dict.fromkeys(limits.forbidden, _LOWEST_BIAS),
            allowed=limits.allowed or (None if allowed is None else np.flatnonzero(allowed).tolist()),
            stop_ids=request.stop_ids,
            logprobs=request.top,
            stream=True,
        )

    def read(self, piece: Piece) -> bool:
        completion, watcher, prompt = self._completion, self._watcher, self.request.prompt_track
        if prompt.reused is None and piece.ids:
            prompt.reused = min(piece.cached_tokens, len(prompt.ids))
            self._stats.cached_tokens += prompt.reused
        for index, token in enumerate(piece.ids):
            if self._heats:
                del self._heats[-1]
                self._winners.append(token)
                return False
            if self._mask is not None and not self._mask[token]:
                self._refuse(token)
                return False
            completion.logprobs += piece.logprobs[index : index + 1]
            self._stats.generated_tokens += 1
            verdict = watcher.push(token)
            self._rewound, self._refused, self._winners = verdict is Verdict.REWIND, [], []
            completion.rewinds += self._rewound
            self.finished = verdict is Verdict.STOP
            if not self.finished:
                self._look_ahead()
            del completion.logprobs[len(watcher.token_ids) :]
            if self.finished or self._rewound or self._limits() != self._sent:
                return False
        return True

    def _look_ahead(self) -> None:
        """Find what may come next, and end the output if nothing may."""
        self._mask, size = self._watcher.mask(), self._sampling.no_repeat_ngram_size
        if self._mask is None and not size:
            return
        rules = Sampling(no_repeat_ngram_size=size, allowed=self._sampling.allowed)
        ids = self.request.prompt + self._watcher.token_ids if size else []
        self._mask = adjust(np.zeros(self._size, np.float32), rules, ids, len(ids), self._mask) == 0
        if not self._mask.any():
            self._watcher.finish()
            self.finished = True

    def _limits(self) -> _Limits:
        if self._heats or self._winners:
            return _Limits(self._heats[-1] if self._heats else tuple(self._winners))
        if self._mask is None or not (self._is_cut or self._rewound or self._refused):
            return _FREE
        given = self._sampling.allowed
        allowed, forbidden = (
            np.flatnonzero(self._mask),
            np.flatnonzero(~self._mask if given is None else given ^ self._mask),
        )
        room = max(MAX_LISTED_IDS - len(self._bias), 0)
        # A bias only discourages, so after a refusal a list of what is allowed is the better one.
        if len(allowed) <= MAX_LISTED_IDS and (self._refused or len(forbidden) > min(len(allowed), room)):
            return _Limits(tuple(allowed.tolist()))
        if len(forbidden) <= room:
            return _Limits(forbidden=tuple(forbidden.tolist()))
        if self._is_cut:
            _warn_of_other_odds()
        if not (self._rewound or self._refused):
            return _FREE
        # Not all of them fit. A vocabulary's commonest tokens tend to come first.
        return _Limits(forbidden=tuple(dict.fromkeys(self._refused + forbidden[:room].tolist()))[:room])

    def _refuse(self, token: int) -> None:
        assert self._mask is not None
        self._refused.append(token)
        if len(self._refused) == _DRAWS_BEFORE_HEATS:
            # The model wants nothing that is allowed. Each heat picks one of as many ids as fit, then a final is run.
            ids = self._mask.nonzero()[0].tolist()
            self._heats = [tuple(ids[start : start + MAX_LISTED_IDS]) for start in range(0, len(ids), MAX_LISTED_IDS)]
            if self._sampling.temperature > 0:
                _warn_of_other_odds()

    def _seed(self) -> int:
        """Each draw has noise of its own. The first has the caller's seed, as it would if they asked the server."""
        completion = self._completion
        key = [
            completion.index,
            len(self._watcher.token_ids),
            completion.rewinds,
            len(self._refused),
            len(self._winners),
        ]
        if not any(key):
            return self._sampling.seed
        return int(np.random.default_rng([self._sampling.seed % 2**64, *key]).integers(2**63))


@cache
def _warn_of_other_odds() -> None:
    log.warning(
        "A grammar allows over %d ids and forbids as many, more than a server can be told. The output will fit it, "
        "but is sampled with other odds than on a local backend.",
        MAX_LISTED_IDS,
    )
