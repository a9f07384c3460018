"""A tiktoken file, with a token in base64 and its rank on each line, run by `tiktoken`."""

import base64
import unicodedata

from tiktoken import Encoding

from tokenseam.checkpoint.files import Checkpoint, read_text
from tokenseam.text.formats.config import TokenizerConfig
from tokenseam.text.formats.families import added_tokens, edge_ids, find_family
from tokenseam.text.formats.vocabulary import Vocabulary, by_id, segmented_vocabulary


def load_tiktoken(source: Checkpoint, file: str, config: TokenizerConfig) -> Vocabulary:
    fields = read_text(source.path(file)).split()
    ranks = dict(zip(map(base64.b64decode, fields[::2]), map(int, fields[1::2]), strict=True))
    spelled = {rank: data for data, rank in ranks.items()}
    if len(spelled) < len(ranks) or not all(bytes([byte]) in ranks for byte in range(256)):
        raise ValueError("it repeats a rank or lacks a byte")
    ordinary = by_id(spelled)
    family = find_family(file, ordinary, config)
    added = added_tokens(family, config, ordinary)
    ids = {entry.content: token for token, entry in added.items()}
    encoding = Encoding(file, pat_str=family.pattern, mergeable_ranks=ranks, special_tokens={})
    prefix, suffix = edge_ids(config, family.named, ids, family.adds_bos)
    return segmented_vocabulary(
        by_id(spelled | {token: spelling.encode() for spelling, token in ids.items()}),
        ids,
        # `encode` raises where `encode_ordinary` panics.
        lambda text: encoding.encode(unicodedata.normalize("NFC", text) if family.nfc else text),
        special_ids=frozenset(token for token, entry in added.items() if entry.special),
        prefix_ids=prefix,
        suffix_ids=suffix,
        named=family.named,
    )
