"""A GGUF vocabulary gives the ids that llama.cpp gives, on seeded random text."""

import ctypes
import random
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from gguf import TokenType
from gguf_models import gguf_path, write_gguf
from tokenizers.pre_tokenizers import ByteLevel

from tokenseam import Codec
from tokenseam.checkpoint.gguf_library import GgufModel
from tokenseam.text.formats.gguf_splits import SPLITS

# Something of each class of characters that a pattern tells apart.
ATOMS = [
    *"aZéÉǅʰж写カひ한ſ\u0301\u093e07½٣Ⅷ.,/_-'\"$+<>^`|~€。’🦩▁\u200d\ufffd\0\x1c\x7f\ue000\u0378",
    *"    \n\n\r\t\v\x85\xa0\u2003\u2028\u3000",
    *("'s", "'S", "'ll", "'Re", "'ſ", "the", " The", "HTTP", "12345", "  7", "  ", "\r\n", "\n\n\n"),
]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# Some overlap, so that the order in which they are looked for shows.
MARKERS = {
    **dict.fromkeys(["<s>", "</s>", "<|endoftext|>", "<|im_end|>"], TokenType.CONTROL),
    "<unk>": TokenType.UNKNOWN,
    **dict.fromkeys(["<tool>", "ol>the.", "\t\t", "\t\t\t"], TokenType.USER_DEFINED),
}


def texts(count, atoms, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(atoms, k=rng.randint(1, 12))) for _ in range(count)]


def assert_same_ids(path, samples):
    codec, model, ids = Codec.load(path), GgufModel(path, vocab_only=True), (ctypes.c_int32 * 4096)()

    def theirs(text, is_added):
        data = text.encode()
        return ids[: model.library.llama_tokenize(model.vocab, data, len(data), ids, len(ids), is_added, True)]

    for text in samples:
        assert codec.encode(text, False) == theirs(text, False), text
    assert codec.encode("a") == theirs("a", True)
    return codec, model


def write_vocabulary(path, pieces, markers=MARKERS, name="model", **more):
    types = dict.fromkeys(pieces, TokenType.NORMAL) | markers
    types |= {piece: TokenType.BYTE for piece in BYTES if piece in types}
    ids = {piece: token for token, piece in enumerate(types)}
    values = {"tokens": list(types), "token_type": list(map(int, types.values()))}
    values |= {"bos_token_id": ids["<s>"], "eos_token_id": ids["</s>"]} | more
    return write_gguf(path, {f"tokenizer.ggml.{key}": value for key, value in values.items()} | {"general.name": name})


def byte_level(text):
    return ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


def spaced(text):
    return text.replace(" ", "▁")


@cache
def merged(spell):
    """Pieces and their merges. Any two neighbouring characters can merge, so a wrong cut between them shows."""
    rng, alphabet = random.Random(0), list(dict.fromkeys(map(spell, "".join(ATOMS))))
    pairs = [(each[:end], each[end]) for each in alphabet for end in range(1, len(each))]
    neighbours = [(left, right) for left in alphabet for right in alphabet]
    pairs += rng.sample(neighbours, len(neighbours))
    longer = Counter(pair for text in texts(300, ATOMS, 1) for pair in pairwise(map(spell, text)))
    pairs += [(left + right, rng.choice(alphabet)) for left, right in longer]
    return [left + right for left, right in pairs], [f"{left} {right}" for left, right in pairs]


@pytest.mark.parametrize("pre", sorted(SPLITS.keys() - {"gemma4"}))
def test_each_split_pattern(tmp_path, pre):
    pieces, merges = merged(byte_level)
    # No merge leads to these words.
    pieces = [*sorted(ByteLevel.alphabet()), *pieces, "HTTP", "ĠThe"]
    path = write_vocabulary(tmp_path / "a.gguf", pieces, model="gpt2", pre=pre, merges=merges)
    assert_same_ids(path, texts(300, [*ATOMS, *MARKERS], seed=pre))


def test_the_random_texts_tell_all_the_patterns_apart(tmp_path):
    pieces, merges = merged(byte_level)
    pieces, seen = [*sorted(ByteLevel.alphabet()), *pieces, "HTTP", "ĠThe"], set()
    names = {split[:2]: pre for pre, split in SPLITS.items() if split.is_byte_level}.values()
    for pre in names:
        codec = Codec.load(write_vocabulary(tmp_path / f"{pre}.gguf", pieces, model="gpt2", pre=pre, merges=merges))
        seen.add(str([codec.encode(text, False) for text in texts(300, ATOMS)]))
    assert len(seen) == len(names)


