"""Trains a small LoRA with TRL, on rows that `tokenseam tokens --dataset` has tokenized. A CPU is enough.

python examples/train_lora.py MODEL rows.jsonl tuned
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

model, file, folder = sys.argv[1:]
rows = Dataset.from_json(file)
settings = SFTConfig(
    folder,
    num_train_epochs=3,
    per_device_train_batch_size=4,
    # TRL averages its batches' losses, so only one batch gives the exact mean over the tokens.
    per_device_eval_batch_size=16,
    learning_rate=2e-3,
    bf16=False,
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": "float32"},
    save_strategy="no",
    report_to="none",
)
lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = SFTTrainer(model, settings, train_dataset=rows, eval_dataset=rows, peft_config=lora)
trainer.train()
# Save only the adapter. `trainer.save_model()` would add AutoTokenizer's own copy of the vocabulary file.
trainer.model.save_pretrained(folder)
print(f"loss: {trainer.evaluate()['eval_loss']:.6f}")
