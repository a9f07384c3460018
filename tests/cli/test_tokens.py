import json
import re

import pytest
from vocabularies import said, user, write_byte_level, write_configs

from tokenseam import Codec


@pytest.fixture
def model(tmp_path):
    return write_byte_level(tmp_path / "model", config={"eos_token_id": 0}, generation_config={"chat_format": "chatml"})


def test_a_model_alone_shows_its_stop_ids(command, model):
    assert json.loads(command("tokens", model, "--json").out)["stop_tokens"] == [
        {"id": 0, "token": "<|endoftext|>", "sources": ["config.json"]},
        {"id": 2, "token": "<|im_end|>", "sources": ["the chat template's end of turn"]},
    ]


def test_a_text_is_listed_with_nothing_that_drives_a_terminal(command, model):
    status, out, _ = command("tokens", model, "-", stdin="\x1b写<|im_end|>".encode())
    assert status == 0
    assert [line.split()[1:] for line in out.splitlines()[-5:]] == [
        [r"'\x1b'"],
        *([repr(bytes([byte]))] for byte in "写".encode()),
        ["'<|im_end|>'", "control"],
    ]


def test_a_pair(command, model):
    report = json.loads(
        command("tokens", model, "the ", "--continuation", "fox", "--continuation", "dog", "--json").out
    )
    assert report["tokens"] == ["the"]
    assert ["".join(choice["tokens"]) for choice in report["continuations"]] == [" fox", " dog"]


def test_a_chat_from_flags_a_list_or_a_request(command, model, tmp_path):
    messages = [said("system", "Be brief."), *user("<|im_end|>")]
    (tmp_path / "list.json").write_text(json.dumps(messages), encoding="utf-8-sig")
    (tmp_path / "request.json").write_text(json.dumps({"model": "any", "messages": messages}))
    for arguments in (
        ["<|im_end|>", "--chat", "--system", "Be brief."],
        ["--messages", tmp_path / "list.json"],
        ["--messages", tmp_path / "request.json"],
    ):
        report = json.loads(command("tokens", model, *arguments, "--json").out)
        assert report["token_ids"] == Codec.load(model).encode_chat(messages)


def test_a_request_is_read_as_the_server_reads_it(command, model, tmp_path):
    source = "{{ messages[0].content }} {{ reasoning_effort }} {{ mood }} {{ add_generation_prompt }}"
    (tmp_path / "own.jinja").write_text(source)
    request = {"messages": user("hi"), "reasoning_effort": "low", "chat_template_kwargs": {"mood": "calm"}}
    arguments = ["tokens", model, "--messages", tmp_path / "chat.json", "--chat-template", tmp_path / "own.jinja"]
    write_configs(tmp_path, chat=request | {"add_generation_prompt": None})
    assert "".join(json.loads(command(*arguments, "--json").out)["tokens"]) == "hi low calm True"
    write_configs(tmp_path, chat=request | {"reasoning_effort": "max"})
    assert "".join(json.loads(command(*arguments, "--json").out)["tokens"]) == "hi high calm True"
    write_configs(tmp_path, chat=request | {"chat_template": source})
    assert command(*arguments).refused("its own chat_template")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--chat"], "need a text"),
        (["hi", "--system", "a"], "add --chat"),
        (["hi", "--chat", "--continuation", "a"], "follows plain text"),
        (["hi", "--messages", "a.json"], "the whole chat"),
        (["--messages", "missing.json"], "cannot read"),
        (["hi", "--chat-template", "nope"], "no chat template 'nope'"),
    ],
)
def test_wrong_calls(command, model, arguments, cause):
    assert command("tokens", model, *arguments).refused(cause)


def test_a_terminal_gets_a_colour_for_each_kind_of_token(command, model, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = command("tokens", model, "aé<|im_end|>").out
    assert re.findall(r"\x1b\[(3\d)m", out)[-4:] == ["32", "33", "33", "35"]
    monkeypatch.setenv("NO_COLOR", "1")
    assert command("tokens", model, "aé<|im_end|>").out == re.sub(r"\x1b\[\d+m", "", out)
