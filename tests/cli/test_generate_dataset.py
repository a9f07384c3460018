import json
import shutil
import signal
import subprocess
import sys
import weakref
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest
from byte_model import ASSISTANT, BOS, END, SIZE, SYSTEM, TEMPLATE, USER, write_byte_model
from fakes import random_model
from filelock import FileLock
from server import tool_model
from serving import Script, fake_pipeline, serve_pipeline
from stored_formats import MODEL, write_inputs

from tokenseam import Codec
from tokenseam.dataset.rows import read_dataset
from tokenseam.engine.generation import Generation

SAMPLED = ["--seed", 7, "--temperature", 1, "--max-tokens", 12, "--stop", "e", "--stop", "a"]
SAMPLE = Path(__file__).parents[1] / "released" / "0.1.0" / "replies.jsonl"
KILLED_AFTER_FIVE_ROWS = """
import os, signal, sys
from tokenseam.batch.reply_file import ReplyFile
from tokenseam.cli import main

append, written = ReplyFile.append, []
def append_or_die(self, record):
    append(self, record)
    written.append(record)
    if len(written) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
ReplyFile.append = append_or_die
main(sys.argv[1:])
"""


def write_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def prompts(tmp_path):
    return write_rows(tmp_path / "prompts.jsonl", [{"id": at, "prompt": f"Row {at % 12}:"} for at in range(24)])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "replies.jsonl"


@pytest.fixture
def generate(command, byte_model, prompts, output):
    def run(*options, model=byte_model, dataset=prompts, output=output):
        return command("generate", model, "--dataset", dataset, "--output", output, *options)

    return run


@pytest.fixture
def pipeline(monkeypatch, byte_model):
    """A fake model takes the place of any that is loaded."""
    pipeline = fake_pipeline(Codec.load(byte_model), random_model(SIZE), window=64)
    monkeypatch.setattr("tokenseam.cli.generate_dataset.load_pipeline", lambda **_: pipeline)
    return pipeline


def test_each_row_gets_what_the_single_command_gives_with_its_seed(generate, command, byte_model, prompts, output):
    status, out, err = generate(*SAMPLED, "-n", 2, "--logprobs", 1)
    rows = read(output)
    cut = sum(any(each["finish_reason"] == "length" for each in row["outputs"]) for row in rows)
    assert (status, out) == (0, f"{output}: 24 of 24 rows answered, {cut} cut short\n")
    assert "24/24" in err
    assert [(row["row"], row["line"], row["input"]) for row in rows] == [
        (at, at + 1, row) for at, row in enumerate(read(prompts))
    ]
    assert rows[0]["outputs"] != rows[12]["outputs"], "equal prompts need different seeds"
    options = [*SAMPLED[2:], "-n", 2, "--logprobs", 1, "--seed", rows[17]["seed"], "--json"]
    assert json.loads(command("generate", byte_model, "Row 5:", *options).out)["outputs"] == rows[17]["outputs"]
    assert str(byte_model) not in output.read_text()
    assert {path.name for path in output.parent.glob("replies*")} == {output.name}


