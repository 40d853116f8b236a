"""Each recipe, shrunk by overrides alone, goes from real text in its language to an export."""

import pytest
import safetensors.torch
import torch
import transformers

import orchestrator
from orchestrator.checkpoints.catalog import PROBE, checkpoint_folder
from orchestrator.errors import InputError
from tests.recipes.helpers import SHRUNK, sources
from tests.support.cli import status_of
from tests.support.training import execute

pytestmark = pytest.mark.slow

TEXTS = {
    "bert": ["en-wikipedia-1"],
    "roberta": ["en-news-abc"],
    "albert": ["en-wikipedia-1"],
    "mbert": ["zh-wikipedia", "de-news", "ko-wikipedia"],
    "bertje": ["nl-wikipedia"],
    "robbert": ["nl-books"],
    "camembert": ["fr-novels"],
    "flaubert": ["fr-novels"],
    "finbert": ["fi-tdt"],
    "arabert": ["ar-wikipedia"],
    "alberto": ["it-tweets-postwita"],
    "gpt1": ["en-books"],
    "gpt2": ["en-news-abc"],
    "gpt3": ["en-wikipedia-1"],
    "modernbert": ["de-news"],
    "encoder": ["fi-tdt"],
    "decoder": ["it-novels"],
}


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    folder, outcomes = tmp_path_factory.mktemp("recipes"), {}

    def run(name, *overrides, texts=None, until="export"):
        if (name, overrides) not in outcomes:
            brought = any(key.startswith(("model.pretrained", "tokenizer.")) for key in overrides)
            sizes = (
                ("model.size", "tokenizer.") if any("model.pretrained" in key for key in overrides) else "tokenizer."
            )
            given = [key for key in SHRUNK if not (brought and key.startswith(sizes))]
            given += [sources(folder, *(texts or TEXTS[name])), f"store={folder}/store", "train.precision=fp32"]
            if not overrides:
                assert status_of(["run", name, *given]) == 0
            outcomes[name, overrides] = execute(orchestrator.load(name, [*given, *overrides]), until)
        return outcomes[name, overrides]

    return run


def assert_loads_with_equal_logits(outcome):
    url, summary = outcome.stages["export"]["url"], outcome.result("train").summary
    auto = transformers.AutoModelForCausalLM if summary["objective"] == "clm" else transformers.AutoModelForMaskedLM
    model, report = auto.from_pretrained(url, output_loading_info=True)
    assert not report["missing_keys"]
    trained = safetensors.torch.load(outcome.result("train").files[PROBE].read())
    torch.testing.assert_close(model(trained["input_ids"]).logits[0], trained["logits"], atol=1e-4, rtol=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(url)
    assert model(**tokenizer("one text", "and another", return_tensors="pt")).logits.isfinite().all()
    assert summary["steps"] == 20
    assert summary["validation_loss"]
    assert summary["tokens"] <= 20 * 8 * 64


@pytest.mark.parametrize("name", TEXTS)
def test_from_scratch(shrunk, name):
    assert_loads_with_equal_logits(shrunk(name))


@pytest.mark.parametrize(
    ("name", "start", "text"), [("biobert", "bert", "en-biomedical"), ("chinese-bert-wwm", "mbert", "zh-wikipedia")]
)
def test_continued(shrunk, name, start, text):
    first = shrunk(start)
    outcome = shrunk(name, f"model.pretrained={first.stages['export']['url']}", texts=[text])
    assert_loads_with_equal_logits(outcome)
    before, after = (
        safetensors.torch.load_file(f"{run.stages['export']['url']}/model.safetensors") for run in (first, outcome)
    )
    assert before.keys() == after.keys()
    assert 0 < max((after[key] - before[key]).abs().max() for key in before) < 20 * 1e-4 * 2


def test_continuing_from_a_checkpoint_adds_the_head_that_it_lacks(shrunk):
    first = shrunk("bert", "objective.sentence_task=none", "name=no-task")
    checkpoint = checkpoint_folder(first.training, 20).url
    outcome = shrunk("biobert", f"model.pretrained={checkpoint}", "name=with-task", texts=["en-biomedical"])
    assert any("start at random: bert.pooler.dense.weight" in note for note in outcome.notes)
    assert_loads_with_equal_logits(outcome)


def test_a_sentence_task_is_refused_on_shuffled_lines(shrunk):
    with pytest.raises(InputError, match=r"objective.sentence_task.*lines of this corpus are shuffled"):
        orchestrator.load("robbert", ["objective.sentence_task=sop"])
    shuffled = shrunk("robbert").stages["corpus"]["url"]
    with pytest.raises(InputError, match="lines of this corpus are shuffled"):
        shrunk("bertje", f"corpus.from={shuffled}")


def test_an_objective_that_does_not_suit_the_pretrained_model_is_refused_before_any_work(shrunk):
    with pytest.raises(InputError, match="gpt2 trains with 'clm', not 'mlm'"):
        shrunk("biobert", f"model.pretrained={shrunk('gpt2').stages['export']['url']}", texts=["en-biomedical"])


def test_a_tokenizer_that_is_not_the_pretrained_models_is_moved_to_or_else_refused(shrunk):
    start, other = shrunk("bert").stages["export"]["url"], shrunk("mbert").stages["tokenizer"]["url"]
    settings = ("biobert", f"model.pretrained={start}", f"tokenizer.from={other}")
    with pytest.raises(InputError, match=r"model\.pretrained: has another vocabulary"):
        shrunk(*settings, "model.new_vocabulary=false", texts=["en-biomedical"])
    assert_loads_with_equal_logits(shrunk(*settings, texts=["en-biomedical"]))


def test_a_tokenizer_from_a_decoders_export_gets_an_encoders_frame(shrunk):
    outcome = shrunk("bert", f"tokenizer.pretrained={shrunk('gpt2').stages['export']['url']}", "name=borrowing")
    encoded = transformers.AutoTokenizer.from_pretrained(outcome.stages["export"]["url"])("a", "b")
    assert [number for number in encoded["input_ids"] if number < 5] == [2, 3, 3]
    assert encoded["token_type_ids"] == [0, 0, 0, 1, 1]
