"""Log-probabilities in the three shapes that clients read: completions', chats' and vLLM's `prompt_logprobs`."""

from collections.abc import Sequence

from tokenseam.results import TokenLogprob
from tokenseam.server.schema import Object
from tokenseam.text.table import TokenTable, text_or_bytes

# JSON has no infinity. This is what OpenAI and vLLM send.
_LOWEST = -9999.0


def spelling(data: bytes) -> str:
    """A token's text. Part of a character is written as OpenAI writes it, so that no two such tokens look alike."""
    text = text_or_bytes(data)
    return text if isinstance(text, str) else "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def completion_logprobs(
    table: TokenTable,
    ids: Sequence[int],
    entries: Sequence[TokenLogprob | None],
    offsets: Sequence[int],
    top: int,
    as_ids: bool,
) -> Object:
    return {
        "tokens": [_name(token, table.bytes_of(token), as_ids) for token in ids],
        "token_logprobs": [entry and _value(entry) for entry in entries],
        "top_logprobs": [entry and _by_name(entry, top, as_ids) for entry in entries],
        "text_offset": offsets,
    }


def chat_logprobs(entries: Sequence[TokenLogprob], as_ids: bool) -> Object:
    def described(entry: TokenLogprob) -> Object:
        name = _name(entry.token_id, entry.bytes, as_ids)
        return {"token": name, "logprob": _value(entry), "bytes": list(entry.bytes)}

    return {"content": [described(entry) | {"top_logprobs": list(map(described, entry.top))} for entry in entries]}


def prompt_logprobs(entries: Sequence[TokenLogprob | None], top: int) -> list[Object | None]:
    """vLLM's shape: each position's tokens by id, the prompt's own first. Its rank is null outside the top ones."""

    def by_id(entry: TokenLogprob) -> Object:
        return {
            str(each.token_id): {"logprob": _value(each), "rank": rank or None, "decoded_token": spelling(each.bytes)}
            for rank, each in enumerate([entry, *entry.top[:top]])
        }

    return [by_id(entry) if entry else None for entry in entries]


def _by_name(entry: TokenLogprob, top: int, as_ids: bool) -> dict[str, float]:
    values: dict[str, float] = {}
    for each in (*entry.top[:top], entry):
        # Best first, so that of two tokens with one spelling the likelier keeps the key.
        values.setdefault(_name(each.token_id, each.bytes, as_ids), _value(each))
    return values


def _name(token: int, data: bytes, as_id: bool) -> str:
    return f"token_id:{token}" if as_id else spelling(data)


def _value(entry: TokenLogprob) -> float:
    return max(entry.logprob, _LOWEST)
