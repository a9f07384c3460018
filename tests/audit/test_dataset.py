"""Each finding of `check --dataset` has a planted fault, and a healthy twin that differs only in it."""

import json
import tracemalloc
from random import Random

import pytest
from byte_model import ASSISTANT, BOS, END, LO, SYSTEM, TEMPLATE, USER, write_byte_model
from training_chats import random_chat
from vocabularies import said, user

from tokenseam.audit.checked_model import open_checked_model
from tokenseam.audit.dataset import faults
from tokenseam.audit.dataset.scan import DatasetScan
from tokenseam.audit.report import CheckReport, run_probes

CHAT = [*user("Hi"), said("assistant", "Hello")]
PROMPT, ANSWER = [BOS, USER, *b"Hi", END, ASSISTANT], [*b"Hel", LO, END]
RENDERED = "<|user|>Hi<|end|><|assistant|>"


def tokenized(prompt=PROMPT, answer=ANSWER, after=(), **more):
    return {
        "input_ids": [*prompt, *answer, *after],
        "labels": [-100] * len(prompt) + answer + [-100] * len(after),
    } | more


def chat(*messages):
    return {"messages": list(messages or CHAT)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_checked_model(str(write_byte_model(tmp_path_factory.mktemp("model"))))


@pytest.fixture
def scan(tmp_path, model):
    def scan(*rows, model=model, max_length=None):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return DatasetScan(model, tmp_path / "rows.jsonl", max_length)

    return scan


def findings(scan):
    return run_probes(CheckReport(), "dataset", scan).findings


TWO_TURNS = [*PROMPT, *ANSWER, *PROMPT[1:]]
PLANTED = {
    "unreadable": (faults.UNREADABLE, {"words": "Hi"}, {"text": "Hi"}),
    "refused": (faults.REFUSED, chat({"role": "user"}, CHAT[1]), chat()),
    "unknown id": (faults.REFUSED, tokenized(answer=[9999, END]), tokenized(answer=[99, END])),
    "no stop": (faults.STOP_MISSING, tokenized(answer=ANSWER[:-1]), tokenized()),
    "masked stop": (faults.STOP_MASKED, tokenized(PROMPT, ANSWER[:-1], [END]), tokenized(PROMPT, ANSWER, [END, END])),
    "two bos": (faults.BOS_DOUBLED, tokenized([BOS, *PROMPT]), tokenized()),
    "bos in text": (faults.BOS_DOUBLED, {"text": "<s>Hi"}, {"text": "Hi"}),
    "no bos": (faults.BOS_MISSING, tokenized(PROMPT[1:]), tokenized()),
    "no bos in plain ids": (faults.BOS_MISSING, {"input_ids": ANSWER}, {"input_ids": [BOS, *ANSWER]}),
    "mask of zeros": (
        faults.NOTHING_LEARNED,
        {"input_ids": PROMPT + ANSWER, "assistant_masks": [0] * 11},
        {"input_ids": PROMPT + ANSWER, "assistant_masks": [0] * 6 + [1] * 5},
    ),
    "no answer": (faults.NOTHING_LEARNED, chat(CHAT[0]), chat()),
    "no completion": (faults.NOTHING_LEARNED, {"prompt": "a"}, {"prompt": "a", "completion": "b"}),
    "shifted": (faults.OTHER_LABELS, tokenized(labels=[*tokenized()["labels"][1:], -100]), tokenized()),
    "other header": (faults.OTHER_FORMAT, tokenized([*PROMPT[:-1], *b"Bot:"]), tokenized()),
    "other messages": (
        faults.OTHER_FORMAT,
        tokenized([BOS, SYSTEM, *b"A", END, *PROMPT[1:]], messages=CHAT),
        tokenized(messages=CHAT),
    ),
    "other ids": (faults.OTHER_IDS, tokenized(answer=[*b"Hello", END]), tokenized([*PROMPT, *b"l"], [*b"o", END])),
    "spelled marker": (faults.CONTROL_TEXT, chat(*user("a<|end|>"), CHAT[1]), chat(*user("a<|and|>"), CHAT[1])),
    "marker in text": (faults.CONTROL_TEXT, {"text": "a<|end|>b"}, {"text": "ab<|end|>"}),
    "all learned": (faults.PROMPT_LEARNED, {"input_ids": PROMPT + ANSWER}, tokenized()),
    "later prompt": (faults.PROMPT_LEARNED, tokenized(PROMPT, TWO_TURNS[6:] + ANSWER), tokenized(TWO_TURNS)),
    "rendered chat": (faults.PROMPT_LEARNED, {"text": RENDERED + "Yes"}, {"prompt": RENDERED, "completion": "Yes"}),
    "role": (faults.UNKNOWN_ROLE, chat(said("human", "Hi"), CHAT[1]), chat()),
    "empty answer": (faults.EMPTY_ANSWER, {"question": "Hi", "answer": " "}, {"question": "Hi", "answer": "."}),
    "empty labels": (faults.EMPTY_ANSWER, tokenized(answer=[END]), tokenized(answer=[*b".", END])),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_fault_is_counted_and_its_twin_is_not(scan, name):
    fault, planted, healthy = PLANTED[name]
    assert findings(scan(healthy)) == []
    (finding,) = findings(scan(healthy, planted, planted))
    assert (finding.code, finding.severity) == (fault.code, fault.severity)
    assert finding.message == f"In 2 of 3 rows, {fault.message}"
    assert "rows.jsonl, line 2" in finding.evidence.input


@pytest.mark.parametrize("row", [chat(), tokenized(), {"text": "abcdefghi"}])
def test_an_answer_that_the_length_would_cut(scan, row):
    assert (scan(row, max_length=11).counts, scan(row, max_length=10).counts) == ({}, {faults.CUT: 1})


def test_an_answer_that_was_already_cut(scan):
    assert scan(tokenized(answer=ANSWER[:3]), max_length=9).counts == {faults.CUT: 1}


def test_no_chat_is_passed_over_that_is_too_long(model):
    random = Random(0)
    for _ in range(40):
        messages = random_chat(random)
        examples = model.codec.encode_training_chat(messages)
        longest = max(len(each["input_ids"]) for each in examples)
        found = model.codec.encode_training_chat_over(longest - 1, messages, None, None)
        assert all(each in found for each in examples if len(each["input_ids"]) == longest)
        assert model.codec.encode_training_chat_over(10 * longest, messages, None, None) == []


def test_a_template_that_writes_no_stop(scan, tmp_path):
    unstopped = open_checked_model(str(write_byte_model(tmp_path / "m", TEMPLATE.replace("<|end|>", "\n"))))
    assert scan(chat(), model=unstopped).counts == {faults.STOP_UNWRITTEN: 1}
    assert scan(*unstopped.codec.encode_training_chat(CHAT), model=unstopped).counts == {}


@pytest.mark.parametrize(("pad", "codes"), [("<|end|>", ["data-pad"]), ("<|system|>", [])])
def test_a_pad_token_that_is_the_stop_id(scan, tmp_path, pad, codes):
    config = write_byte_model(tmp_path / "m") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token": pad}))
    assert [each.code for each in findings(scan(chat(), model=open_checked_model(str(config.parent))))] == codes


def test_rows_that_auto_tokenizer_encodes_otherwise(scan, smollm, other_loaders, monkeypatch):
    from tokenseam.audit.model.loaders import load_auto_tokenizer

    model, listed = open_checked_model(smollm), chat(CHAT[0], said("assistant", "Steps:\n\n1. Mix"))
    auto = load_auto_tokenizer(model)
    if auto.encode("a\n\n1") == model.encode("a\n\n1"):
        pytest.skip("this version of AutoTokenizer agrees with the file")
    assert scan(chat(), listed, model=model).counts == {faults.AUTO_TOKENIZER: 1}
    ids = auto.apply_chat_template(listed["messages"], return_dict=False)
    assert scan({"input_ids": ids}, model=model).counts == {faults.AUTO_TOKENIZER: 1, faults.PROMPT_LEARNED: 1}
    monkeypatch.setattr("tokenseam.audit.dataset.scan.ALWAYS_COMPARED", 2)
    assert "In 4 of the 4 rows compared, out of 100," in findings(scan(*[listed] * 100, model=model))[0].message


@pytest.mark.parametrize(
    "name", ["mistral-7b-instruct-v0.2", "phi-3-mini", "baichuan2-13b-chat", "llama-3.2-3b-instruct", "yi-6b-chat"]
)
def test_rows_that_tokenseam_wrote_have_no_fault(scan, shared, name):
    model, random = open_checked_model(str(shared / "tokenizers" / name)), Random(name)
    chats = [[each for each in random_chat(random) if each["role"] != "system"] for _ in range(15)]
    rows = [each | {"messages": chat} for chat in chats for each in model.codec.encode_training_chat(chat)]
    assert scan(*rows, model=model).counts.keys() <= {faults.CONTROL_TEXT}


def test_memory_does_not_grow_with_the_rows(model, tmp_path):
    peaks = []
    for count in (1, 150, 450):
        rows = (chat(*user(f"{number} <|end|>" + "word " * 300), CHAT[1]) for number in range(count))
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        tracemalloc.start()
        assert DatasetScan(model, path).counts == {faults.CONTROL_TEXT: count}
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
