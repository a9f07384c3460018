"""TRL and transformers' Trainer take our rows as they are, and the rows that TRL prepares pass the check."""

import json
from random import Random

import pytest
from byte_model import write_byte_model
from datasets import Dataset
from training_chats import random_chat
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer
from vocabularies import said, user

from tokenseam import LLM
from tokenseam.audit.checked_model import open_checked_model
from tokenseam.audit.dataset.scan import DatasetScan
from tokenseam.cli.tokens_dataset import tokenize_dataset
from tokenseam.text.examples import learned_spans

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|end|>\\n' }}{% endgeneration %}{% else %}{{ m.content + '<|end|>\\n' }}"
    "{% endif %}{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt }}"
)
CHAT = [*user("Hello"), said("assistant", "Hello there"), *user("And?"), said("assistant", "A list:\n\n1. one")]
QUIET = {"report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True, "per_device_eval_batch_size": 64}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_byte_model(tmp_path_factory.mktemp("model"), TEMPLATE))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def trl_trainer(model, folder, rows, **settings):
    config = SFTConfig(str(folder), model_init_kwargs={"dtype": "float32"}, **QUIET, **settings)
    return SFTTrainer(model, config, train_dataset=rows, eval_dataset=rows)


def test_the_trainers_loss_on_our_rows_is_that_of_our_scores(model, tmp_path):
    random, file = Random(0), tmp_path / "rows.jsonl"
    chats = write_rows(tmp_path / "chats.jsonl", ({"messages": random_chat(random)} for _ in range(6)))
    tokenize_dataset(open_checked_model(model).codec, chats, file, 0)
    rows = Dataset.from_json(str(file), cache_dir=str(tmp_path))
    spans = [(row["input_ids"], *span) for row in rows for span in learned_spans(row["labels"])]
    scores = LLM(model, dtype="float32").score([(ids[:start], ids[start:end]) for ids, start, end in spans])
    ours = -sum(each.logprob for each in scores) / sum(end - start for _, start, end in spans)

    assert trl_trainer(model, tmp_path, rows).evaluate()["eval_loss"] == pytest.approx(ours, rel=1e-5)
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(model, pad_token="<|end|>"))
    weights = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    plain = Trainer(weights, TrainingArguments(str(tmp_path), **QUIET), collator)
    assert plain.evaluate(rows)["eval_loss"] == pytest.approx(ours, rel=1e-5)


@pytest.mark.parametrize(
    ("row", "settings", "warnings"),
    [
        ({"messages": CHAT}, {}, ["data-prompt-labels"]),
        ({"messages": CHAT}, {"assistant_only_loss": True}, []),
        ({"messages": CHAT}, {"assistant_only_loss": True, "packing": True}, []),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, {}, []),
        ({"prompt": "Hello", "completion": " there"}, {}, []),
        ({"text": "Hello there"}, {}, []),
    ],
)
def test_rows_that_trl_prepares_raise_no_error(model, tmp_path, row, settings, warnings):
    prepared = trl_trainer(model, tmp_path, Dataset.from_list([row] * 3), **settings).train_dataset
    assert "input_ids" in prepared.column_names
    scan = DatasetScan(open_checked_model(model), write_rows(tmp_path / "rows.jsonl", prepared), 1024)
    assert [each.code for each in scan.counts] == warnings