def test_a_killed_run_resumes_to_the_bytes_of_an_uninterrupted_one(generate, byte_model, prompts, output, tmp_path):
    assert generate(*SAMPLED, output=tmp_path / "whole.jsonl").status == 0
    arguments = ["generate", byte_model, "--dataset", prompts, "--output", output, *SAMPLED]
    process = subprocess.run([sys.executable, "-c", KILLED_AFTER_FIVE_ROWS, *map(str, arguments)], capture_output=True)
    assert process.returncode == -signal.SIGKILL, process.stderr
    finished = [row["row"] for row in read(output)]
    assert len(finished) == 5
    assert finished != list(range(5)), "a short reply must not wait for a long one before it"

    output.write_bytes(output.read_bytes()[:-40])
    status, _, err = generate(*SAMPLED, "--max-num-seqs", 3)
    assert (status, "already answers 4 of the 24 rows" in err) == (0, True)
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_file_resumes_wherever_it_was_torn(generate, pipeline, output, tmp_path):
    dataset = write_rows(tmp_path / "cats.jsonl", [{"prompt": "猫"}] * 2)
    generate(*SAMPLED, dataset=dataset)
    whole = output.read_bytes()
    first = whole.index(b"\n") + 1
    for end in (0, 1, whole.index("猫".encode()) + 1, first - 1, first, first + 5, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:end])
        before = pipeline.engine.stats.prompt_tokens
        assert generate(*SAMPLED, dataset=dataset).status == 0
        assert output.read_bytes() == whole
        assert pipeline.engine.stats.prompt_tokens - before == 4 * (2 - whole[:end].count(b"\n"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--seed", 8], "seed was 7 and is 8"),
        (["--top-k", 3], "top_k was not set and is 3"),
        (["--chat"], "chat was not set and is true"),
        (["--bad-word", "long" * 30], "bad_words was not set"),
    ],
)
def test_other_options_are_refused(generate, pipeline, output, options, cause):
    generate(*SAMPLED)
    output.write_bytes(torn := output.read_bytes()[:-9])
    assert generate(*SAMPLED, *options).refused(cause)
    assert output.read_bytes() == torn


def test_another_model_is_refused(generate, tmp_path):
    model = write_byte_model(tmp_path / "model")
    output = model / "replies.jsonl"
    (model / "replies.jsonl.lock").touch()  # As a kill leaves it.
    assert [generate("--max-tokens", 1, model=model, output=output).status for _ in range(2)] == [0, 0]
    write_byte_model(model)
    assert generate("--max-tokens", 1, model=model, output=output).refused("model was")


def test_another_input_is_refused_and_a_longer_one_goes_on(generate, pipeline, prompts, output):
    generate(*SAMPLED)
    rows, whole = read(prompts), output.read_bytes()
    for changed, cause in [
        ([*rows[:3], {"id": 3, "prompt": "Other"}, *rows[4:]], "prompts.jsonl, line 4 is not the row"),
        ([*rows[:3], {"prompt": ""}, *rows[4:]], "prompts.jsonl, line 4 is not the row"),
        (rows[1:], "line 1 is not the row"),
        (rows[:-1], "more rows than the 23"),
    ]:
        write_rows(prompts, changed)
        assert generate(*SAMPLED).refused(cause)
        assert output.read_bytes() == whole
    write_rows(prompts, [*rows, {"prompt": "More"}])
    assert generate(*SAMPLED).status == 0
    assert (output.read_bytes().startswith(whole), len(read(output))) == (True, 25)


def test_bad_rows_are_named_and_alone_run_again_once_mended(generate, pipeline, prompts, output, tmp_path):
    generate(*SAMPLED, output=tmp_path / "whole.jsonl")
    rows = read(prompts)
    write_rows(prompts, [*rows, '{"prompt": "open'])
    assert generate(*SAMPLED).refused("line 25"), "broken JSON is found before any work"
    write_rows(prompts, [rows[0], {"messages": "Hi"}, {"prompt": "x" * 99}, {"other": 1}, *rows[4:]])
    for _ in range(2):
        status, out, err = generate(*SAMPLED)
        assert (status, "21 of 24 rows answered" in out, "3 of the rows failed" in err) == (2, True, True)
        errors = {row["line"]: row["error"] for row in read(output) if "error" in row}
        assert (len(read(output)), list(errors), "the window is 64" in errors[3]) == (24, [2, 3, 4], True)
        assert all(f"prompts.jsonl, line {line}" in error and error in err for line, error in errors.items())
        assert str(tmp_path) not in output.read_text()
    write_rows(prompts, rows)
    before = pipeline.engine.stats.prompt_tokens
    assert generate(*SAMPLED).status == 0
    assert pipeline.engine.stats.prompt_tokens - before == 3 * len("<Row 1:")
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_failure_in_the_engine_costs_its_row_and_many_end_the_run(generate, pipeline, output, monkeypatch):
    advance, failing = Generation.advance, [b"11"]

    def fail(request, *arguments):
        if failing[0] in bytes(request.prompt[1:]):
            raise ConnectionError("no server")
        advance(request, *arguments)

    monkeypatch.setattr(Generation, "advance", fail)
    assert generate(*SAMPLED).status == 2
    assert [row["row"] for row in read(output) if "no server" in row.get("error", "")] == [11, 23]
    output.unlink()
    failing[0] = b"Row"
    status, _, err = generate(*SAMPLED)
    assert (status, "the last as no server" in err) == (1, True)


