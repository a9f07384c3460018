import csv
import io
import json
import tracemalloc

import pytest
from vocabularies import said, user

from tokenseam import TokenseamError
from tokenseam.dataset.rows import read_dataset

PAIRS = [('Name a "fruit", please.\nJust one.', " A plum; é"), ("1+1?", "2")]
CHATS = [[*user(question), said("assistant", answer)] for question, answer in PAIRS]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(names, rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows([names, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="set.txt", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_dataset(tmp_path / name, **options))

    return read


MESSAGES = [{"messages": chat} for chat in CHATS]
FORMS = {
    "messages": lines(*MESSAGES),
    "from Windows": "\ufeff" + lines(*MESSAGES).replace("\n", "\r\n\r\n"),
    "joined files": "".join("\ufeff" + lines(each) for each in MESSAGES),
    "array": json.dumps(MESSAGES),
    "indented array": json.dumps(MESSAGES, indent=2),
    "indented objects": "".join(json.dumps(each, indent=2) for each in MESSAGES),
    "sharegpt": lines(
        *({"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS)
    ),
    "alpaca": lines(*({"instruction": q, "input": "", "output": a, "text": "unused"} for q, a in PAIRS)),
    "listed prompt": lines(*({"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS)),
    "a number": lines({"question": PAIRS[0][0], "answer": PAIRS[0][1]}, {"question": "1+1?", "answer": 2}),
    "csv": table(["question", "answer"], PAIRS),
    "excel": "\ufeffOur data;\r\n;\r\n" + table(["Question ", "ANSWER"], PAIRS, delimiter=";") + ";\r\n",
    "tabs": table(["id", "prompt", "response"], [(7, *pair) for pair in PAIRS], delimiter="\t"),
    "chats in csv": table(["messages"], [[json.dumps(chat)] for chat in CHATS]),
}


@pytest.mark.parametrize("chunk", [3, 2**16])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_chats(read, form, chunk, monkeypatch, caplog):
    name = "set.json" if FORMS[form].lstrip("\ufeff")[0] in "[{" and chunk == 3 else "set.txt"
    monkeypatch.setattr("tokenseam.dataset.records._CHUNK", chunk)
    rows = read(FORMS[form], name)
    assert [row.messages for row in rows] == CHATS
    assert [(row.without_answer().messages, row.answer) for row in rows] == [(user(q), a) for q, a in PAIRS]
    assert not caplog.text


def test_parquet_is_read_and_its_rows_are_numbered(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(MESSAGES), path := tmp_path / "set.parquet")
    assert [(row.place, row.messages) for row in read_dataset(path)] == [
        (f"{path}, row {n}", CHATS[n - 1]) for n in (1, 2)
    ]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(TokenseamError, match="is not valid Parquet"):
        list(read_dataset(path))


def test_alpacas_input_system_and_history_are_kept(read):
    (row,) = read(lines({"system": "S", "history": [["a", "b"]], "instruction": "Sum", "input": "1 2", "output": "3"}))
    roles = ("system", "user", "assistant", "user", "assistant")
    assert row.messages == list(map(said, roles, ["S", "a", "b", "Sum\n\n1 2", "3"]))


def test_sharegpts_calls_and_tools_become_openais(read):
    function, call = {"name": "now", "parameters": {}}, {"name": "now", "arguments": {}}
    turns = [("human", "When?"), ("function_call", json.dumps(call)), ("observation", "noon")]
    (row,) = read(
        lines({"conversations": [{"from": f, "value": v} for f, v in turns], "tools": json.dumps([function])})
    )
    calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
    assert row.messages == [*user("When?"), calling, said("tool", "noon")]
    assert row.tools == [{"type": "function", "function": function}]


def test_raw_text_stays_raw(read):
    rows = read(lines({"prompt": "A:", "completion": " b"}, {"prompt": "A:"}, {"text": "Words"}))
    assert [(row.messages, row.prompt, row.answer, row.text) for row in rows] == [
        (None, "A:", " b", None),
        (None, "A:", None, None),
        (None, None, None, "Words"),
    ]


@pytest.mark.parametrize(
    ("more", "labels"),
    [
        ({}, [5, 6, 7]),
        ({"labels": [-100, 6, 7], "assistant_masks": [0, 0, 0]}, [-100, 6, 7]),
        ({"completion_mask": [0, 1, 1], "assistant_masks": [1, 1, 0]}, [-100, 6, -100]),
        ({"labels": [-100, 6, -100], "attention_mask": [1, 1, 0]}, [-100, 6]),
    ],
)
def test_masks_become_labels(read, more, labels):
    (row,) = read(lines({"input_ids": [5, 6, 7], **more}))
    assert (row.input_ids, row.labels) == ([5, 6, 7][: len(labels)], labels)


GOOD = lines(MESSAGES[0])
FAULTS = {
    "holds no rows": "\n\n",
    "has no header": "a,b\n1,2\n",
    "line 3: not valid JSON": GOOD + '\n{"messages": [\n' + GOOD * 3,
    "line 2: not valid JSON .Unterminated string": GOOD + '{"text": "cut',
    "line 2: not valid JSON .the array lacks": "[" + GOOD,
    "line 2: more follows the array": "[" + GOOD.strip() + "]\n[]",
    r"line 2: its columns \(role, content\)": GOOD + lines(*user("Hi")),
    "line 2: its messages must be a list": GOOD + lines({"messages": []}),
    "line 2: its messages are not valid JSON": table(["messages"], [[repr(CHATS[1])]]),
    "line 1: message 1 has the role 'User': write it as 'user'": lines({"messages": [said("User", "Hi")]}),
    "line 1: the question is empty": lines({"question": " ", "answer": "a"}),
    "line 1: the instruction is empty": lines({"instruction": None, "input": "a", "output": "b"}),
    "line 1: both instruction and question": lines({"instruction": "i", "question": "q", "answer": "a"}),
    "line 1: the answer is a list": lines({"question": "q", "answer": ["a"]}),
    "line 1: both output and answer": lines({"question": "q", "answer": "a", "output": "b"}),
    "line 2: two columns are named": "text,Text\na,b\n",
    "line 3: a cell is under no column": "question,answer\nq,a\nWell, q,a\n",
    "line 1: it has 2 input_ids, but 1 in labels": lines({"input_ids": [1, 2], "labels": [2]}),
    "line 1: its input_ids must be a list": lines({"input_ids": [[1, 2]]}),
    "line 1: its seq_lengths": lines({"input_ids": [1, 2], "seq_lengths": [1]}),
    'not UTF-8 .line 2.*"CSV UTF-8"': "text\nthé\n".encode("cp1252"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_with_its_line(read, cause):
    with pytest.raises(TokenseamError, match=f"set.txt,? .*{cause}"):
        read(FAULTS[cause])


def test_a_caller_may_go_on_after_a_bad_row(read):
    failed = []
    rows = read(GOOD + lines({"text": ""}) + GOOD, on_error=lambda line, error: failed.append(line))
    assert ([row.line for row in rows], failed) == ([1, 3], [2])


def test_an_unusual_role_is_named_once(read, caplog):
    read(GOOD + lines({"messages": [said("bot", "Hi")]}) * 2)
    assert [message.partition("set.txt, ")[2][:22] for message in caplog.messages] == ["line 2: the role 'bot'"]


@pytest.mark.parametrize("line", [1, 2])
def test_a_row_without_the_instruction_that_others_have_is_named_once(read, caplog, line):
    rows = [{"instruction": "Add", "input": "1, 1", "output": "2"}]
    read(lines(*rows * 2))
    rows.insert(line - 1, {"input": "1, 2", "output": "3"})
    read(lines(*rows * 2))
    (message,) = caplog.messages
    assert f"line {line}: the row has no instruction" in message


@pytest.mark.parametrize("row", [{"text": "Hi"}, {"messages": [*CHATS[0], *user("Hi")]}])
def test_an_answer_that_is_passed_over_is_named(read, caplog, row):
    read(lines(row | {"source": "web"}, MESSAGES[0] | {"output": "the same again"}, row | {"Response": "Hello"}))
    assert [message.partition("set.txt: ")[2] for message in caplog.messages] == [
        "these columns are not read: Response"
    ]


def test_a_call_in_parquet_has_only_its_own_arguments(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    calls = [{"function": {"name": "f", "arguments": {key: "a"}}} for key in ("city", "day")]
    chats = [[*user("Hi"), {"role": "assistant", "tool_calls": [call]}] for call in calls]
    parquet.write_table(pyarrow.table({"messages": chats}), path := tmp_path / "set.parquet")
    assert [row.messages for row in read_dataset(path)] == chats


def test_a_column_beside_a_question_is_named_once(read, caplog):
    read("question,context,answer\nq,c,a\nq,c,a\n")
    assert caplog.text.count("not read: context") == 1


@pytest.mark.parametrize(
    "write", [lambda rows: lines(*rows), json.dumps, lambda rows: table(["text"], map(dict.values, rows))]
)
def test_a_file_is_never_held_whole(tmp_path, write):
    (path := tmp_path / "set.txt").write_text(write([{"text": "word " * 400}] * 3000))
    tracemalloc.start()
    count = sum(1 for _ in read_dataset(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000
    assert peak < path.stat().st_size / 2