def test_the_manual_lists_each_pattern():
    manual = (Path(__file__).parents[3] / "docs" / "gguf.md").read_text()
    assert [name for name in SPLITS if f"`{name}`" not in manual] == []


def test_merges_that_repeat_or_lead_to_no_token_and_bytes_with_none(tmp_path):
    pieces = [*sorted(set(ByteLevel.alphabet()) - {"x"}), "ab", "bc", "cda"]
    merges = ["a b", "c d", "b c", "a b", "cd a", "nothing", "d q", f"{'q' * 20} {'d' * 20}"]
    path = write_vocabulary(tmp_path / "a.gguf", pieces, model="gpt2", pre="gpt-2", merges=merges)
    assert_same_ids(path, texts(300, "abcdxq"))


@pytest.mark.parametrize(
    "options",
    [
        {"model": "gemma4"},
        {"model": "gemma4", "add_bos_token": False, "add_eos_token": True},
        {"model": "gpt2", "pre": "gemma4", "metaspace.prepend_scheme": "first"},
    ],
    ids=str,
)
def test_merges_over_whole_lines(tmp_path, options):
    pieces, merges = merged(spaced)
    # The emoji falls back to bytes, and no merge leads to the run of newlines.
    pieces = [each for each in (*BYTES, *spaced("".join(ATOMS)), *pieces, "\n" * 4) if not {"🦩", "\0"} & set(each)]
    merges = [merge for merge in merges if not {"🦩", "\0"} & set(merge)]
    path = write_vocabulary(tmp_path / "a.gguf", pieces, merges=merges, **options)
    assert_same_ids(path, texts(1000, [*ATOMS, *MARKERS]))


@pytest.mark.parametrize(
    "options", [{}, {"add_space_prefix": False, "add_bos_token": False}, {"name": "Phi3"}], ids=str
)
def test_pieces_with_scores(tmp_path, options):
    rng = random.Random(0)
    # The emoji is in longer pieces, and has none of its own. Many scores are tied.
    singles = [each for each in spaced("".join(ATOMS)) if each != "🦩"]
    pieces = [each for each in dict.fromkeys([*BYTES, *singles, *merged(spaced)[0]]) if "\0" not in each]
    scores = [float(-rng.randrange(50)) for _ in [*pieces, *MARKERS]]
    markers = {each: kind for each, kind in MARKERS.items() if each.strip() or "name" not in options}
    path = write_vocabulary(tmp_path / "a.gguf", pieces, markers, model="llama", scores=scores, **options)
    assert_same_ids(path, texts(1000, [*ATOMS, *MARKERS]))


@pytest.mark.parametrize(
    "spellings",
    [
        "<|end|> <|eot_id|> <|eom_id|> <end_of_turn> <eos> [EOS] <｜end▁of▁sentence｜> <|start_header_id|>",
        "<|end|> <|return|> <|call|> <|start|>",
        "<|end|> <|calls|> <|flush|>",
        "<eos> <turn|> <|tool_response> <|turn>",
    ],
)
def test_the_ends_are_llama_cpps(tmp_path, spellings):
    markers = MARKERS | dict.fromkeys(spellings.split(), TokenType.CONTROL)
    path = write_vocabulary(tmp_path / "a.gguf", BYTES, markers, model="llama", eos_token_id=256)
    codec, model = assert_same_ids(path, [])
    ends = {token for token in range(model.vocab_size) if model.library.llama_vocab_is_eog(model.vocab, token)}
    assert codec.stop_token_ids == ends


@pytest.mark.parametrize("name", ["baichuan", "deepseek-coder", "gpt-2", "llama-spm", "phi-3"])
def test_real_vocabularies(shared, name):
    codec, rng = Codec.load(path := gguf_path(shared, name)), random.Random(0)
    words = [data.decode(errors="ignore") for data in rng.sample(codec.table.token_bytes, 100)]
    assert_same_ids(path, texts(1000, [*ATOMS, *words, *list(codec.files.vocabulary.markers)[:30]]))
