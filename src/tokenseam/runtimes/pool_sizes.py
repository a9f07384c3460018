"""How many blocks, sliding blocks and state slots a model's cache gets."""

from typing import NamedTuple

from tokenseam.runtimes.interface import MAX_STEP_TOKENS

# States get half as much memory as keys and values, within these bounds. Half of the slots can run side by side.
MIN_STATE_SLOTS = 16
MAX_STATE_SLOTS = 128
# The sliding pool holds so many full windows beside one step, or this share of the capacity if that is more.
SLIDING_WINDOWS = 8
SLIDING_SHARE = 1 / 8
# A pool of their own costs sliding layers some prefix hits, so it must save this share of the keys and values.
WORTH_SAVING = 1 / 4


class PoolSizes(NamedTuple):
    blocks: int
    sliding_blocks: int
    """With none, sliding layers stay in the ordinary blocks."""
    state_slots: int


def pool_sizes(
    capacity: int,
    window: int,
    sliding_window: int,
    full_token_bytes: int,
    sliding_token_bytes: int,
    state_bytes: int,
    block_size: int = 32,
    step_tokens: int = MAX_STEP_TOKENS,
) -> PoolSizes:
    """The bytes are summed over all layers of their kind, and are 0 where the model has none."""
    blocks = -(-capacity // block_size)
    # A window that starts inside a block reaches into one more.
    window_blocks = -(-sliding_window // block_size) + 1
    sliding = max(SLIDING_WINDOWS * window_blocks + -(-step_tokens // block_size), int(blocks * SLIDING_SHARE))
    whole_bytes = blocks * block_size * (full_token_bytes + sliding_token_bytes)
    saved_bytes = (blocks - sliding) * block_size * sliding_token_bytes
    if not 0 < sliding_window < window or saved_bytes <= whole_bytes * WORTH_SAVING:
        sliding = saved_bytes = 0
    if not state_bytes:
        return PoolSizes(blocks, sliding, 0)
    slots = (whole_bytes - saved_bytes) // 2 // state_bytes
    return PoolSizes(blocks, sliding, min(max(slots, MIN_STATE_SLOTS), MAX_STATE_SLOTS))
