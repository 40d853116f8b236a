"""Trainer's side of `benchmarks.fine_tuning`, with the same rate, schedule, optimiser and length as ours."""

import json
import sys
from pathlib import Path

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    set_seed,
)


def accuracy(folder, name, batch_size, rate, seed):
    set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(name)
    train, test = (
        [tokenizer(text, truncation=True, max_length=128) | {"label": label} for text, label in split]
        for split in json.loads(Path(folder, "examples.json").read_text())
    )
    arguments = TrainingArguments(
        output_dir=f"{folder}/trainer",
        seed=seed,
        num_train_epochs=1,
        per_device_train_batch_size=int(batch_size),
        per_device_eval_batch_size=int(batch_size),
        learning_rate=float(rate),
        warmup_steps=0.1,
        weight_decay=0.01,
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(
        AutoModelForSequenceClassification.from_pretrained(name, num_labels=2),
        arguments,
        DataCollatorWithPadding(tokenizer),
        train,
        processing_class=tokenizer,
    )
    trainer.train()
    found = trainer.predict(sorted(test, key=lambda example: len(example["input_ids"])))
    trainer.save_model()
    return (found.predictions.argmax(1) == found.label_ids).mean()


if __name__ == "__main__":
    print(json.dumps([accuracy(*sys.argv[1:-1], seed) for seed in range(int(sys.argv[-1]))]))
