import json
from pathlib import Path

import pytest

from orchestrator.config.loading import shipped_configs
from orchestrator.errors import InputError
from orchestrator.studies.design import Study, confounders, load_study, run_name
from orchestrator.training.sizing import size_up

BASE = """
corpus: {sources: [a.txt, b.txt]}
model: {size: tiny}
train: {steps: 100, batch_size: 8, sequence_length: 32}
"""
SHIPPED = [name for name, path in shipped_configs().items() if path.parent.name == "studies"]


@pytest.fixture
def study(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE)

    def load(text, *overrides):
        (tmp_path / "study.yaml").write_text(f"base: base.yaml\n{text}")
        return load_study(str(tmp_path / "study.yaml"), overrides)

    return load


def labels(study):
    return [variant.label for variant in study.variants]


def test_the_three_designs(study):
    factors = "vary: {objective.masking: [static, dynamic], objective.mask_rate: [0.1, 0.20]}"
    assert labels(study(factors)) == ["static, 0.1", "static, 0.20", "dynamic, 0.1", "dynamic, 0.20"]
    assert labels(study(factors, "design=one_at_a_time")) == ["static, 0.1", "dynamic, 0.1", "static, 0.20"]
    named = study("variants: {plain: {}, wide: {model: {size: mini}, train.learning_rate: 1e-3}}")
    assert [(each.config.model.size, each.config.train.learning_rate) for each in named.variants] == [
        ("tiny", 1e-4),
        ("mini", 1e-3),
    ]


def test_overrides_reach_the_base_or_the_study_and_paths_start_at_their_file(study, tmp_path):
    loaded = study(
        "vary: {corpus.sources.*.sample: [1, 0.5]}", "train.steps=7", "seeds=[4, 5]", "name=mine", "store=/s"
    )
    arm = loaded.arm(loaded.variants[1], 5)
    assert (arm.train.steps, arm.run_url, loaded.protocol.seeds) == (7, "/s/runs/mine-0.5-seed5", [4, 5])
    assert [(source.path, source.sample) for source in arm.corpus.sources] == [
        (str(tmp_path / name), 0.5) for name in ("a.txt", "b.txt")
    ]
    sent = json.dumps(loaded.to_dict(lambda config: config.model_dump(mode="json", exclude_unset=True)))
    assert Study.from_dict(json.loads(sent)).variants[1].config.model_dump() == loaded.variants[1].config.model_dump()


def test_arms_get_the_same_tokens_or_flops(study):
    sizes = [size_up(config, {}) for config in study("vary: {train.batch_size: [8, 32]}").configs]
    assert [(size["steps"], size["tokens"]) for size in sizes] == [(100, 25600), (25, 25600)]
    small, large = (size_up(config, {}) for config in study("budget: flops\nvary: {model.size: [mini, tiny]}").configs)
    assert large["flops"] == pytest.approx(small["flops"], rel=0.01)
    assert large["tokens"] > 2 * small["tokens"]


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("vary: {objective.unit: [word, subword]}", [], ("held_out_loss", False, False)),
        ("vary: {train.sequence_length: [32, 64]}", [], ("held_out_loss", True, False)),
        ("vary: {corpus.sources.0.sample: [1, 0.5]}", [], ("held_out_loss", True, True)),
        ("vary: {corpus.shuffle_lines: [false, true]}", ["held_out=[c.txt]"], ("held_out_loss", True, True)),
        ("vary: {tokenizer.kind: [bpe, unigram]}", ["model.architecture=gpt2"], ("bits_per_byte", True, False)),
        (
            "vary: {tokenizer.kind: [bpe, unigram]}",
            ["evaluate.tasks.t={kind: tagging, train: a, test: b}"],
            (None, False, False),
        ),
    ],
)
def test_what_arms_are_compared_on(study, text, overrides, expected):
    protocol = study(text, *overrides).protocol
    assert (protocol.loss, protocol.scores_apart, protocol.shares_tokenizer) == expected


