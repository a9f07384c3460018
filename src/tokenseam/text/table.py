"""The table from ids to bytes, which streaming, stop strings, bans and log-probabilities all read."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class TokenTable:
    token_bytes: Sequence[bytes]
    """Each id's bytes. `▁` is a space, an added token is its literal UTF-8, and an unused id is empty."""
    special_ids: frozenset[int]
    """The ids that `skip_special_tokens` leaves out of a text."""
    control_ids: frozenset[int]
    """The ids that a message's content must never encode to. They include the special ones."""
    dummy_space: bool
    """Whether encoding puts a space before a text, which decoding then takes off."""

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes. They are empty for an id beyond the vocabulary, as in a padded embedding table."""
        return self.token_bytes[token] if token < len(self.token_bytes) else b""

    def text_of(self, token: int) -> str:
        """For showing a token. Bytes that are only part of a character are escaped."""
        return self.bytes_of(token).decode(errors="backslashreplace")


def text_or_bytes(data: bytes) -> str | bytes:
    """A token's text, or its bytes if they are not whole characters."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
