"""The server's counts, and the engine's, in Prometheus' text format."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

from tokenseam.engine.interface import Load, Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, math.inf)

SampleLines = Iterable[tuple[str, float]]
"""Each value with what follows the metric's name: a suffix, labels, or nothing."""


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * len(_BUCKETS)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_BUCKETS, seconds)] += 1
        self._sum += seconds

    def samples(self) -> SampleLines:
        for bound, count in zip(_BUCKETS, accumulate(self._counts), strict=True):
            yield f'_bucket{{le="{"+Inf" if bound == math.inf else bound}"}}', count
        yield "_sum", self._sum
        yield "_count", sum(self._counts)


class Metrics:
    """The server's own counts. Only the event loop touches them, so they need no lock."""

    def __init__(self) -> None:
        self.responses: Counter[int] = Counter()
        self.disconnects = 0
        self.open_sequences = 0
        self.time_to_first_token = Histogram()
        self.latency = Histogram()

    def render(self, stats: Stats, load: Load) -> str:
        gauges = (
            ("open_sequences", "Sequences of the requests that are being answered.", self.open_sequences),
            ("running_sequences", "Sequences in the batch.", load.running),
            ("waiting_sequences", "Sequences that wait for room in the batch.", load.waiting),
            ("cache_used_tokens", "Tokens in the cache, reusable prefixes included.", load.used_tokens),
            ("cache_capacity_tokens", "Tokens that the cache can hold.", load.capacity),
        )
        counters = (
            ("disconnects", "Requests whose client left before the end.", self.disconnects),
            ("steps", "Forward passes.", stats.steps),
            ("prompt_tokens", "Tokens in prompts.", stats.prompt_tokens),
            ("cached_tokens", "Prompt tokens that came from the prefix cache.", stats.cached_tokens),
            ("generated_tokens", "Tokens sampled.", stats.generated_tokens),
            ("computed_tokens", "Tokens run through the model.", stats.computed_tokens),
            ("preemptions", "Sequences set aside because the cache was full.", stats.preemptions),
            ("drafted_tokens", "Tokens guessed by speculation.", stats.drafted_tokens),
            ("accepted_tokens", "Guessed tokens that were right.", stats.accepted_tokens),
        )
        by_status = [(f'{{status="{status}"}}', count) for status, count in sorted(self.responses.items())]
        families = [
            *(_family(name, "gauge", meaning, [("", value)]) for name, meaning, value in gauges),
            *(_family(f"{name}_total", "counter", meaning, [("", value)]) for name, meaning, value in counters),
            _family("responses_total", "counter", "HTTP responses.", by_status),
            _family("first_token_seconds", "histogram", "Time to the first token.", self.time_to_first_token.samples()),
            _family("request_seconds", "histogram", "Time to the end of a reply.", self.latency.samples()),
        ]
        return "".join(families)


def _family(name: str, kind: str, meaning: str, samples: SampleLines) -> str:
    name = f"tokenseam_{name}"
    lines = [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}", *(f"{name}{tail} {value}" for tail, value in samples)]
    return "\n".join(lines) + "\n"
