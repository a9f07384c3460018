"""Generates one output on a server, and makes it obey its watcher.

The server streams freely, and each id is checked against the watcher's mask. If one is not allowed, or the watcher
rewinds, the stream is dropped. A request for one id then lists what is allowed, and a new stream continues from it.
Drawing again from the allowed ids gives the same probabilities as masking first, unless top_k, top_p or min_p truncate
the distribution. With those, the server is sent every mask beforehand.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenseam.engine.completion import Completion
from tokenseam.engine.generation import Generation
from tokenseam.engine.interface import Stats
from tokenseam.engine.sampling import Sampling, adjust
from tokenseam.errors import TokenseamError
from tokenseam.remote.tasks import Task
from tokenseam.remote.wire import JsonObject, ResponseChunk, ServerError, completion_body
from tokenseam.runtimes.interface import Logprob
from tokenseam.watcher import Verdict

# The most ids that vLLM's GPU sampler takes in logit_bias, and in allowed_token_ids.
MAX_LISTED_IDS = 1024
_DRAWS_BEFORE_SHARDING = 8
_LOWEST_BIAS = -100.0

log = logging.getLogger(__name__)


class ListLimits(NamedTuple):
    """What the servers take in logit_bias and allowed_token_ids."""

    is_capped: bool
    """Whether a list may hold only MAX_LISTED_IDS. vLLM checks that only inside its engine, which then fails."""
    bias_fault: str | None
    """Why no logit_bias can be sent, if none can."""

    def is_too_long(self, sampling: Sampling) -> bool:
        return self.is_capped and sampling.allowed is not None and bool(sampling.allowed.sum() > MAX_LISTED_IDS)

    def check_bias(self, sampling: Sampling) -> None:
        if sampling.logit_bias and self.bias_fault:
            raise TokenseamError(f"logit_bias cannot be used, since {self.bias_fault}")
        if self.is_capped and len(sampling.logit_bias) > MAX_LISTED_IDS:
            raise TokenseamError(
                f"logit_bias has {len(sampling.logit_bias):,} ids, and vLLM takes {MAX_LISTED_IDS:,}: name fewer, or "
                "list the others in allowed_token_ids"
            )


class _Restriction(NamedTuple):
    """A mask as it is sent: the ids for allowed_token_ids, and those that logit_bias suppresses."""

    allowed: tuple[int, ...] = ()
    forbidden: tuple[int, ...] = ()


_UNRESTRICTED = _Restriction()


class OutputTask(Task):
    request: Generation[Any]

    def __init__(
        self, request: Generation[Any], completion: Completion[Any], size: int, stats: Stats, limits: ListLimits
    ) -> None:
        self.request, self._completion, self._size, self._stats = request, completion, size, stats
        self._watcher, self._sampling = completion.watcher, request.sampling
        sampling = request.sampling
        self._given = None if limits.is_too_long(sampling) else sampling.allowed
        """The caller's allowed ids, if the server can be told them. Otherwise they are enforced as a mask is."""
        self._bias_room = 0 if limits.bias_fault else max(MAX_LISTED_IDS - len(sampling.logit_bias), 0)
        self._truncates = sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0)
        self._sent: _Restriction | None = None
        self._mask: NDArray[np.bool_] | None = None
        self._rewound = False
        self._refused: list[int] = []
        """The ids that the server offered at this position, and the mask does not allow."""
        self._shards: list[tuple[int, ...]] = []
        self._shard_picks: list[int] = []

    def body(self) -> JsonObject | None:
        request, written = self.request, self._watcher.token_ids
        if self._sent is None:
            self._update_mask()
            if self.finished:
                return None
        if written and (penalty := self._sampling.output_penalty):
            raise ServerError(f"ended early, and an output with {penalty} cannot be taken up again: send it anew")
        restriction, before = self._restriction(), self._sent
        self._sent = restriction
        # A mask that has held for two positions is likely to hold for more.
        streams = restriction == _UNRESTRICTED or (restriction == before and not self._refused and not self._rewound)
        return completion_body(
            request.prompt + written,
            request.tokens_left(self._completion) if streams else 1,
            replace(self._sampling, seed=self._seed()),
            bias={**self._sampling.logit_bias, **dict.fromkeys(restriction.forbidden, _LOWEST_BIAS)},
            allowed=restriction.allowed or (None if self._given is None else np.flatnonzero(self._given).tolist()),
            stop_ids=request.stop_ids,
            logprobs=request.top,
            stream=True,
        )

    def read(self, chunk: ResponseChunk) -> bool:
        prompt = self.request.prompt_seq
        if prompt.num_cached_tokens is None and chunk.ids:
            prompt.num_cached_tokens = min(chunk.cached_tokens, len(prompt.ids))
            self._stats.cached_tokens += prompt.num_cached_tokens
        for index, token in enumerate(chunk.ids):
            if self._shards:
                del self._shards[-1]
                self._shard_picks.append(token)
                return False
            if self._mask is not None and not self._mask[token]:
                self._refuse(token)
                return False
            self._stats.generated_tokens += 1
            self._push(token, chunk.logprobs[index : index + 1])
            if self.finished or self._rewound or self._restriction() != self._sent:
                return False
        return True

    def _push(self, token: int | None, logprobs: Sequence[Logprob] = ()) -> None:
        verdict = self._completion.push(token, logprobs)
        self.finished, self._rewound = verdict is Verdict.STOP, verdict is Verdict.REWIND
        self._refused, self._shard_picks = [], []
        if not self.finished:
            self._update_mask()

    def _update_mask(self) -> None:
        """Find what may come next, and end the output if nothing may."""
        self._mask, size = self._watcher.mask(), self._sampling.no_repeat_ngram_size
        if self._mask is None and not size and self._given is self._sampling.allowed:
            return
        rules = Sampling(no_repeat_ngram_size=size, allowed=self._sampling.allowed)
        ids = self.request.prompt + self._watcher.token_ids if size else []
        self._mask = adjust(np.zeros(self._size, np.float32), rules, ids, len(ids), self._mask) == 0
        if not self._mask.any():
            self._push(None)

    def _restriction(self) -> _Restriction:
        if self._shards or self._shard_picks:
            return _Restriction(self._shards[-1] if self._shards else tuple(self._shard_picks))
        if self._mask is None or not (self._truncates or self._rewound or self._refused):
            return _UNRESTRICTED
        given, room = self._given, self._bias_room
        allowed = np.flatnonzero(self._mask)
        forbidden = np.flatnonzero(~self._mask if given is None else given ^ self._mask)
        # A bias only discourages, so after a refusal a list of what is allowed is the better one.
        if len(allowed) <= MAX_LISTED_IDS and (self._refused or len(forbidden) > min(len(allowed), room)):
            return _Restriction(tuple(allowed.tolist()))
        if len(forbidden) <= room:
            return _Restriction(forbidden=tuple(forbidden.tolist()))
        if self._truncates:
            _warn_of_inexact_sampling()
        if not (self._rewound or self._refused):
            return _UNRESTRICTED
        # Not all forbidden ids fit, so the lowest are sent, which tend to be the commonest tokens.
        return _Restriction(forbidden=tuple(dict.fromkeys(self._refused + forbidden[:room].tolist()))[:room])

    def _refuse(self, token: int) -> None:
        assert self._mask is not None
        self._refused.append(token)
        must_repeat = not self._bias_room and not self._sampling.temperature and self._mask.sum() > MAX_LISTED_IDS
        if len(self._refused) == _DRAWS_BEFORE_SHARDING or must_repeat:
            # Retrying is hopeless. The server picks one id from each shard of the allowed ones, then one of its picks.
            ids = self._mask.nonzero()[0].tolist()
            self._shards = [tuple(ids[start : start + MAX_LISTED_IDS]) for start in range(0, len(ids), MAX_LISTED_IDS)]
            if self._sampling.temperature > 0:
                _warn_of_inexact_sampling()

    def _seed(self) -> int:
        """A different seed for each draw. The first uses the caller's, as a direct request to the server would."""
        key = [*self._completion.noise_key, len(self._refused), len(self._shard_picks)]
        if not any(key):
            return self._sampling.seed
        return int(np.random.default_rng([self._sampling.seed % 2**64, *key]).integers(2**63))


@cache
def _warn_of_inexact_sampling() -> None:
    log.warning(
        "A rule allows over %d ids and forbids more than the server can be told. The "
        "output will fit it, but is sampled with other odds than on a local backend.",
        MAX_LISTED_IDS,
    )
