"""A whole chat model in a folder, and a task for it. A byte's id is its value, and "lo" is the one merged token."""

import json

from tiny_model import write_tiny_llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIALS = ["<s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
LO, BOS, SYSTEM, USER, ASSISTANT, END, SIZE = range(256, 263)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|>'}[message.role] }}"
    "{{ message.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
QUESTIONS = [
    {"question": "Which of these floats on water?", "choices": ["cork", "iron", "granite"], "answer": 0},
    {"question": "How many legs has a spider?", "choices": ["six", "eight", "ten"], "answer": 1},
    {"question": "What do bees make?", "choices": ["silk", "milk", "honey"], "answer": 2},
]


def write_byte_model(folder, template=TEMPLATE, **config):
    write_tiny_llama(folder, SIZE, bos_token_id=BOS, eos_token_id=END, **config)
    # The byte-level alphabet keeps printable bytes as they are, and gives the others the next code points in order.
    moved = iter(sorted(char for char in pre_tokenizers.ByteLevel.alphabet() if ord(char) > 255))
    kept = set(pre_tokenizers.ByteLevel.alphabet())
    vocab = {chr(byte) if chr(byte) in kept else next(moved): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab | {"lo": LO}, [("l", "o")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "<|end|>"} | ({"chat_template": template} if template else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return folder


def write_quiz(folder, **overrides):
    """The data set example/quiz under the folder, and the file of a multiple-choice task on it."""
    data = folder / "example" / "quiz"
    data.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        (data / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in QUESTIONS))
    task = {
        "task": "quiz",
        "dataset_path": "example/quiz",
        "training_split": "train",
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    file = folder / "quiz.yaml"
    file.write_text(json.dumps(task | overrides))
    return file
