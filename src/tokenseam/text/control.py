"""Which ids are control ids: the special, stop and role ids, and the markers that the chat template writes."""

import re
from collections.abc import Iterable

from tokenseam.text.markers import Markers
from tokenseam.text.model_files import ModelFiles

_ROLE_MARKER = re.compile(r"<[|｜][^\s<>|｜]+[|｜]>")
_LETTER, _PUNCTUATION = re.compile(r"[^\W\d_]"), re.compile(r"[^\w\s]|_")


def special_ids(files: ModelFiles) -> frozenset[int]:
    """The ids that the vocabulary flags as special, and the markers that a config names so."""
    markers = files.vocabulary.markers
    named = {*files.config.specials, *files.named.values()}
    return files.vocabulary.special_ids | {markers[spelling] for spelling in named & markers.keys() if spelling.strip()}


def written_ids(files: ModelFiles, texts: Iterable[str]) -> frozenset[int]:
    """The markers in a template's source and output. Added tokens such as `.`, a digit or `ü` stay text."""
    markers = files.vocabulary.markers
    tags = Markers({each: markers[each] for each in markers if _LETTER.search(each) and _PUNCTUATION.search(each)})
    return frozenset(token for text in texts for token in tags.find(text))


def markers_left_to_code(files: ModelFiles, texts: Iterable[str]) -> list[str]:
    """The markers in a template's output that the files lack, if the tokenizer has code that may define them."""
    if not files.config.options.get("auto_map") or files.vocabulary_format == "GGUF":
        return []
    written = dict.fromkeys(marker for text in texts for marker in _ROLE_MARKER.findall(text))
    return [marker for marker in written if marker not in files.vocabulary.markers]


def control_markers(files: ModelFiles, control_ids: frozenset[int]) -> Markers:
    """The control ids that text could spell. A stop id that is ordinary text, such as a newline, stays text."""
    markers = {**files.vocabulary.markers, **{files.spelling_of(token): token for token in files.role_ids}}
    return Markers({each: token for each, token in markers.items() if token in control_ids and each.strip()})
