import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator import InputError
from orchestrator.config import yaml_reader

CORPUS = "corpus:\n  sources: [data/text.txt]\n"
CLEAN = """name: café
corpus:
  sources:
    - path: data/text.txt
  languages: [no, nl]
train:
  learning_rate: 1e-4
  steps: 1_000
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def mistakes(path, text, *overrides):
    with pytest.raises(InputError) as caught:
        orchestrator.load(write(path / "c.yaml", text), overrides)
    return [line.strip() for line in str(caught.value).splitlines()]


def test_numbers_are_numbers_and_no_is_norwegian(tmp_path):
    config = orchestrator.load(write(tmp_path / "c.yaml", CLEAN))
    assert (config.train.learning_rate, config.train.steps, config.corpus.languages) == (1e-4, 1000, ["no", "nl"])
    assert orchestrator.load("c.yaml", ["corpus.languages=[no]"]).corpus.languages == ["no"]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", " \t\n\n").encode(),
        f"---\n{CLEAN}...\n".encode(),
        CLEAN.rstrip().encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, saved):
    clean = orchestrator.load(write(tmp_path / "clean.yaml", CLEAN))
    assert orchestrator.load(write(tmp_path / "saved.yaml", saved)).model_dump() == clean.model_dump()


def test_all_mistakes_come_at_once_with_key_line_and_nearest_name(tmp_path):
    text = """corpus:
  sources:
    - path: a.txt
      text_feild: body
model: {architecture: gpt2, size: tniy}
objective: {kind: mlm}
train:
  lerning_rate: 1e-4
  batch_size: many
  steps: 5
  epochs: 2
  log_every: true
  log_every: 0
