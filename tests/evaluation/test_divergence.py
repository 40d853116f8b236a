import math

import pytest
import safetensors.torch

from orchestrator.errors import InputError
from tests.evaluation.helpers import Evaluation, config_for, tiny_model


def test_a_fine_tuning_in_which_no_step_is_finite_is_not_scored(workshop, tmp_path):
    folder = tiny_model(tmp_path / "model", "bert", workshop.prepared.stages["tokenizer"]["url"])
    weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
    spoilt = {name: weight * math.nan for name, weight in weights.items()}
    safetensors.torch.save_file(spoilt, f"{folder}/model.safetensors", {"format": "pt"})
    (tmp_path / "reviews.tsv").write_text("text\tlabel\nfine\tgood\ndull\tbad\n")
    task = {"kind": "classification", "train": "reviews.tsv", "test": "reviews.tsv", "dev_share": 0}
    with pytest.raises(InputError, match="not finite in 3 steps in a row"):
        Evaluation(config_for(tmp_path, "./model", {"short": task}))
