import subprocess
import sys

import pytest
from pydantic import ValidationError

from orchestrator import registry
from orchestrator.config.corpus import Dedup, Filter
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.corpus.dedup import METHODS
from orchestrator.corpus.steps import corpus_step
from orchestrator.errors import InputError
from orchestrator.pipeline.fingerprints import record_of
from tests.corpus.helpers import config_of


def fingerprint(**corpus):
    step = corpus_step(config_of(**corpus))
    return record_of(step, [], step.find_inputs(), step.version)["fingerprint"]


@pytest.mark.parametrize(
    ("settings", "place", "advice"),
    [
        ({"filters": ["finweb"]}, "filters.0", "did you mean 'fineweb'"),
        ({"filters": ["c4", {"gofer": {}}]}, "filters.1.gofer", "did you mean 'gopher'"),
        ({"filters": [{"gopher_quality": {"min_word": 1}}]}, "filters.0.gopher_quality.min_word", "'min_words'"),
        ({"filters": [{"c4": {}, "gopher": {}}]}, "filters.0", "one name"),
        ({"filters": ["url_blocklist"]}, "filters.0", "{url_blocklist: {lists: ...}}"),
        ({"filters": [{"python": "no_such_module:keep"}]}, "filters.0.python", "no no_such_module.py"),
        ({"dedup": ["minhsh"]}, "dedup.0", "did you mean 'minhash'"),
        ({"dedup": [], "dedup_against": ["old"]}, "dedup_against", "no effect"),
        ({"languages": ["en", "Dutch"]}, "languages.1", "did you mean 'nl'"),
        ({"languages": ["pt-BR"]}, "languages.0", "did you mean 'pt'"),
        ({"languages": ["nl-BE"]}, "languages.0", "did you mean 'nl'"),
        *(({"languages": [code]}, "languages.0", "is a valid language code, but") for code in ("gsw", "ckb", "nds")),
        ({"languages": ["pap"]}, "languages.0", "set corpus.language_model"),
    ],
)
def test_a_mistake_names_its_key_and_the_nearest_name(settings, place, advice):
    with pytest.raises(ValidationError) as raised:
        config_of(**settings)
    (error,) = raised.value.errors()
    assert ".".join(map(str, error["loc"])) == f"corpus.{place}"
    assert advice in error["msg"]


