"""`tokens --dataset` and `check --dataset`."""

import json

import pytest
from byte_model import ASSISTANT, BOS, END, USER

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "data.csv").write_text("question,answer\nHi,Yes\nHi,No\nHi,Perhaps\n")
    return path


def test_rows_are_shown_with_what_is_learned(command, byte_model, data):
    out = command("tokens", byte_model, "--dataset", data, "--rows", 1).out
    assert out.endswith(
        "\nline 2: 10 tokens, 4 learned\n<s><|user|>Hi<|end|><|assistant|>⟦Yes<|end|>⟧\n\n"
        "rows: 3, examples: 3, tokens: 33, learned: 15 (45%)\n"
        "tokens in an example: min 9, median 10, p90 14, p99 14, max 14\n"
    )


def test_the_output_is_tokenized_and_is_read_back_as_it_is(command, byte_model, data, tmp_path):
    rows, again = tmp_path / "rows.jsonl", tmp_path / "again.jsonl"
    summary = json.loads(command("tokens", byte_model, "--dataset", data, "--output", rows, "--json").out)["dataset"]
    first = {"input_ids": [BOS, USER, *b"Hi", END, ASSISTANT, *b"Yes", END], "labels": [-100] * 6 + [*b"Yes", END]}
    assert json.loads(rows.read_text().split("\n")[0]) == first | {"attention_mask": [1] * 10}
    assert (summary["rows"], summary["lengths"]["max"], summary["shown"][0]) == (3, 14, {"line": 2, **first})
    assert command("tokens", byte_model, "--dataset", rows, "--output", again).status == 0
    assert again.read_text() == rows.read_text()


def test_a_bad_row_leaves_the_old_output_and_no_other_file(command, byte_model, data, tmp_path):
    (rows := tmp_path / "out" / "rows.jsonl").parent.mkdir()
    rows.write_text("old")
    data.write_text(data.read_text() + ",Yes\n")
    assert command("tokens", byte_model, "--dataset", data, "--output", rows).refused("line 5: the question is empty")
    assert [each.read_text() for each in rows.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tokens --output a.jsonl", "add --dataset"),
        ("tokens --dataset a.jsonl --chat", "--dataset is the whole input"),
        ("tokens --dataset a.jsonl --output a.jsonl", "would replace the data set"),
        ("tokens --dataset a.jsonl --output a.parquet", "ends with .jsonl"),
        ("tokens --dataset b.jsonl", "b.jsonl cannot be read"),
        ("check --max-length 5", "add --dataset"),
        ("check --dataset b.jsonl", "b.jsonl cannot be read"),
    ],
)
def test_wrong_options(command, byte_model, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setattr("tokenseam.audit.model.loaders.find_spec", lambda name: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('{"text": "a"}')
    name, *options = arguments.split()
    assert command(name, byte_model, *options).refused(cause)


@pytest.mark.parametrize(
    "text",
    [
        (json.dumps({"messages": CHAT}) + "\n") * 2,
        *map(json.dumps, ([{"messages": CHAT}], [{"conversations": SHAREGPT}], {"conversations": SHAREGPT}, SHAREGPT)),
    ],
)
def test_messages_points_a_data_set_to_its_option(command, byte_model, tmp_path, text):
    (tmp_path / "chats.json").write_text(text)
    assert command("tokens", byte_model, "--messages", tmp_path / "chats.json").refused("--dataset")


def test_check_fails_on_an_error_in_the_rows(command, byte_model, data, monkeypatch):
    monkeypatch.setattr("tokenseam.audit.model.loaders.find_spec", lambda name: None)
    assert command("check", byte_model, "--dataset", data, "--max-length", 14).status == 0
    ended = command("check", byte_model, "--dataset", data, "--max-length", 13)
    assert ended.status == 1
    assert ended.out.startswith("error: data-length\n  In 1 of 3 rows, an answer is cut")
    assert "data.csv, line 4" in ended.out
