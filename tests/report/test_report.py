import json
import re
import shutil
import socket
from pathlib import Path

import lxml.html
import pytest
import yaml
from huggingface_hub import ModelCard

import orchestrator
from orchestrator.cli.output import summarise
from orchestrator.cli.results import report as report_command
from orchestrator.errors import InputError
from orchestrator.export.model_card import config_text, for_publishing
from orchestrator.export.run_facts import facts_of, warnings_of
from orchestrator.pipeline.planning import make_plan
from orchestrator.report.pages import MODEL_CARD as CARD
from orchestrator.report.pages import report_files
from orchestrator.steps.step import Lock, StoredRun


def read(outcome, stage, name):
    return Path(outcome.stages[stage]["url"], name).read_text()


def test_the_json_says_what_ran(reported):
    report, train = json.loads(read(reported, "report", "report.json")), reported.result("train").summary
    stats = json.loads(read(reported, "corpus", "stats.json"))
    assert (report["format"], report["kind"], report["finished"]) == (1, "run", True)
    corpus = report["corpus"]
    assert corpus["dropped"] == stats["dropped"]
    assert sum(source["bytes"] for source in corpus["sources"]) == corpus["bytes"] == stats["bytes_out"]
    assert corpus["bytes"] / 10 < corpus["words"] < corpus["tokens"] < corpus["bytes"]
    assert (report["model"]["width"], report["model"]["parameters"]) == (32, train["parameters"])
    assert (report["objective"]["unit"], report["compute"]["tokens"]) == ("word", 20 * 8 * 32)
    assert [line["loss"] for line in report["curves"]] == reported.column("loss")
    assert {"BERTje", "RoBERTa base"} <= {model["title"] for model in report["published"]}


def test_the_report_leaves_the_export_as_its_manifest_has_it(reported):
    export = reported.result("export")
    assert {path.name for path in Path(export.url).iterdir()} == {*export.files, "manifest.json"}
    assert export.files["README.md"].read()


def test_no_path_host_or_text_of_the_corpus_leaves_with_an_export(reported, tmp_path_factory):
    samples = json.loads(read(reported, "tokens", "samples.json"))
    examples = reported.result("report").summary["examples"]
    assert examples
    private = [str(tmp_path_factory.getbasetemp()), "pages.jsonl", "task.jsonl", socket.gethostname(), "/tmp/"]
    private += [sample["text"][:40] for sample in samples] + [example["text"] for example in examples]
    for path in [*Path(reported.stages["export"]["url"]).iterdir(), Path(reported.stages["report"]["url"], CARD)]:
        assert [text for text in private if len(text) > 4 and text.encode() in path.read_bytes()] == [], path


def test_a_card_names_public_origins_only(tmp_path):
    sources = [
        {"crawl": {"seeds": ["https://intranet.example/"], "user_agent": "bot (me@intranet.example)"}},
        {"commoncrawl": "CC-MAIN-2024-22"},
        {"path": "s3://intranet-bucket/notes.csv", "text_field": "intranet_body", "name": "notes"},
    ]
    overrides = {"store": tmp_path, "corpus.sources": sources, "train.wandb.project": "intranet"}
    config = orchestrator.load("modernbert", overrides)
    run = StoredRun(config.store, config.run_url, Lock(config=config.model_dump(mode="json")))
    shown = config_text(for_publishing(facts_of(run)))
    assert "intranet" not in shown
    assert all(word in shown for word in ("CC-MAIN-2024-22", "notes", "modernbert", "wsd"))


def test_a_model_that_has_learnt_no_context_says_so_everywhere(reported):
    train = reported.result("train").summary
    assert train["validation_loss"] > train["unigram_loss"]
    places = [read(reported, "export", "README.md"), read(reported, "report", "report.html")]
    assert all("learnt no context" in text for text in (*places, summarise(make_plan(reported.config))))
    assert not warnings_of(train | {"validation_loss": 0.9 * train["unigram_loss"]})


def test_the_reports_card_has_the_scores_and_its_config_repeats_the_run(reported, tmp_path):
    card = ModelCard(read(reported, "report", CARD))
    scores = json.loads(read(reported, "evaluate", "scores.json"))["mood"]
    assert (card.data.pipeline_tag, card.data.language) == ("fill-mask", ["en"])
    assert {result.metric_type: result.metric_value for result in card.data.eval_results} == scores
    assert re.search(
        r"\| mood \| accuracy \| [\d.]+ \| [\d.]+ \| [-+][\d.]+ \([-+][\d.]+ to [-+][\d.]+\) \|", card.text
    )
    prose, _, config = re.fullmatch(r"(?s)(.*)\n(`{3,})yaml\n(.*)\2\n", card.text).groups()
    assert not re.search(r"(?<!\\)(<script|\[a\]\()", prose)

    whole = json.loads(read(reported, "report", "report.json"))["config"]
    assert yaml.safe_load(config)["train"] == whole["train"]
    (tmp_path / "again.yaml").write_text(config_text({"config": whole}))
    again = make_plan(orchestrator.load(tmp_path / "again.yaml", {"store": reported.config.store}), until="evaluate")
    assert not again.missing


def test_crawled_text_and_the_users_stay_text(reported, hostile):
    page = lxml.html.fromstring(read(reported, "report", "report.html"))
    assert page.xpath("//script | //img | //a") == []
    assert f"{hostile} and more words" in page.xpath("//details/pre/text()")
    assert hostile in page.xpath("//td/text()")


def test_an_unfinished_run_has_a_report_as_far_as_it_has_come(reported, tmp_path, capsys):
    store = shutil.copytree(reported.config.store, tmp_path / "moved")
    run = f"{store}/runs/{reported.config.name}"
    for stage in ("report", "evaluate", "export", "train", "tokens", "tokenizer", "corpus"):
        next(store.glob(f"{stage}/{Path(reported.stages[stage]['url']).name}/manifest.json")).unlink()
        report_command(run, as_json=True)
        assert json.loads(capsys.readouterr().out) == {"report": run, "finished": stage == "report"}
    page = Path(run, "report.html").read_text()
    assert "Not finished" in page
    assert "<polyline" in page
    with pytest.raises(InputError, match="is no run"):
        report_command(str(tmp_path))


def test_the_page_shows_each_class_and_the_errors(reported, hostile):
    report = json.loads(read(reported, "report", "report.json"))
    mood = report["breakdown"]["mood"]
    assert [(one["class"], one["support"]) for one in mood["classes"]] == [("bad", 8), ("good", 8)]
    mood["confusion"] = [["bad", "bad", 8], ["good", "bad", 3], ["good", "good", 5]]
    mood["errors"] = [dict.fromkeys(("gold", "predicted", "about", "text"), hostile) | {"confidence": 0.75, "line": 2}]
    page = lxml.html.fromstring(report_files(report)["report.html"])
    (section,) = page.xpath("//section[h2='Errors in mood']")
    assert [cell.text for cell in section.xpath("(.//table)[2]//td")] == ["8", "0", "3", "5"]
    assert section.text_content().count(hostile) == 4 and not page.xpath("//script | //img")
