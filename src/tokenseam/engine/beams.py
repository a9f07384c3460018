"""Beam search, plain or in diverse groups. Beams are sequences that fork one another's caches."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from tokenseam.engine.completion import Completion, W
from tokenseam.engine.generation import OutputOptions, PromptRequest
from tokenseam.engine.requests import SequenceState
from tokenseam.engine.sampling import Sampling, adjust, best_id
from tokenseam.engine.scheduler import Scheduler
from tokenseam.runtimes.interface import Logits, Logprob
from tokenseam.runtimes.logprobs import best_ids, logprobs_of
from tokenseam.watcher import Verdict

# A step tries at most this many ids after each beam, however many of them the rules refuse or end on.
MAX_TRIES = 256
_NORMALIZED = np.float32(0)


@dataclass(frozen=True)
class BeamOptions:
    beams: int
    results: int = 1
    groups: int = 1
    diversity_penalty: float = 0.0
    length_penalty: float = 1.0


@dataclass(eq=False)
class _Beam(Generic[W]):
    seq: SequenceState
    watcher: W
    total: float = 0.0
    logprobs: list[Logprob] = field(default_factory=list)


@dataclass
class _BeamGroup(Generic[W]):
    live: list[_Beam[W]]
    finished: list[tuple[float, _Beam[W]]] = field(default_factory=list)


class BeamSearch(PromptRequest[W]):
    def __init__(
        self, prompt: list[int], sampling: Sampling, watcher: W, options: BeamOptions, limits: OutputOptions
    ) -> None:
        super().__init__(prompt, sampling, limits)
        self._options = options
        self._width = options.beams // options.groups
        self._groups = [_BeamGroup([_Beam(self.prompt_seq, watcher)]) for _ in range(options.groups)]
        self._rows: dict[SequenceState, Logits] = {}
        self._expected = 1

    def decode(self, seq: SequenceState, logits: Logits, scheduler: Scheduler) -> None:
        if seq is not self.prompt_seq:
            scheduler.park(seq)
        self._rows[seq] = logits[0] - scheduler.runtime.log_normalizer(logits[0])
        if len(self._rows) < self._expected:
            return
        chosen: Counter[int] = Counter()
        self._expected = 0
        for group in self._groups:
            children = self._step_group(group, chosen) if group.live else []
            group.live = [child for _, child in children]
            for parent, child in children:
                scheduler.branch(parent.seq, child.seq)
            self._expected += len(children)
        scheduler.stats.generated_tokens += self._expected
        for parent_seq in self._rows:
            scheduler.retire(parent_seq, cache_prefix=not self._expected)
        self._rows = {}
        if not self._expected:
            best = sorted((each for group in self._groups for each in group.finished), key=lambda each: -each[0])
            self.completions = [
                Completion(index, beam.watcher, beam.logprobs[: len(beam.watcher.token_ids)], beam_score=score)
                for index, (score, beam) in enumerate(best[: self._options.results])
            ]
            self.done = True

    def _step_group(self, group: _BeamGroup[W], chosen: Counter[int]) -> list[tuple[_Beam[W], _Beam[W]]]:
        """The (parent, child) pairs that continue. Their ids are added to `chosen`, which penalizes later groups.

        As in transformers, penalties act on log-probabilities.
        """
        totals = np.stack(
            [
                adjust(self._rows[beam.seq], self.sampling, beam.seq.ids, len(self.prompt), beam.watcher.mask())
                + np.float32(beam.total)
                for beam in group.live
            ]
        )
        for token, count in chosen.items():
            totals[:, token] -= self._options.diversity_penalty * count
        length = len(group.live[0].watcher.token_ids) + 1
        children: list[tuple[_Beam[W], _Beam[W]]] = []
        rewound: dict[_Beam[W], W] = {}
        rank = 0
        for row, token in _best_first(totals, 2 * self._width):
            parent = group.live[row]
            watcher = parent.watcher.copy()
            verdict = watcher.push(token)
            if verdict is Verdict.REWIND:
                rewound.setdefault(parent, watcher)
                continue
            child = _Beam(SequenceState(self, [*parent.seq.ids, token]), watcher, float(totals[row, token]))
            if self.top is not None:
                child.logprobs = parent.logprobs + logprobs_of(self._rows[parent.seq], [token], self.top, _NORMALIZED)
            chosen[token] += verdict is Verdict.GO_ON or length == self.max_tokens
            if verdict is Verdict.GO_ON:
                children.append((parent, child))
            elif rank < self._width:
                self._finish(group, child, length)
            rank += 1
            if len(children) == self._width or (length == self.max_tokens and rank == self._width):
                break
        if not children and not group.finished:
            for beam in group.live:
                # If a ban ruled out every id, the rewound watcher is used, since it ends before the banned phrase.
                ended = _Beam(beam.seq, rewound.get(beam) or beam.watcher.copy(), beam.total, beam.logprobs)
                ended.watcher.finish()
                self._finish(group, ended, max(length - 1, 1))
        full = len(group.finished) == self._width
        if children and full and self._score(children[0][1], length) <= group.finished[-1][0]:
            return []
        return children

    def _finish(self, group: _BeamGroup[W], beam: _Beam[W], length: int) -> None:
        group.finished.append((self._score(beam, length), beam))
        group.finished.sort(key=lambda each: -each[0])
        del group.finished[self._width :]

    def _score(self, beam: _Beam[W], length: int) -> float:
        return float(beam.total / length**self._options.length_penalty)


def _best_first(totals: Logits, count: int) -> Iterator[tuple[int, int]]:
    """The allowed (row, id) pairs, best first. Each is then set to -inf. Only `count` are sorted at first."""
    flat, tries = totals.ravel(), [0] * len(totals)
    while best_id(flat) is not None:
        for index in best_ids(flat, count).tolist():
            if flat[index] > -np.inf:
                row, token = divmod(index, totals.shape[1])
                yield row, token
                tries[row] += 1
                totals[row, token if tries[row] < MAX_TRIES else slice(None)] = -np.inf
        count *= 8
