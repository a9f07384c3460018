"""tokenizer.json, and vocab.json with merges.txt, run by `tokenizers`."""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokenseam.checkpoint.files import Checkpoint, read_text
from tokenseam.text.formats.config import FLAGS, TokenizerConfig
from tokenseam.text.formats.families import added_tokens, edge_ids, find_family
from tokenseam.text.formats.vocabulary import (
    PartsEncoder,
    Vocabulary,
    by_id,
    byte_level_bytes,
    single_ids,
    spaced_bytes,
    spelled_out,
)
from tokenseam.text.markers import Part


def load_tokenizer_json(source: Checkpoint, file: str, config: TokenizerConfig) -> Vocabulary:
    return _vocabulary(_parse(read_text(source.path(file))))


def lm_eval_encoder(saved: str, bos: str | None) -> Callable[[str], list[int]]:
    """Encode with another program's tokenizer.json as lm-eval does: with special tokens, unless a text has BOS."""
    tokenizer = _parse(saved)
    return lambda text: _encode(tokenizer, text, add_special_tokens=bos is None or not text.startswith(bos))


def _parse(saved: str) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_str(saved)
    # Settings left over from training would cut, pad or scramble a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE) and tokenizer.model.dropout:
        tokenizer.model.dropout = None
    return tokenizer


def load_vocab_and_merges(source: Checkpoint, file: str, config: TokenizerConfig) -> Vocabulary:
    ids = source.config(file)
    lines = read_text(source.path(str(PurePosixPath(file).with_name("merges.txt")))).split("\n")
    merges: list[Any] = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    token_bytes = by_id({token: byte_level_bytes(piece) for piece, token in ids.items()})
    family = find_family(file, token_bytes, config)
    added = added_tokens(family, config, token_bytes)
    # An added token keeps its id only if the model holds it.
    ids |= {entry.content: token for token, entry in added.items()}

    tokenizer = Tokenizer(models.BPE(ids, merges))
    if family.nfc:
        tokenizer.normalizer = normalizers.NFC()
    if config.flag("add_prefix_space", False):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        split = pre_tokenizers.Split(Regex(family.pattern), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([_added_token(entry) for entry in added.values()])
    prefix, suffix = edge_ids(config, family.named, ids, family.adds_bos)
    return replace(_vocabulary(tokenizer), prefix_ids=prefix, suffix_ids=suffix, named=family.named)


def _vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    added = tokenizer.get_added_tokens_decoder()
    token_bytes = _token_bytes(tokenizer)
    sample = tokenizer.encode("a")
    own = [index for index, is_added in enumerate(sample.special_tokens_mask) if not is_added]
    start, end = (own[0], own[-1] + 1) if own else (len(sample.ids),) * 2
    return Vocabulary(
        token_bytes=token_bytes,
        markers={entry.content: token for token, entry in added.items()},
        special_ids=frozenset(token for token, entry in added.items() if entry.special),
        encode=partial(_encode, tokenizer),
        parts_encoder=partial(_parts_encoder, tokenizer, token_bytes),
        dummy_space=bool(own) and token_bytes[sample.ids[start]].startswith(b" "),
        prefix_ids=sample.ids[:start],
        suffix_ids=sample.ids[end:],
    )


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Unlike `encode`, this call releases the interpreter's lock and tracks no offsets.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def _token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    steps = json.dumps([_state(tokenizer.decoder), _state(tokenizer.pre_tokenizer)])
    if any(f'"{kind}"' in steps for kind in ("WordPiece", "BPEDecoder", "CTC")):
        raise ValueError("its tokens have no fixed bytes, as those of byte-level and SentencePiece vocabularies do")
    is_byte_level = '"ByteLevel"' in steps
    byte_fallback = '"ByteFallback"' in steps or getattr(tokenizer.model, "byte_fallback", False)
    spell = byte_level_bytes if is_byte_level else partial(spaced_bytes, byte_fallback=byte_fallback)
    spelled = {token: spell(piece) for piece, token in tokenizer.get_vocab(with_added_tokens=False).items()}
    for token, entry in tokenizer.get_added_tokens_decoder().items():
        # Gemma lists its runs of `▁` as added tokens too, and they still spell spaces.
        if is_byte_level or entry.special or token not in spelled:
            spelled[token] = entry.content.encode()
    return by_id(spelled)


def _parts_encoder(
    tokenizer: Tokenizer, token_bytes: Sequence[bytes], forbidden: frozenset[int], dummy_space: bool
) -> PartsEncoder:
    """An encoder that text cannot get the forbidden ids from. It is a copy that knows them only by secret names."""
    steps = {"normalizer": _state(tokenizer.normalizer), "pre_tokenizer": _state(tokenizer.pre_tokenizer)}
    empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    twin = Tokenizer.from_str(json.dumps((steps if dummy_space else _without_dummy_space(steps)) | empty))
    twin.model = tokenizer.model

    secret, added = secrets.token_hex(16), tokenizer.get_added_tokens_decoder()
    aliases = {token: f"\0{secret}{token}\0" for token in forbidden}
    entries = {token: _added_token(entry) for token, entry in added.items()}
    for token, alias in aliases.items():
        like = added.get(token, AddedToken(alias))
        entries[token] = AddedToken(alias, lstrip=like.lstrip, rstrip=like.rstrip, normalized=False)
    twin.add_tokens(list(entries.values()))
    replacements = {twin.token_to_id(entry.content): [token] for token, entry in entries.items()}

    # A marker that is also an ordinary piece can still come out of text, and is then replaced by its characters.
    singles = single_ids(token_bytes, forbidden)
    for token in forbidden - {_unknown_id(tokenizer)}:
        if tokenizer.model.id_to_token(token) is not None:
            replacements[token] = spelled_out(token_bytes[token], singles) or [token]

    def encode(parts: Sequence[Part]) -> list[int]:
        text = "".join(part if isinstance(part, str) else aliases[part] for part in parts)
        return [token for found in _encode(twin, text) for token in replacements.get(found, (found,))]

    return encode


def _unknown_id(tokenizer: Tokenizer) -> Any:
    if isinstance(tokenizer.model, models.Unigram):
        return _state(tokenizer.model)["unk_id"]
    return tokenizer.token_to_id(tokenizer.model.unk_token or "")


def _without_dummy_space(step: Any) -> Any:
    if isinstance(step, list):
        return [_without_dummy_space(inner) for inner in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") in ("Prepend", "Strip"):
        return {"type": "Sequence", "normalizers": []}
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: off[key] if key in off else _without_dummy_space(value) for key, value in step.items()}


def _state(step: Any) -> Any:
    return None if step is None else json.loads(step.__getstate__())


def _added_token(entry: Any) -> AddedToken:
    return AddedToken(entry.content, **{flag: getattr(entry, flag) for flag in FLAGS})
