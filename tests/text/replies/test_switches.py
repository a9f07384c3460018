"""A request's settings for reasoning, under the names and levels of each template."""

import pytest
from byte_model import write_byte_model

from tokenseam import Codec
from tokenseam.text.replies.switches import reasoning_variables

SETTINGS = [(None, None), (False, "none"), (True, None), (True, "minimal"), (True, "max")]
MESSAGES = "{% for m in messages %}{{ m.thinking }}{{ m.content }}{% endfor %}"


def switched(*names):
    return [{}, dict.fromkeys(names, False), *[dict.fromkeys(names, True)] * 3]


def levels(off, minimal, most):
    return [{"reasoning_effort": each} if each else {} for each in (None, off, None, minimal, most)]


def variables(codec):
    return [reasoning_variables(codec, *each) for each in SETTINGS]


@pytest.mark.parametrize(
    ("reads", "expected"),
    [
        ("", [{}] * 5),
        ("{{ '<think>' if enable_thinking }}", switched("enable_thinking")),
        ("{{ '<think>' if thinking }}", switched("thinking")),
        ("{{ reasoning_effort }}", levels("low", "low", "high")),
        ("{{ reasoning_effort in ('none', 'max') }}", levels("none", "low", "max")),
        ("{{ raise_exception('No.') if reasoning_effort not in ('none', 'high') }}", levels("none", "high", "high")),
    ],
)
def test_each_kind_of_switch(tmp_path, reads, expected):
    assert variables(Codec.load(write_byte_model(tmp_path, MESSAGES + reads))) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen-Qwen3-0.6B", switched("enable_thinking")),
        ("google-gemma-4-31B-it", switched("enable_thinking")),
        ("deepseek-ai-DeepSeek-V3.2", switched("enable_thinking", "thinking")),
        ("openai-gpt-oss-120b", levels("low", "low", "high")),
        ("upstage-Solar-Open-100B", levels("minimal", "minimal", "high")),
        ("Kimi-K2-Thinking", [{}] * 5),
    ],
)
def test_real_templates(shared, tmp_path, name, expected):
    assert (
        variables(Codec.load(write_byte_model(tmp_path), next(shared.glob(f"templates/**/{name}.jinja")))) == expected
    )
