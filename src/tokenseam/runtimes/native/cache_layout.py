"""Which layers keep their keys and values in which pool, and how large the pools are."""

from tokenseam.model.architecture import Architecture
from tokenseam.runtimes.native.kernels.attention import PAGE
from tokenseam.runtimes.native.kernels.floats import FloatWeights
from tokenseam.runtimes.native.paged_attention import Heads
from tokenseam.runtimes.pool_sizes import PoolSizes, pool_sizes


def sliding_window(shape: Architecture) -> int:
    return max((mixer.sliding_window for mixer in shape.attention_layers.values()), default=0)


def pools_for(shape: Architecture, cached: FloatWeights, capacity: int) -> PoolSizes:
    full, sliding = _token_bytes(shape, cached)
    return pool_sizes(capacity, shape.window, sliding_window(shape), full, sliding, 4 * shape.state_values, PAGE)


def token_bytes(shape: Architecture, cached: FloatWeights) -> int:
    """On average over a full window. Padding is left out, so that a cache holds as many tokens as on other backends."""
    (full, sliding), pools = _token_bytes(shape, cached), pools_for(shape, cached, shape.window)
    # A model with no attention still pays for its ids.
    return max(full + sliding * (pools.sliding_blocks or pools.blocks) // pools.blocks, 64)


def groups_of_layers(shape: Architecture) -> list[tuple[Heads, bool]]:
    """The layers that have keys of their own, by their heads and by whether they slide."""
    groups: dict[tuple[int, int, int, bool], list[int]] = {}
    for index, mixer in shape.attention_layers.items():
        if mixer.borrows_from is None:
            groups.setdefault((mixer.heads, mixer.kv_heads, mixer.head_size, mixer.sliding_window > 0), []).append(
                index
            )
    return [(Heads(tuple(layers), *key[:3]), key[3]) for key, layers in groups.items()]


def _token_bytes(shape: Architecture, cached: FloatWeights) -> list[int]:
    """The bytes that a token takes in the layers with full attention, and in those with a sliding window."""
    sizes = [0, 0]
    for heads, slides in groups_of_layers(shape):
        sizes[slides] += 2 * len(heads.layers) * heads.keys * heads.size * cached.size
    return sizes