ASKED = [BOS, USER, *b"Hi", END, ASSISTANT]
BRIEFED = [BOS, SYSTEM, *b"S", END, *ASKED[1:]]
HI, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}


@pytest.mark.parametrize(
    ("row", "options", "ids"),
    [
        ({"text": "Hi"}, [], [BOS, *b"Hi"]),
        ({"prompt": "Hi", "completion": " you"}, [], [BOS, *b"Hi"]),
        ({"prompt": "Hi"}, ["--chat", "--system", "S"], BRIEFED),
        ({"messages": [HI]}, [], ASKED),
        ({"messages": [HI, ANSWER]}, ["--system", "S"], BRIEFED),
        ({"messages": [{"role": "system", "content": "S"}, HI]}, ["--system", "Other"], BRIEFED),
        ({"instruction": "Hi", "output": "Yes"}, [], ASKED),
        ({"input_ids": [1, 2, 3]}, [], [1, 2, 3]),
        ({"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]}, [], [1, 2]),
    ],
)
def test_the_prompt_of_each_kind_of_row(generate, pipeline, prompts, output, row, options, ids):
    write_rows(prompts, [row])
    assert generate(*SAMPLED, *options).status == 0
    (reply,) = read(output)
    assert reply["prompt_token_ids"] == ids
    assert (reply["outputs"][0]["content"] is None) == (ASSISTANT not in ids)


def test_rows_in_parquet_get_the_replies_of_those_in_json_lines(generate, pipeline, prompts, output, tmp_path):
    import pyarrow
    from pyarrow.parquet import write_table

    rows = [{"day": date(2020, 1, 1 + at), "messages": [HI, ANSWER, HI][: 1 + at]} for at in range(3)]
    write_table(pyarrow.Table.from_pylist(rows), parquet := tmp_path / "chats.parquet")
    write_rows(prompts, [row | {"day": str(row["day"])} for row in rows])
    assert generate(*SAMPLED).status == generate(*SAMPLED, dataset=parquet, output=tmp_path / "other").status == 0
    assert read(tmp_path / "other") == read(output)
    assert "already answers 3 of the 3" in generate(*SAMPLED, dataset=parquet, output=tmp_path / "other").err


def test_a_server_answers_rows_with_their_own_tools(generate, prompts, output, tmp_path):
    model = write_byte_model(tmp_path / "model", tool_model.TEMPLATE, max_position_embeddings=1024)
    tools = [{"type": "function", "function": {"name": "weather", "parameters": tool_model.CITY}}]
    write_rows(prompts, [{"messages": [HI], "tools": tools}, {"messages": [HI]}])
    codec = Codec.load(model)
    with serve_pipeline(fake_pipeline(codec, Script(codec, tool_model.OSLO), window=1024)) as served:
        status, _, err = generate("--temperature", 0, "--max-tokens", 99, "--backend", served.url, model=model)
    assert status == 0, err
    with_tools, without = (row["outputs"][0] for row in read(output))
    (call,) = (each["function"] for each in with_tools["tool_calls"])
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})
    assert (without["content"], bool(without["tool_calls"])) == (tool_model.OSLO, False)
    assert "127.0.0.1" not in output.read_text()


