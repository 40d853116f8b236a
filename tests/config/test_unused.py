"""A setting is used or refused. One that is only inherited gives way to the choice that makes it needless."""

import pytest

import orchestrator
from orchestrator.errors import InputError
from orchestrator.studies.design import load_study

PAIRS = [
    ("corpus.filters=[gopher]", "corpus.from=/store/corpus/a"),
    ("corpus.languages=[nl]", "corpus.from=/store/corpus/a"),
    ("tokenizer.vocab_size=500", "tokenizer.from=/store/tokenizer/a"),
    ("tokenizer.lowercase=true", "tokenizer.pretrained=gpt2"),
    ("tokenizer.vocab_size=500", "model={pretrained: gpt2, new_vocabulary: false}"),
    ("model.output_bias=frequencies", "model.pretrained=gpt2"),
    ("tokenizer.kind=bpe", "objective={kind: distillation, teacher: bert}"),
    ("model.size=mini", "model.pretrained=gpt2"),
    ("objective.mask_rate=0.4", "model.architecture=gpt2"),
    ("objective.temperature=3", "objective.kind=mlm"),
    ("objective.longest_ngram=2", "objective.unit=word"),
    ("objective.masking=static", "model={architecture: xlnet, config: null}"),
    ("train.decay_share=0.3", "train.schedule=cosine"),
    ("train.betas=[0.8, 0.9]", "train={optimizer: adafactor, zero_stage: 0}"),
]


@pytest.mark.parametrize(("setting", "choice"), PAIRS)
def test_beside_the_choice_it_is_refused_and_below_it_it_gives_way(tmp_path, setting, choice):
    key, _, value = setting.partition("=")
    for overrides in ([setting, choice], [choice, setting]):
        with pytest.raises(InputError, match=rf"override {key}=.*: {key}: has no effect, since"):
            orchestrator.load("quickstart", overrides)
    section, name = key.split(".")
    (tmp_path / "mine.yaml").write_text(f"extends: quickstart\n{section}: {{{name}: {value}}}")
    assert orchestrator.load(tmp_path / "mine.yaml", [choice])


def test_a_recipes_choice_does_not_silence_the_users_setting(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: distilbert\ntokenizer:\n  vocab_size: 8000\n")
    with pytest.raises(InputError, match=r"mine.yaml:3: tokenizer.vocab_size: .* objective.teacher brings a tokenizer"):
        orchestrator.load(tmp_path / "mine.yaml")


def test_a_studys_base_may_have_a_setting_for_some_of_its_variants_but_it_may_not_vary_an_unused_one(tmp_path):
    (study := tmp_path / "study.yaml").write_text("base: quickstart\nvary: {objective.unit: [word, ngram]}")
    assert len(load_study(str(study), ["objective.longest_ngram=2"]).variants) == 2
    study.write_text("base: quickstart\nvary: {objective.longest_ngram: [2, 4]}")
    with pytest.raises(InputError, match="longest_ngram: has no effect"):
        load_study(str(study))
