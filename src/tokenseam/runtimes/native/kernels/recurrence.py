"""Layers that carry a state from token to token. Tokens are taken one by one, so no chunking can change their bits.

Each row names the slot that it reads its state from and the slot that it writes, which may be the same.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tokenseam.runtimes.native.kernels.ir import F32, Function, Value, Variable, Word
from tokenseam.runtimes.native.kernels.vectors import FLOATS, LANES, load_first, store_first

CHANNELS = 256
"""Those that a unit of a convolution takes."""
COLUMNS = 2 * LANES
"""A head's state lies as [values / COLUMNS, key, COLUMNS], so that what a pass needs stays in L1."""


class Sequence(NamedTuple):
    first_row: Word
    end_row: Word


class Slots(NamedTuple):
    """One for each row of a step."""

    source: Word
    target: Word


class Convolve(NamedTuple):
    """In place. A unit is some channels of one sequence. The state is the last inputs, as [taps - 1, padded width]."""

    sequences: Word
    slots: Word
    state: Word
    slot_bytes: Word
    x: Word
    stride: Word
    width: Word
    weights: Word
    """[the bias and then each tap, padded width]"""
    taps: Word
    padded_bytes: Word


def convolve(f: Function) -> None:
    arguments, first, end, _ = f.arguments
    a = f.read(Convolve, arguments)
    shares = (a.width + (CHANNELS - 1)) // CHANNELS
    for unit in f.range(first, end):
        sequence, start = f.read(Sequence, a.sequences, unit // shares), unit % shares * CHANNELS
        for row in f.range(*sequence):
            slots = _offsets(f, a, row)
            for channel in f.range(start, f.min(start + CHANNELS, a.width), LANES):
                x, weights, state = a.x + row * a.stride + channel * 4, a.weights + channel * 4, a.state + channel * 4
                new, sums = load_first(f, FLOATS, x, a.width - channel), f.variable(f.load(FLOATS, weights))
                later = f.variable(new)
                for age in f.range(1, a.taps):
                    at = (a.taps - 1 - age) * a.padded_bytes
                    earlier = f.load(FLOATS, state + slots.source + at)
                    f.store(later.value, state + slots.target + at)
                    sums.value = f.fma(earlier, f.load(FLOATS, weights + a.padded_bytes + at), sums.value)
                    later.value = earlier
                result = f.fma(new, f.load(FLOATS, weights + a.taps * a.padded_bytes), sums.value)
                store_first(f, result, x, a.width - channel)


class Recur(NamedTuple):
    """A unit is one head of one sequence. Decays and rates have a column for each head."""

    sequences: Word
    slots: Word
    state: Word
    slot_bytes: Word
    query: Word
    key: Word
    key_stride: Word
    value: Word
    out: Word
    value_stride: Word
    decay: Word
    rate: Word
    rate_stride: Word
    heads: Word
    key_heads: Word
    neighbours: Word
    """How many heads in a row share a key."""
    key_size: Word
    value_size: Word


def recur(f: Function, is_delta: bool) -> None:
    """state = decay × state + key × rate × value, and out = query × state.

    Under the delta rule, what the decayed state already gives for the key is first taken from the value.
    """
    arguments, first, end, _ = f.arguments
    a = f.read(Recur, arguments)
    passes, halves = (a.value_size + (COLUMNS - 1)) // COLUMNS, range(0, COLUMNS, LANES)
    for unit in f.range(first, end):
        sequence, head = f.read(Sequence, a.sequences, unit // a.heads), unit % a.heads
        own_key = head // a.neighbours % a.key_heads * a.key_size * 4
        for share in f.range(0, passes):
            state = a.state + (head * passes + share) * a.key_size * (COLUMNS * 4)
            column, left = (head * a.value_size + share * COLUMNS) * 4, a.value_size - share * COLUMNS
            recalled = _zeros(f)
            if is_delta:
                source = state + _offsets(f, a, sequence.first_row).source
                key = a.key + sequence.first_row * a.key_stride + own_key
                for index, offsets in _lines(f, a.key_size):
                    for sums, at in zip(recalled, offsets, strict=True):
                        sums.value = f.fma(f.load(FLOATS, source + at), f.load(F32, key + index * 4), sums.value)
            for row in f.range(*sequence):
                slots, place = _offsets(f, a, row), row * a.value_stride + column
                decay, rate = (f.load(F32, each + row * a.rate_stride + head * 4) for each in (a.decay, a.rate))
                values = [load_first(f, FLOATS, a.value + place + at * 4, f.max(left - at, 0)) for at in halves]
                if is_delta:
                    values = [value - known.value * decay for value, known in zip(values, recalled, strict=True)]
                updates, outs, upcoming = [value * rate for value in values], _zeros(f), _zeros(f)
                query, key = (each + row * a.key_stride + own_key for each in (a.query, a.key))
                # What the next row recalls is summed in this same pass over the state.
                next_key = a.key + f.min(row + 1, sequence.end_row - 1) * a.key_stride + own_key
                for index, offsets in _lines(f, a.key_size):
                    q, k, next_k = (f.load(F32, each + index * 4) for each in (query, key, next_key))
                    for at, update, out, sums in zip(offsets, updates, outs, upcoming, strict=True):
                        new = f.fma(update, k, f.load(FLOATS, state + slots.source + at) * decay)
                        f.store(new, state + slots.target + at)
                        out.value = f.fma(new, q, out.value)
                        sums.value = f.fma(new, next_k, sums.value)
                for half, out, known, sums in zip(halves, outs, recalled, upcoming, strict=True):
                    store_first(f, out.value, a.out + place + half * 4, f.max(left - half, 0))
                    known.value = sums.value


def _offsets(f: Function, a: Convolve | Recur, row: Value) -> Slots:
    return Slots(*(slot * a.slot_bytes for slot in f.read(Slots, a.slots, row)))


def _zeros(f: Function) -> list[Variable]:
    return [f.variable(f.constant(FLOATS, 0)) for _ in range(COLUMNS // LANES)]


def _lines(f: Function, key_size: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Each of a key's values, with the offsets of its vectors in the state."""
    for index in f.range(0, key_size):
        yield index, [(index * COLUMNS + at) * 4 for at in range(0, COLUMNS, LANES)]
