"""The model types of transformers that have no class of ours."""

import pytest
import torch
import transformers

import orchestrator
from orchestrator.config.model import ModelConfig
from orchestrator.errors import InputError
from orchestrator.models.building import skeleton
from orchestrator.models.forward import Predictor
from orchestrator.models.loading import ContinuedWeights, StoredModel
from orchestrator.pipeline.forecast import forecast
from orchestrator.store.folder import Folder
from tests.models.test_models import config_for, model_for
from tests.objectives.helpers import LearnerSetup

DECODERS = "qwen2 qwen3 gemma gemma2 gemma3_text gemma4_text mistral mixtral phi3 cohere gpt_neox opt bloom mamba"
ENCODERS = "deberta-v2 eurobert mpnet longformer mobilebert nomic_bert rembert xlm"


@pytest.mark.parametrize("model_type", f"{DECODERS} {ENCODERS}".split())
def test_it_takes_its_size_and_every_weight_gets_a_gradient_or_keeps_its_value(workshop, model_type):
    setup = LearnerSetup(workshop, f"model.architecture={model_type}", "model.config=null")
    config = setup.model.config
    assert (config.num_hidden_layers, config.hidden_size, config.vocab_size) == (2, 128, 600)
    assert setup.model.num_parameters() < 10_000_000
    setup.loss().backward()
    assert setup.learner.model.get_input_embeddings().weight.grad.abs().sum() > 0
    constants = type(setup.model)(config).named_buffers()
    weights = dict(setup.learner.model.named_parameters())
    assert not any(weights[name].grad.any() for name, _ in constants if name in weights)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("gemma2", {"final_logit_softcapping": 0.1}),
        ("cohere", {"logit_scale": 0.3}),
        ("deberta-v2", {"legacy": False}),
        ("mobilebert", {}),
    ],
)
def test_logits_at_predicted_positions_are_those_of_the_models_own_forward(model_type, keys):
    model, ids, positions = model_for(model_type, **keys), torch.randint(5, 300, (3, 16)), torch.tensor([1, 17, 47])
    predictor = Predictor(model, ModelConfig(architecture=model_type).chosen_architecture)
    expected = model(input_ids=ids).logits.flatten(0, 1)
    torch.testing.assert_close(predictor(ids, positions), expected[positions])
    torch.testing.assert_close(predictor.states_and_logits(ids, positions, 1)[1], expected[positions[1:]])


@pytest.mark.parametrize("model_type", ["mistral", "gemma2"])
def test_an_isolated_document_keeps_its_sliding_window(model_type):
    model, ids = model_for(model_type, sliding_window=3), torch.randint(5, 300, (1, 16))
    predictor = Predictor(model, ModelConfig(architecture=model_type).chosen_architecture)
    apart = predictor(ids, torch.arange(6, 16), documents=(torch.arange(16) >= 6).long()[None])
    torch.testing.assert_close(apart, model(input_ids=ids[:, 6:]).logits[0])


def test_heads_and_widths_follow_the_shape_as_model_config_leaves_it():
    config = config_for("gemma2", "mini", hidden_size=64)
    assert (config.num_key_value_heads, config.head_dim, config.intermediate_size) == (4, 16, 256)
    assert (config.pad_token_id, config.bos_token_id, config.eos_token_id) == (0, 3, 3)
    assert ModelConfig(architecture="longformer").chosen_architecture.first_position(0) == 1
    assert ModelConfig(architecture="gpt_neo").chosen_architecture.head


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.architecture=qwn2"], "model.architecture: .* did you mean 'qwen2'"),
        (["model.architecture=vit"], "neither a masked nor a causal"),
        (["model.architecture=bart"], "is an encoder-decoder"),
        (["model.architecture=gemma3"], "its text model is 'gemma3_text'"),
        (["model.architecture=roformer"], "model.architecture: .* checkpoints hold only the weights that learn"),
        (["model.architecture=cpmant"], "see those that follow"),
        (["model.architecture=xmod"], "Input language unknown"),
        (["model.architecture=xmod", "model.size=large"], "Input language unknown"),
        (["model.architecture=mamba", "train.isolate_documents=true"], "train.isolate_documents: is not possible"),
    ],
)
def test_what_cannot_work_is_refused_by_plan(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        forecast(orchestrator.load("quickstart", [f"store={tmp_path}", "model={config: null, size: tiny}", *overrides]))


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_neox"])
def test_weights_that_transformers_renames_as_it_loads_them_are_found(tmp_path, model_type):
    model = model_for(model_type)
    model.save_pretrained(tmp_path / "saved")
    folder = Folder(str(tmp_path / "stored"))
    for path in (tmp_path / "saved").iterdir():
        folder.write(path.name, path.read_bytes())
    config = transformers.AutoConfig.from_pretrained(tmp_path / "saved")
    found = ContinuedWeights(StoredModel("model.pretrained", config.to_dict(), folder.written), skeleton(config))
    assert not found.missing()
    assert all(torch.equal(found(name), weight) for name, weight in model.named_parameters())


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen2", "deberta-v2"])
def test_its_export_is_evaluated_and_trained_further(workshop, tmp_path, model_type):
    rows = [f"{label},the {label} of value {number}" for number in range(12) for label in ("string", "list")]
    (table := tmp_path / "task.csv").write_text("\n".join(["label,text", *rows]))
    (text := tmp_path / "text.txt").write_text("Returns the value of the list.")
    tasks = (
        f"a: {{kind: classification, train: {table}, test: {table}, epochs: 1}}, b: {{kind: perplexity, test: {text}}}"
    )
    how = "train={steps: 2, precision: bf16}"
    first = workshop.train(f"model.architecture={model_type}", how, f"evaluate.tasks={{{tasks}}}", until=None)
    assert all(task["metrics"] for task in first.result("evaluate").summary["model"]["tasks"].values())
    start = ["model=null", "tokenizer=null", f"model.pretrained={first.stages['export']['url']}"]
    further = workshop.train(*start, how, until="export")
    assert further.result("train").summary["architecture"] == model_type
    assert further.column("loss")[0] < first.column("loss")[0]