tokeniser: {}
"""
    heading, *found = mistakes(tmp_path, text, "train.zero_stage=4", "checkpoint.kep=2", "seed")
    assert sorted(found) == sorted(
        [
            "c.yaml:4: corpus.sources.0.text_feild: unknown key; did you mean 'text_field'?",
            "c.yaml:5: model.size: 'tniy' is not known; did you mean 'tiny'?",
            "c.yaml:6: objective.kind: gpt2 trains with 'clm', not 'mlm'",
            "c.yaml:8: train.lerning_rate: unknown key; did you mean 'learning_rate'?",
            "c.yaml:9: train.batch_size: should be a valid integer, not 'many'",
            "c.yaml:11: train.epochs: cannot be set together with train.steps",
            "c.yaml:13: train.log_every: is set twice, first on line 12",
            "c.yaml:13: train.log_every: should be greater than or equal to 1, not 0",
            "c.yaml:14: tokeniser: unknown key; did you mean 'tokenizer'?",
            "override train.zero_stage=4: train.zero_stage: 4 is not known; the choices are auto, 0, 1, 2, 3",
            "override checkpoint.kep=2: checkpoint.kep: unknown key; did you mean 'keep'?",
            "override seed: should look like train.steps=100",
        ]
    )
    assert heading == "the config has 12 mistakes:"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "c.yaml:1: is empty"),
        ("- a\n", "c.yaml:1: is no mapping"),
        ("corpus:\n\tsources: [a]\n", "c.yaml:2: is not valid YAML: indent with spaces"),
        ("corpus:\n  sources: [a\ntrain: {}\n", "c.yaml:3: is not valid YAML"),
        ("seed: 1\nname: a\x01\n", "c.yaml:2: holds the control character"),
        ("corpsu: {sources: [a]}\n", "c.yaml:1: corpsu: unknown key; did you mean 'corpus'?"),
        ("corpus:\u00a0x\n  a: b\n", "c.yaml:1: has a no-break space"),
        ("seed: 1\n", "c.yaml: corpus: is required"),
        (CORPUS + "name: “mine”\n", "c.yaml:3: '“mine”' starts with a curly quote"),
        (CORPUS + "name: ../elsewhere\n", "c.yaml:3: name: names a folder"),
        (
            CORPUS + "extends: quickstrat\n",
            "c.yaml:3: extends: quickstrat: is neither a file nor a shipped config; did",
        ),
        (CORPUS + "extends: c.yaml\n", "c.yaml:3: extends: c.yaml extends itself"),
        (CORPUS + "train: 5\n", "c.yaml:3: train: should be a mapping"),
        (CORPUS + "train: {steps: true}\n", "c.yaml:3: train.steps: should be a number, not true"),
        (CORPUS + "train: {learning_rate: nan}\n", "c.yaml:3: train.learning_rate: should be a finite number"),
        (CORPUS + "train: {workers: 0}\n", "c.yaml:3: train.workers: should be a number from 1 up"),
        (CORPUS + "train: {workers: {min: 3, max: 2}}\n", "c.yaml:3: train.workers: min (3) is above max (2)"),
        (CORPUS + "train: {offload: all, zero_stage: 2}\n", "c.yaml:3: train.zero_stage: `offload: all` needs ZeRO 3"),
        (CORPUS + "train: {phases: [{share: 0.5}]}\n", "c.yaml:3: train.phases: the shares add up to 0.5"),
        (CORPUS + "train: {deepspeed: {optimizer: {}}}\n", "c.yaml:3: train.deepspeed.optimizer: is set through"),
        (CORPUS + "train: {continue_from: {run: c}}\n", "c.yaml:3: train.continue_from.run: is this very run"),
    ],
)
def test_one_mistake_gets_one_message(tmp_path, text, message):
    (found,) = mistakes(tmp_path, text)
    assert found.startswith(message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (yaml_reader.MAX_BYTES + 1), "larger than a config may be"),
        ("a: " + "[" * 100_000, "nested more than 32"),
        ("a: &a [*a]", "expands to more than"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28)), "expands to more"),
    ],
    ids=["size", "depth", "cycle", "aliases"],
)
def test_input_past_the_limits_is_refused(tmp_path, text, message):
    assert message in mistakes(tmp_path, text)[0]


def test_mappings_merge_lists_replace_and_null_removes(tmp_path):
    write(tmp_path / "base.yaml", CLEAN + "  batch_size: 4\ncheckpoint: {keep: 9}\n")
    text = "extends: base.yaml\ncorpus: {languages: [fi]}\ntrain: {epochs: 2, batch_size: null}\ncheckpoint: null\n"
    config = orchestrator.load(write(tmp_path / "c.yaml", text))
    assert (config.corpus.languages, len(config.corpus.sources)) == (["fi"], 1)
    assert (config.train.learning_rate, config.train.batch_size, config.checkpoint.keep) == (1e-4, 256, 3)
    assert (config.train.steps, config.train.epochs) == (None, 2)
    assert orchestrator.load("c.yaml", ["train.tokens=5"]).train.epochs is None
    assert orchestrator.load("c.yaml", {"train": None}).train is None


def test_a_name_or_a_folder_that_looks_like_a_number_keeps_its_spelling(tmp_path):
    config = orchestrator.load(write(tmp_path / "sub" / "c.yaml", CORPUS + "name: 1.10\nstore: 2024_01\n"))
    assert config.run_url == f"{tmp_path}/sub/2024_01/runs/1.10"


def test_a_mistake_in_the_parent_names_the_parent(tmp_path):
    write(tmp_path / "base.yaml", CORPUS + "seed: -1\n")
    assert mistakes(tmp_path, "extends: base.yaml\n")[0].startswith("base.yaml:3: seed:")


def test_paths_start_from_where_they_were_written(tmp_path):
    write(tmp_path / "shared" / "base.yaml", CORPUS)
    file = write(tmp_path / "mine" / "dutch.yaml", "extends: ../shared/base.yaml\n")
    config = orchestrator.load(file)
    assert config.corpus.sources[0].path == f"{tmp_path}/shared/data/text.txt"
    assert (config.store, config.name) == (f"{tmp_path}/store", "dutch")
    assert orchestrator.load(file, ["corpus.sources.0={path: b.txt}"]).corpus.sources[0].path == f"{tmp_path}/b.txt"
    assert orchestrator.load(write(file, CORPUS + "store: out\n")).store == f"{tmp_path}/mine/out"


def test_an_override_reaches_into_a_list(tmp_path):
    write(tmp_path / "c.yaml", "corpus: {sources: [{path: a}, {path: b, text_field: body}]}")
    first, second = orchestrator.load("c.yaml", ["corpus.sources.1.weight=2"]).corpus.sources
    assert (first.weight, second.weight, second.text_field) == (1, 2, "body")
    with pytest.raises(InputError, match="numbered from 0 to 1"):
        orchestrator.load("c.yaml", ["corpus.sources.2.weight=2"])


def test_a_config_at_a_url_finds_its_neighbours_there(bucket):
    from orchestrator.store.folder import Folder

    Folder(bucket).write("team/base.yaml", CORPUS.encode())
    Folder(bucket).write("team/nl/c.yaml", b"extends: ../base.yaml")
    assert orchestrator.load(f"{bucket}/team/nl/c.yaml").corpus.sources[0].path == f"{bucket}/team/data/text.txt"


def test_a_file_may_extend_the_shipped_config_of_its_own_name(tmp_path):
    config = orchestrator.load(write(tmp_path / "quickstart", "extends: quickstart\nseed: 5\n"))
    assert (config.seed, config.model.architecture) == (5, "modernbert")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 10**20) | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["path", "min", "run", "x"]), inner),
    max_leaves=5,
)
KEYS = ["name", "store", "extends", "corpus", "corpus.sources", "corpus.filters", "corpus.dedup", "corpus.languages"]
KEYS += ["train.workers", "train.phases", "train.betas", "train.continue_from", "train.deepspeed", "model.config"]


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_any_value_gives_a_config_or_a_message(changes):
    overrides = [f"{key}={yaml.safe_dump(value, default_flow_style=True)}" for key, value in changes.items()]
    try:
        assert orchestrator.load("quickstart", overrides).corpus is not None
    except InputError as error:
        assert any(key.partition(".")[0] in str(error) for key in changes)
