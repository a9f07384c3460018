"""Splits jointly encoded text into a context's ids and its continuations' ids, and fits them to a window."""

from collections.abc import Callable, Sequence

from tokenseam.errors import TokenseamError


def cut_choices(
    encode: Callable[[str], list[int]], context: str, continuations: Sequence[str], start_id: int | None
) -> tuple[list[int], list[list[int]]]:
    """Encode each choice with its context, and cut all after the last token that they share with the context alone."""
    joints = [encode(context + continuation) for continuation in continuations if continuation]
    # Trailing whitespace belongs to the next word, if there is one.
    shared = encode(context.rstrip() if joints else context)
    for joint in joints:
        pairs = zip(shared, joint, strict=False)
        del shared[next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(joint)) :]
    cut = len(shared)
    if not shared:
        if start_id is None:
            raise TokenseamError(
                "no token is left as context, and the model names no BOS or EOS to stand in: "
                "give a longer context, or a token with --eos-token"
            )
        shared, cut = [start_id], int(all(joint[:1] == [start_id] and len(joint) > 1 for joint in joints))
    rests = (joint[cut:] for joint in joints)
    return shared, [next(rests) if continuation else [] for continuation in continuations]


def fit_context(context_ids: Sequence[int], longest_choice: int, window: int, bos_id: int | None) -> list[int]:
    """Cut a context on the left, keeping its BOS. A choice's last token is only predicted, so it needs no room."""
    room = window + 1 - max(longest_choice, 1)
    if room < 1:
        raise TokenseamError(
            f"a continuation of {longest_choice} tokens is longer than the window of {window}: shorten it"
        )
    if len(context_ids) <= room:
        return list(context_ids)
    kept = int(context_ids[0] == bos_id)
    return [*context_ids[:kept], *context_ids[len(context_ids) - room + kept :]]