def test_a_file_gets_its_line_blamed_and_no_is_norwegian(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("corpus:\n  sources: [a]\n  languages: [no, nb, iw]\n  filters:\n    - gopher:\n")
    assert load(path).corpus.languages == ["no", "no", "he"]
    path.write_text(path.read_text() + "    - fineweeb\n")
    with pytest.raises(InputError, match=r"a\.yaml:6.*'fineweb'"):
        load(path)


def test_a_preset_takes_settings_for_its_members_and_keeps_its_own():
    config = config_of(filters=[{"fineweb": {"gopher_repetition": None, "c4_quality": {"min_sentences": 1}}}])
    filters = {name: settings for name, settings, _ in config.corpus.filters_for(0, web=False)}
    assert list(filters) == ["language", "gopher_quality", "c4_quality", "fineweb_quality", "keywords"]
    assert (filters["c4_quality"].min_sentences, filters["c4_quality"].sentence_lines_only) == (1, False)
    again = Config.model_validate_json(config.model_dump_json())
    assert corpus_step(again).settings == corpus_step(config).settings


def test_every_name_has_its_code():
    assert set(Dedup.model_fields) == set(METHODS)
    for name in registry.names("filter"):
        for web in (True, False):
            for listed in registry.find("filter", name).model_construct().expand(name, "", web):
                assert type(listed.filter).apply is not Filter.apply


def test_files_count_by_their_content_and_role_and_not_by_their_place(tmp_path):
    for name, content in {"a": "one", "copy": "one", "b": "two"}.items():
        (tmp_path / name).write_text(content)

    def of(urls, words):
        lists = {"url_blocklist": urls, "word_blocklist": words}
        return fingerprint(filters=[{kind: {"lists": [str(tmp_path / n) for n in lists[kind]]}} for kind in lists])

    assert of(["a"], ["b"]) == of(["copy"], ["b"]) != of(["b"], ["b"])
    assert of(["a", "b"], ["a"]) != of(["a"], ["b", "a"])


def test_the_filters_of_a_source_and_their_files_change_the_corpus_and_not_the_extract(tmp_path):
    def source(filters):
        return {"sources": [{"path": "unused", "filters": filters}]}

    listed = source([{"word_blocklist": {"lists": str(tmp_path / "list")}}])
    prints = [fingerprint(), fingerprint(**source([])), fingerprint(**source(["auto"]))]
    for word in ("one", "other"):
        (tmp_path / "list").write_text(word)
        prints.append(fingerprint(**listed))
    assert len(set(prints)) == 5
    assert corpus_step(config_of(**listed)).needs[0].settings == corpus_step(config_of()).needs[0].settings


@pytest.mark.parametrize(
    ("entry", "key"),
    [
        ({"url_blocklist": {"lists": []}}, "url_blocklist.lists"),
        ({"c4": {"word_blocklist": {"lists": []}}}, "c4.word_blocklist.lists"),
        ({"quality_classifier": {"trusted": []}}, "quality_classifier.trusted"),
        ({"annotations": {"drop": ["adult"]}}, "annotations.drop"),
    ],
)
def test_a_filter_without_its_files_is_refused(entry, key):
    with pytest.raises(InputError, match="is empty") as raised:
        corpus_step(config_of(sources=[{"path": "unused", "filters": [entry]}])).check()
    assert raised.value.key == f"corpus.sources.0.filters.0.{key}"


def test_the_source_of_a_python_filter_enters_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prints = set()
    for verdict in ("True", "False"):
        (tmp_path / "mine.py").write_text(f"def keep(document): return {verdict}")
        prints.add(fingerprint(filters=[{"python": "mine:keep"}]))
    assert len(prints) == 2


def test_settings_count_unless_they_say_only_how():
    assert fingerprint() == fingerprint(workers=3, filters=[{"auto": {}}], dedup=["exact", {"minhash": None}])
    changes = [{}, {"languages": ["nl"]}, {"dedup": ["minhash", "exact"]}, {"shuffle_lines": True}, {"data_seed": 1}]
    changes += [{"sources": [{"path": "unused", "name": "books"}]}, {"dedup": ["exact", {"minhash": {"bands": 9}}]}]
    assert len({fingerprint(**change) for change in changes}) == len(changes)


def test_a_hub_name_is_told_from_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert config_of(language_model="cis-lmu/glotlid").corpus.language_model == "hf://cis-lmu/glotlid/model.bin"
    for path in ("models/mine", "missing/lid.176.bin"):
        assert config_of(language_model=path).corpus.language_model == str(tmp_path / path)


def test_planning_imports_nothing_heavy():
    code = """
import sys
from orchestrator.config.schema import Config
from orchestrator.corpus.steps import corpus_step
corpus_step(Config.model_validate({"corpus": {"sources": ["a"], "languages": ["nl"], "filters": ["oscar"]}}))
print(sorted({"numba", "pyarrow"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_faulty_model_or_function_is_found_before_any_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def keep(document): return True")
    corpus_step(config_of(filters=[{"python": "mine:keep"}])).check()
    with pytest.raises(InputError, match="no function 'kep'"):
        corpus_step(config_of(filters=[{"python": "mine:kep"}])).check()
    with pytest.raises(InputError, match="not a fastText model"):
        corpus_step(config_of(language_model="mine.py")).check()


def test_a_filters_files_are_known_by_their_keys_in_the_config():
    config = config_of(filters=[{"c4": {"word_blocklist": {"lists": "/words"}}}])
    assert config.places()["corpus.filters.0.c4.word_blocklist.lists.0"] == "/words"


def test_folders_of_lists_and_evaluation_sets_pass_over_readmes_and_keep_held_out_splits(tmp_path):
    (tmp_path / "README.md").write_text("About these files")
    config = config_of(filters=[{"word_blocklist": {"lists": str(tmp_path)}}], decontaminate={"against": str(tmp_path)})
    with pytest.raises(InputError, match="holds no data"):
        corpus_step(config).find_inputs()
    names = ["test-00000-of-00001.parquet", "words.txt"]
    for name in names:
        (tmp_path / name).write_text("content")
    assert [file.url.rpartition("/")[2] for file in corpus_step(config).find_inputs()] == 2 * names
