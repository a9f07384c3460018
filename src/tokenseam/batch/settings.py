"""What decides the replies besides the rows. Each line of the output holds it, so that no file mixes two runs."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tokenseam.batch.reply_file import WAY_OUT, ReplyFile, digest
from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams

_LONGEST_VALUE = 80


def chosen_params(params: SamplingParams) -> dict[str, Any]:
    """Only those that were set, so that a release that adds an option still resumes older files."""
    defaults = asdict(SamplingParams())
    return {name: value for name, value in asdict(params).items() if value != defaults[name]}


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A long value, such as a schema or a list of banned words, is stored as its digest."""
    texts = {name: json.dumps(value) for name, value in settings.items() if value is not None}
    # The digest is of the text, since the order of a schema's properties is that of the output.
    return {name: json.loads(text) if len(text) <= _LONGEST_VALUE else digest(text) for name, text in texts.items()}


def check_same_settings(replies: ReplyFile, settings: Mapping[str, Any]) -> None:
    then = settings if replies.settings is None else replies.settings
    changes = [
        f"{name} was {_shown(then, name)} and is {_shown(settings, name)}"
        for name in {**then, **settings}
        if then.get(name) != settings.get(name)
    ]
    if changes:
        raise TokenseamError(
            f"{replies.path} was begun with other settings ({'; '.join(changes)}): use the same ones, {WAY_OUT}"
        )


def _shown(settings: Mapping[str, Any], name: str) -> str:
    return json.dumps(settings[name], ensure_ascii=False) if name in settings else "not set"