def test_a_difference_beyond_the_factor_is_a_warning(study):
    assert not list(confounders(study("vary: {objective.masking: [static, dynamic], train.batch_size: [8, 16]}")))
    warnings = list(confounders(study("vary: {objective.sentence_task: [none, nsp]}")))
    assert "'nsp' also differs in objective.input_format: segment_pair, against packed" in warnings
    twins = study("variants: {a: {}, b: {train.zero_stage: 2}}")
    assert list(confounders(twins)) == ["'b' is the same training as 'a', so they share one result"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "vary:\n  objective.masking: [static, dinamic]",
            r"study.yaml:3: objective.masking: .* did you mean 'dynamic'",
        ),
        ("vary:\n  objective.maskin: [static, dynamic]", r"study.yaml:3: objective.maskin: unknown key"),
        ("vary: {objective.unit: word}", r"study.yaml:2: vary.objective.unit: should list two or more"),
        ("vary: {objective.unit: [word, word]}", "lists a value twice"),
        ("vary: {seed: [1, 2]}", "list those in `seeds`"),
        (
            "vary: {objective.unit: [word, subword]}\nseed: [1]",
            r"study.yaml:3: seed: unknown key; did you mean 'seeds'",
        ),
        ("vary: {objective.unit: [word, subword]}\nmetric: loss", "have no 'loss'"),
        ("vary: {tokenizer.vocab_size: [1000, 2000]}", "encoders with different tokenizers do not compare"),
        ("vary: {corpus.shuffle_lines: [false, true]}", "train on each other's held-out text"),
        (
            f"vary: {{train.batch_size: {list(range(1, 99))}, model.dropout: {[n / 100 for n in range(99)]}}}",
            "29,106 runs",
        ),
        ("train: {steps: 3}", "is no study"),
        ("vary: {corpus.sources.0.path: ['https://a:1@127.0.0.1/', 'https://a:2@127.0.0.1/']}", "only in a secret"),
    ],
)
def test_mistakes(study, text, message):
    with pytest.raises(InputError, match=message):
        study(text)


def test_labels_give_distinct_folder_names():
    names = {
        run_name("s", labels) for labels in (["a-b", "c"], ["a", "b-c"], ["a/b", "c"], ["a b", "c"], ["é" * 300, "c"])
    }
    assert len(names) == 5
    assert all(Path(name).name == name and len(name.encode()) < 170 for name in names)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_studies_vary_only_what_they_say(name):
    study = load_study(name, ["corpus.sources=[a.txt, b.txt]", "held_out=[c.txt]"])
    assert study.protocol.question
    assert study.protocol.loss
    assert [warning for warning in confounders(study) if "padding" not in warning] == []


def test_across_tokenizers_no_conclusion_rests_on_a_score_per_token(study):
    arguments = ("vary: {tokenizer.vocab_size: [1000, 2000]}", "evaluate.tasks.wiki={kind: perplexity, test: a}")
    assert study(*arguments).protocol.metric == "wiki.bits_per_byte"
    assert any("are per token" in warning for warning in confounders(study(*arguments)))
    with pytest.raises(InputError, match=r"have no 'wiki\.perplexity'"):
        study(*arguments, "metric=wiki.perplexity")


def test_a_pretrained_model_is_compared_by_its_own_kind_of_objective(study, tmp_path):
    (tmp_path / "xlnet").mkdir()
    (tmp_path / "xlnet/config.json").write_text('{"model_type": "xlnet", "vocab_size": 100}')
    for name in ("tokenizer.json", "model.safetensors"):
        (tmp_path / "xlnet" / name).write_text("{}")
    with pytest.raises(InputError, match="no loss in common"):
        study("vary: {objective.mask_rate: [0.1, 0.2]}", f"model={{pretrained: {tmp_path}/xlnet, size: null}}")


def test_a_secret_in_a_level_reaches_no_name(study):
    varied = study("vary: {corpus.sources.0.path: ['https://me:hunter2@127.0.0.1/a', 'https://127.0.0.1/b']}")
    assert "hunter2" not in repr([varied.protocol, labels(varied), [config.name for config in varied.configs]])
