"""Command lines and config files that were written for `vllm serve`."""

import json
import re
import shlex

import pytest
from typer.main import get_command

from tokenseam import TokenseamError
from tokenseam.cli import app
from tokenseam.cli.vllm_flags import SHORT_FLAGS, VLLM_FLAGS

SERVE = get_command(app).commands["serve"]


def parsed(line):
    """The options that differ from their defaults."""
    given, defaults = (SERVE.make_context("serve", words).params for words in (shlex.split(line), []))
    return {name: value for name, value in given.items() if value != defaults[name]}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: (tmp_path / "serve.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("m --served-model-name a b --served-model-name c", {"served_model_name": ["a", "b", "c"]}),
        ("--served-model-name a m", {"served_model_name": ["a"]}),
        ("--api-key one two m --port 1", {"api_key": ["one", "two"], "port": 1}),
        ("--api-key=-one --trust-remote-code m", {"api_key": ["-one"], "trust_remote_code": True}),
        ("--port 1 -- m", {"port": 1}),
        ("m --max-model-len 8k", {"max_model_len": 8000}),
        ("m --max_model_len=8K", {"max_model_len": 8192}),
        ("m --max-model-len 25.6k", {"max_model_len": 25_600}),
        ("m --max-model-len -1", {}),
        ("m --max-model-len auto --dtype float", {"dtype": "float32"}),
        ("m --log-level WARNING --no-prompt-lookup", {"log_level": "warning", "prompt_lookup": False}),
        (
            "m --default-chat-template-kwargs.enable_thinking false --default-chat-template-kwargs.a.b=x",
            {"default_chat_template_kwargs": '{"enable_thinking": false, "a": {"b": "x"}}'},
        ),
        ("-tp 1 --enforce-eager m -O3 --limit-mm-per-prompt.image 0 --cudagraph-capture-sizes 1 2", {}),
    ],
)
def test_vllms_spellings(line, options):
    assert parsed(line) == {"model": "m"} | options


def test_each_flag_that_is_not_needed_is_named_once_with_the_reason(capsys):
    parsed("m --enable-auto-tool-choice --tensor-parallel-size 1 --tool-call-parser hermes --reasoning-parser qwen3")
    parsers, parallel = capsys.readouterr().err.splitlines()
    assert "--enable-auto-tool-choice, --tool-call-parser, --reasoning-parser are not needed: the chat" in parsers
    assert "--tensor-parallel-size is not needed" in parallel


def test_the_table_shadows_no_flag_and_explains_each():
    assert VLLM_FLAGS.keys().isdisjoint(name for each in SERVE.params for name in each.opts)
    assert VLLM_FLAGS.keys() >= set(SHORT_FLAGS.values())
    assert all(bool(rule.reason) == bool(rule.values or not rule.way_out) for rule in VLLM_FLAGS.values())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-tp 4", "--tensor-parallel-size 4 is not supported: .* --backend"),
        ("--quantization awq --seed 1", "awq is not supported: use --dtype int8 .*; --seed is not supported: send"),
        ("--enable-lora --lora-modules a=b c=d", "name the adapter as MODEL"),
        ("--hf-token secret", "^--hf-token is not supported: set HF_TOKEN$"),
        ("--max-model-lem 5", r"no flag --max-model-lem \(did you mean --max-model-len\?\)"),
        ("--omni", "no flag --omni: .* --backend"),
        ("--api-key --port 1", "--api-key needs a value"),
        ("--tool-call-parser", "needs a value"),
        ("--compilation-config.a 1 --compilation-config.a.b 2", "has a value of its own"),
        ("--override-generation-config {temperature:0}", "is not JSON"),
        ("--default-chat-template-kwargs []", "is not a JSON object"),
        ("""--override-generation-config '{"max_tokens": 5}'""", "cannot set max_tokens: use .*max_new_tokens"),
        ("--override-generation-config.top_p 2", "--override-generation-config: top_p must be"),
        ("--override-generation-config.presence_penalty 3", "presence_penalty must be"),
        ("--override-generation-config.max_new_tokens 0", "max_new_tokens must be a whole number of at least 1"),
        ("--generation-config ./folder", "takes auto or vllm"),
        ("--ssl-keyfile key.pem", "needs --ssl-certfile"),
        ("--ssl-certfile missing.pem", "cannot use missing.pem for TLS"),
        ("--ssl-certfile ''", "for TLS"),
        ("--config missing.yaml", "cannot read missing.yaml"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_a_model_is_looked_for(line, cause):
    with pytest.raises(TokenseamError, match=cause):
        app(["serve", "m", *shlex.split(line)], standalone_mode=False)


FILE = """\
model: from/file
port: 6379
api-key: 0123
revision: 1.10
served_model_name: [one, no]
trust-remote-code: true
prompt-lookup: false
allow-control-text: false
tensor-parallel-size: 1
max-model-len: 4K
override-generation-config:
  temperature: 0.5
"""


@pytest.mark.parametrize("data", [FILE, "\ufeff" + FILE.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_config_file_gives_values_as_typed_and_the_command_line_wins(config, data):
    config(data)
    options = parsed("--config serve.yaml")
    assert json.loads(options.pop("override_generation_config")) == {"temperature": 0.5}
    assert options == {
        "config": "serve.yaml",
        "named_model": "from/file",
        "port": 6379,
        "api_key": ["0123"],
        "revision": "1.10",
        "served_model_name": ["one", "no"],
        "trust_remote_code": True,
        "prompt_lookup": False,
        "max_model_len": 4096,
    }
    options = parsed("m --api-key new --prompt-lookup --config serve.yaml --port 1")
    assert [options.get(name) for name in ("model", "named_model", "api_key", "prompt_lookup", "port")] == [
        *("m", None, ["new"], True, 1)
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "holds no settings"),
        ("--port 1", "holds no settings"),
        ("port: 1\n\napi-key: a: secret", "line 3, is not valid YAML"),
        ("port: \0", "is not valid YAML"),
        ("port: 1\nprot: 2", "line 2: serve has no flag --prot"),
        ("max-model-len: 1\nmax_model_len: 2", "line 2: max_model_len is also set in line 1"),
        ("api-key:", "line 1: api-key needs one value"),
        ("api-key: []", "line 1: api-key needs one value"),
        ("port: [1, 2]", "port needs one value"),
        ("trust-remote-code: never", "must be true or false"),
        ("enable-prefix-caching: false", "--no-enable-prefix-caching is not supported"),
        ("default-chat-template-kwargs: {day: 2024-01-01}", "put dates and tags in quotes"),
        ("config: serve.yaml", "cannot name another"),
        ("port: 1".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_wrong_config_file_is_refused_with_its_line(config, data, cause):
    config(data)
    with pytest.raises(TokenseamError, match=re.escape(cause)) as caught:
        parsed("m --config serve.yaml")
    assert "secret" not in str(caught.value)
