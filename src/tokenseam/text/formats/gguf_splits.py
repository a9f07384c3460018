"""How text is cut into words before merges apply, by the name in a GGUF file's `tokenizer.ggml.pre`.

The patterns are in Oniguruma's syntax. Where llama.cpp splits otherwise than the source model, they follow llama.cpp,
so that a file gives the same ids in both engines.
"""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before has left. What lies between its matches is kept."""
    whole_words: bool = False
    """Whether a word that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    """Whether texts get BOS, where the file does not say."""
    is_byte_level: bool = True
    """Otherwise the tokens are spelled as SentencePiece's are, and merges run over whole lines."""


# `(?i:)` would also take the long s for an s.
_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+{after_signs}|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    """A capital starts a word. llama.cpp knows the case of ASCII letters only, and lets any other be either."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    word = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{word}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = (_words(_THREE_DIGITS),)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+", _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat mellum a.x-4.0": Split((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Split((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0": Split(_LLAMA3, whole_words=True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": Split(_LLAMA3),
    "glm4 glm5": Split(_LLAMA3, whole_words=True),
    "minicpm5": Split((_THREE_DIGITS, _words(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez kormo solar-open grok-2": Split((_words(_DIGIT),)),
    "bailingmoe bailingmoe2": Split((_words(_DIGIT),)),
    "qwen35": Split((_words(_DIGIT, letters=r"\p{L}\p{M}"),)),
    "seed-coder": Split((_words(_DIGIT, after_signs=""),)),
    "tekken pixtral": Split((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": Split((_cased_words(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "deepseek-coder": Split(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense": Split(_DEEPSEEK_V3),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gemma4": Split((), adds_bos=True, is_byte_level=False),
}
SPLITS = {name: split for names, split in _BY_NAMES.items() for name in names.split()}