def test_a_later_day_keeps_the_first_days_date(generate, prompts, output, tmp_path, monkeypatch):
    class Earlier(date):
        @classmethod
        def today(cls):
            return date(2020, 1, 2)

    model = write_byte_model(tmp_path / "dated", "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    write_rows(prompts, [{"messages": [HI]}])
    with monkeypatch.context() as patch:
        patch.setattr("tokenseam.cli.generate_dataset.date", Earlier)
        generate("--max-tokens", 1, model=model)
    write_rows(prompts, [{"messages": [HI]}] * 2)
    assert generate("--max-tokens", 1, model=model).status == 0
    assert [bytes(row["prompt_token_ids"][:10]) for row in read(output)] == [b"2020-01-02"] * 2


def test_the_engine_stays_full_and_few_rows_are_held(generate, pipeline, prompts, monkeypatch):
    engine, running, held, rows = pipeline.engine, [], [], weakref.WeakValueDictionary()
    engine._scheduler.max_sequences = 8
    forward = engine.runtime.forward

    def counted_forward(chunks):
        running.append(len(chunks))
        held.append(len(rows))
        return forward(chunks)

    def watched_rows(*arguments):
        return (rows.setdefault(id(row), row) for row in read_dataset(*arguments))

    monkeypatch.setattr(engine.runtime, "forward", counted_forward)
    monkeypatch.setattr("tokenseam.batch.run.read_dataset", watched_rows)
    write_rows(prompts, [{"prompt": chr(65 + at % 50)} for at in range(80)])
    generate(*SAMPLED, *(f"--stop={each}" for each in "bcdfghijklmn"), "--max-num-seqs", 8)
    # Only the first steps, which share BOS, and those that finish the last rows have room to spare.
    assert set(running[3:-12]) == {8}
    assert 8 < max(held) <= 2 * 8 + 1


def test_another_precision_is_refused(generate, pipeline, monkeypatch):
    generate("--max-tokens", 1)
    monkeypatch.setattr("tokenseam.cli.generate_dataset.load_pipeline", lambda **_: replace(pipeline, dtype="int8"))
    assert generate("--max-tokens", 1).refused('dtype was "float32" and is "int8"')


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("my notes", "line 1 is not a reply"),
        ('{"prompt": "Hi"}\n', "line 1 is not a reply"),
        ('{"version": 1, "outputs": []}\n', "line 1 is not a reply"),
        ('{"version": 2}\n', "upgrade tokenseam"),
    ],
)
def test_a_file_of_something_else_is_left_alone(generate, output, text, cause):
    output.write_text(text)
    assert generate().refused(cause)
    assert output.read_text() == text


def test_wrong_calls(generate, command, pipeline, byte_model, prompts, output, tmp_path):
    assert command("generate", byte_model).refused("give a PROMPT")
    assert command("generate", byte_model, "--dataset", prompts).refused("add --output")
    assert command("generate", byte_model, "Hi", "--output", output).refused("is for the replies to --dataset")
    assert generate("Hi").refused("leave PROMPT out")
    assert generate("--json").refused("leave --json out")
    assert generate(dataset=tmp_path / "absent.jsonl").refused("no plain file")
    assert generate(output=prompts).refused("the data set itself")
    assert generate(output=tmp_path).refused("not a plain file")
    assert generate("--regex", "(").refused("")
    with FileLock(f"{output}.lock"):
        assert generate().refused("another run is writing")
    assert not output.exists()


def test_the_released_sample_resumes(generate, prompts, output, tmp_path, monkeypatch):
    """Its first line is a reply, its second an error and its third torn."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(write_inputs(tmp_path)))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write_rows(prompts, [{"id": "a", "messages": [HI]}] * 3)
    shutil.copyfile(SAMPLE, output)
    options = ["--backend", "native", "--dtype", "float32", "--seed", 1, "--max-tokens", 2, "--logprobs", 1]
    status, _, err = generate(*options, model=MODEL)
    assert (status, "already answers 1 of the 3" in err) == (0, True), err
    assert output.read_bytes().splitlines()[0] == SAMPLE.read_bytes().splitlines()[0]
    then, _, now = read(output)
    assert (then.keys() <= now.keys(), then["outputs"][0].keys() <= now["outputs"][0].keys()) == (True, True)
    output.unlink()
    generate(*options, model=MODEL)
    assert [read(output)[0][name] for name in ("seed", "prompt_token_ids")] == [then["seed"], ASKED]
