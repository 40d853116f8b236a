"""sentence-transformers' side of `benchmarks.embeddings`, for one seed, with the same settings as ours."""

import json
import sys
import tempfile

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from tests.evaluation import sentence_peer


def main(model, pairs, test, settings, seed, threads):
    settings = json.loads(settings)
    torch.set_num_threads(int(threads))
    model = sentence_peer.load(model)
    model.max_seq_length = settings["max_length"]
    with tempfile.TemporaryDirectory() as folder, open(pairs) as lines:
        arguments = SentenceTransformerTrainingArguments(
            folder,
            num_train_epochs=settings["epochs"],
            per_device_train_batch_size=settings["batch_size"],
            learning_rate=settings["learning_rate"],
            warmup_steps=0.1,
            weight_decay=0.01,
            batch_sampler="no_duplicates",
            optim="adamw_torch_fused",
            bf16=settings["precision"] == "bf16",
            use_cpu=True,
            seed=int(seed),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_list([json.loads(line) for line in lines])
        trainer = SentenceTransformerTrainer(model, arguments, data, loss=MultipleNegativesRankingLoss(model))
        trainer.train()
        # Scoring is in fp32 on both sides.
        model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        model.save(folder, create_model_card=False)
    print(sentence_peer.retrieval_scores(model, test)["ndcg@10"])


if __name__ == "__main__":
    main(*sys.argv[1:])
