"""What we save gives our predictions in plain transformers, whatever the tokenizer, and saving notices when not."""

import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import registry
from orchestrator.errors import OrchestratorError
from orchestrator.evaluation import metrics
from orchestrator.evaluation.encoding import split_words
from orchestrator.evaluation.examples import Example
from orchestrator.evaluation.tasks import tagging
from orchestrator.evaluation.trial import check_saved
from orchestrator.tokenization.conversion import files_for_model
from tests.evaluation.helpers import evaluate, tiny_model
from tests.evaluation.test_models import EXAMPLES, opened, tuned
from tests.support.hub import hub_model
from tests.tokenization.helpers import learnt

PUBLISHED = {
    "google-bert/bert-base-uncased": "bert",
    "FacebookAI/roberta-base": "roberta",
    "distilbert/distilgpt2": "gpt2",
    "google-t5/t5-small": "bert",
    "qwen": "qwen2",
}
TOKENIZERS = [*registry.names("tokenizer"), *PUBLISHED]
TEXT = "Marijke Zwart verhuisde (in 1998) naar Súdwest-Fryslân."
TAGS = ["B-PER", "I-PER", "O", "O", "O", "O", "O", "O", "B-LOC", "O"]
SENTENCES = [Example(split_words(TEXT), TAGS), Example(["Naar", "Den", "Haag"], ["O", "B-LOC", "I-LOC"])]
PARTS = [
    "de",
    "Zoë",
    "U.S.",
    "'s",
    "-",
    "3,5",
    "€",
    "北京",
    "पानी",
    "น้ำ",
    "\u200b",
    "\u200c",
    "❤️",
    "[SEP]",
    "</s>",
    "▁",
    "½",
]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Tiny models, by the kind of tokenizer that we train or the name of a published one."""
    made = {}

    def base(name):
        if name not in made:
            folder = source = tmp_path_factory.mktemp("base")
            if name == "qwen":  # transformers takes this model's own tokenizer class, whatever the files say.
                theirs = transformers.Qwen2Tokenizer.from_pretrained(hub_model("distilbert/distilgpt2"))
                theirs.save_pretrained(folder)
            elif name in PUBLISHED:
                source = hub_model(name)
            else:
                for file, content in files_for_model(learnt(name), False, 512, segments=True).items():
                    (folder / file).write_bytes(content)
            sizes = {"num_key_value_heads": 1} if name == "qwen" else {}
            made[name] = tiny_model(folder, PUBLISHED.get(name, "bert"), source, **sizes)
        return made[name]

    return base


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.slow
def test_a_tagger_tags_alike_on_words_on_text_and_in_the_pipeline(bases, name, tmp_path):
    keys = {"epochs": 80, "learning_rate": 1e-2, "max_length": 128, "language_model_weight": 0}
    model, _ = tuned(bases(name), "tagging", SENTENCES, **keys)
    model.save(tmp_path)
    assert ("auto_map" in (tmp_path / "tokenizer_config.json").read_text()) == (name == "qwen")
    assert check_saved(model, str(tmp_path), SENTENCES) == "predictions"
    words, pipeline = SENTENCES[0].texts, transformers.pipeline("token-classification", str(tmp_path))
    assert model.predict(SENTENCES)[0]["prediction"] == TAGS

    encoded = pipeline.tokenizer(words, is_split_into_words=True, return_tensors="pt")
    best = pipeline.model(**encoded).logits[0].argmax(-1).tolist()
    assert [pipeline.model.config.id2label[best[encoded.word_ids().index(at)]] for at in range(len(words))] == TAGS
    assert pipeline.tokenizer(TEXT).input_ids == encoded.input_ids[0].tolist()
    found = [
        (TEXT[one["start"] : one["end"]], one["entity_group"]) for one in pipeline(TEXT, aggregation_strategy="simple")
    ]
    assert found == [(" ".join(words[start:end]), tag) for tag, start, end in metrics.entities(TAGS)]

    @settings(deadline=None, max_examples=40, derandomize=True)
    @given(st.lists(st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("".join), min_size=1, max_size=4))
    def any_words_get_our_ids(words):
        ours = model.windows([Example(words)])[0][0].row.ids
        assert pipeline.tokenizer(words, is_split_into_words=True).input_ids == ours
        assert pipeline.tokenizer(" ".join(words)).input_ids == ours

    any_words_get_our_ids()


@pytest.mark.parametrize("name", [name for name in TOKENIZERS if "roberta" not in name])
@pytest.mark.slow
def test_every_other_kind_passes_the_check(bases, name, tmp_path):
    long = Example(["A [SEP] and a </s> are text. " * 9, "So is <mask>, if it is cut. " * 9], "no")
    for kind, examples in (EXAMPLES | {"classification": [*EXAMPLES["classification"], long]}).items():
        if kind != "tagging":
            model, _ = opened(bases(name), kind, examples, max_length=32 if kind == "classification" else 256)
            model.save(tmp_path / kind)
            assert all(map(model.calls, examples))
            assert check_saved(model, str(tmp_path / kind), examples) == "predictions"


@pytest.mark.parametrize("name", ["unigram", "distilbert/distilgpt2"])
@pytest.mark.slow
def test_the_pipeline_gives_a_regression_its_number_and_a_relation_its_label(bases, name, tmp_path):
    asked = {
        "regression": (EXAMPLES["regression"][0], {"text": "A cat sits", "text_pair": "A cat"}, "prediction"),
        "relation": (EXAMPLES["relation"][1], "[TL]Ada[TL] met [HD] Bo [HD]", "probability"),
    }
    for kind, (example, text, key) in asked.items():
        model, _ = tuned(bases(name), kind, epochs=3, learning_rate=1e-2)
        model.save(tmp_path / kind)
        theirs = transformers.pipeline("text-classification", str(tmp_path / kind))([text])[0]
        assert theirs["score"] == pytest.approx(model.predict([example])[0][key], abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "file", "change", "message"),
    [
        ("classification", "tokenizer_config.json", {"model_input_names": ["input_ids"]}, "other token ids"),
        ("regression", "config.json", {"hidden_act": "tanh", "layer_norm_eps": 1.0}, "other scores than"),
        ("regression", "config.json", {"problem_type": None}, "other scores in `pipeline`"),
        ("tagging", "tokenizer_config.json", {"padding_side": "left"}, "other scores than"),
    ],
)
def test_the_check_fails_on_a_model_that_is_saved_wrongly(bases, kind, file, change, message, tmp_path):
    model, _ = opened(bases("unigram"), kind, max_length=256)
    model.save(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(OrchestratorError, match=message):
        check_saved(model, str(tmp_path), EXAMPLES[kind])


def test_a_trial_stops_before_training_if_its_tokenizer_would_differ(bases, tmp_path, monkeypatch):
    monkeypatch.setattr(tagging, "splitting_words", lambda tokenizer: tokenizer)
    (tmp_path / "tagged").write_text("Ada B-PER\nran O\n\n")
    task = {"kind": "tagging", "train": "tagged", "test": "tagged", "epochs": 10**7, "dev_share": 0}
    with pytest.raises(OrchestratorError, match="other token ids than here for 'Ada ran'"):
        evaluate(tmp_path, bases("unigram"), {"tags": task})


def test_a_fine_tuned_model_is_not_held_to_the_length_of_its_task(bases, tmp_path):
    opened(bases("unigram"), "classification", max_length=32)[0].save(tmp_path)
    assert opened(str(tmp_path), "classification", max_length=200)[0].setup.max_length == 200


def test_words_keep_their_marks_and_each_ideograph_is_one():
    assert split_words("पानी में, می\u200cخوانم 在北京。") == ["पानी", "में", ",", "می\u200cخوانم", "在", "北", "京", "。"]
