"""Turns ids into text one at a time: characters that span tokens, hidden special tokens and the dummy space."""

from codecs import utf_8_decode
from collections.abc import Sequence

from tokenseam.text.reply import Reply
from tokenseam.text.table import TokenTable


def hidden_ids(table: TokenTable, reply: Reply, skip_special_tokens: bool) -> frozenset[int]:
    """The ids left out of the text. A reasoning block's markers stay, since its edges are found in the text."""
    if not skip_special_tokens:
        return frozenset()
    hidden = table.special_ids - reply.shown_ids if reply.shown_ids else table.special_ids
    if reply.reasoning is None:
        return hidden
    markers = (reply.reasoning.opener + reply.reasoning.closer).encode()
    return frozenset(token for token in hidden if table.bytes_of(token) not in markers)


def prompt_ending(table: TokenTable, prompt_ids: Sequence[int], characters: int) -> tuple[str, bytes]:
    """At least the prompt's last `characters`, and the bytes of a character that it leaves for the output to end."""
    # A character takes at most four bytes. Two more are read: an unfinished last one, and a first that may be cut.
    start, missing = len(prompt_ids), 4 * (characters + 2)
    while start and missing > 0:
        start -= 1
        # A run of whitespace, however long, stands for one space of a phrase.
        missing -= len(b"".join(table.bytes_of(prompt_ids[start]).split()))
    data = b"".join(map(table.bytes_of, prompt_ids[start:]))
    text, used = utf_8_decode(data, "replace", False)
    return text, data[used:]


def decode_token(unfinished: bytes, data: bytes, is_last: bool) -> tuple[str, bytes, int]:
    """The characters that a token's `data` completes, the bytes left over, and where in those characters it starts."""
    start = 0
    if unfinished:
        broken = unfinished.decode(errors="replace")
        # The token starts after the unfinished character if it does not continue it.
        if data and (unfinished + data[:1]).decode(errors="replace") == broken + data[:1].decode(errors="replace"):
            start = len(broken)
        data = unfinished + data
    text, used = utf_8_decode(data, "replace", is_last)
    return text, data[used:], start
