"""For the same weights and batch, our loss is that of transformers' own pretraining class."""

import numpy as np
import pytest
import torch

from orchestrator.models.building import empty_model
from orchestrator.models.forward import has_segments
from tests.objectives.helpers import ARCHITECTURES, LearnerSetup

ENCODERS = [name for name, one in ARCHITECTURES.items() if one.objective == "mlm"]
DECODERS = [name for name, one in ARCHITECTURES.items() if one.objective == "clm" and name != "reformer"]


def masked_inputs(setup):
    batch = setup.batch
    labels = torch.full(batch["input_ids"].shape, -100)
    labels.view(-1)[batch["positions"]] = batch["labels"]
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch.get("attention_mask"), "labels": labels}
    if "token_type_ids" in batch and has_segments(setup.model.config):
        inputs["token_type_ids"] = batch["token_type_ids"]
    return inputs


def assert_same_loss_and_gradient(setup, theirs):
    ours, weights = setup.loss(), list(setup.model.parameters())
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(loss, weights, materialize_grads=True) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("architecture", ENCODERS)
def test_masked_tokens(workshop, architecture):
    setup = LearnerSetup(workshop, f"model.architecture={architecture}", "objective.input_format=segment_pair")
    assert "attention_mask" in setup.batch
    assert_same_loss_and_gradient(setup, setup.model(**masked_inputs(setup)).loss)


@pytest.mark.parametrize("task", ["nsp", "sop"])
@pytest.mark.parametrize(("architecture", "key"), [("bert", "next_sentence_label"), ("albert", "sentence_order_label")])
def test_masked_tokens_with_a_sentence_task(workshop, architecture, key, task):
    setup = LearnerSetup(workshop, f"model.architecture={architecture}", f"objective.sentence_task={task}")
    assert type(setup.model).__name__.endswith("ForPreTraining")
    theirs = setup.model(**masked_inputs(setup), **{key: setup.batch["sentence_labels"]}).loss
    assert_same_loss_and_gradient(setup, theirs)


@pytest.mark.parametrize("architecture", ["roberta", "flaubert", "modernbert"])
def test_our_sentence_head_reads_the_first_token_and_is_no_part_of_the_model(workshop, architecture):
    setup = LearnerSetup(workshop, f"model.architecture={architecture}", "objective.sentence_task=sop")
    inputs = masked_inputs(setup)
    words = setup.model(**inputs).loss
    del inputs["labels"]
    choice = setup.learner.sentence_head(setup.model.base_model(**inputs).last_hidden_state[:, 0])
    assert_same_loss_and_gradient(
        setup, words + torch.nn.functional.cross_entropy(choice, setup.batch["sentence_labels"])
    )
    assert setup.model.state_dict().keys() == empty_model(setup.model.config).state_dict().keys()


@pytest.mark.parametrize("architecture", DECODERS)
def test_next_tokens(workshop, architecture):
    setup = LearnerSetup(workshop, f"model.architecture={architecture}")
    ids, labels = setup.batch["input_ids"], setup.batch["labels"].view(8, -1)
    assert np.array_equal(ids[:, 1:], labels[:, :-1])
    whole = torch.cat([ids, labels[:, -1:]], dim=1)
    assert_same_loss_and_gradient(setup, setup.model(input_ids=whole, labels=whole).loss)


def test_gpt3s_layers_are_dense_and_banded_in_turn(workshop):
    model = LearnerSetup(workshop, "model.architecture=gpt3", "model.config={num_layers: 3, window_size: 4}").model
    attentions = model(torch.arange(5, 21)[None], output_attentions=True).attentions
    assert [int((layer[0, 0, -1] > 0).sum()) for layer in attentions] == [16, 4, 16]


def test_the_yardstick_does_not_depend_on_how_a_run_masks(workshop):
    def held_out(*overrides):
        setup = LearnerSetup(workshop, *overrides)
        (batch,) = setup.loader_of(setup.objective.reference_objective()).validation_micro_batches(32, 16)
        return {name: values.tolist() for name, values in batch.items()}

    other = "objective={masking: static, unit: ngram, mask_rate: 0.4, masked_share: 0.5, sentence_task: nsp}"
    assert held_out() == held_out(other, "seed=3") == held_out("train.isolate_documents=true")


@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - {"elmo"}))
def test_a_pass_in_bf16_with_the_buffers_left_in_fp32_as_deepspeed_leaves_them(workshop, architecture):
    setup = LearnerSetup(
        workshop, f"model.architecture={architecture}", "tokenizer.sentinels=20", "train.sequence_length=16"
    )
    torch.manual_seed(0)
    full = setup.loss().item()
    for weight in setup.learner.parameters():
        weight.data = weight.data.bfloat16()
    torch.manual_seed(0)
    (half := setup.loss()).backward()
    assert half.item() == pytest.approx(full, rel=0.03)
