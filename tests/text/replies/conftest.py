"""Codecs for any template over a vocabulary of single bytes."""

from functools import cache

import pytest
from round_trip import write_vocabulary
from small_templates import CHANNEL_MARKERS, CHANNELS, MARKERS, template_of

from tokenseam import Codec


@pytest.fixture(scope="session")
def byte_codec(tmp_path_factory):
    def load(template, markers=MARKERS, **config):
        folder, markers = tmp_path_factory.mktemp("bytes"), ["<s>", "<|turn|>", "<|end|>", *markers]
        config |= {"bos_token": "<s>", "eos_token": "<|end|>", "chat_template": template}
        return Codec.load(write_vocabulary(folder, markers, **config))

    return load


@pytest.fixture(scope="session")
def form_codec(byte_codec):
    @cache
    def load(form, thinks=False, start="''", markers=MARKERS):
        if form == "channels":
            return byte_codec(CHANNELS, CHANNEL_MARKERS)
        return byte_codec(template_of(form, thinks, start), markers)

    return load
