import json
import re
import shutil
from pathlib import Path

import lxml.html
import pytest
from huggingface_hub import ModelCard

import orchestrator
from orchestrator.cli.report import report as report_command
from orchestrator.errors import InputError
from orchestrator.pipeline.planning import make_plan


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


def test_the_exports_card_has_the_scores_and_a_config_that_repeats_the_run(reported, tmp_path):
    card = ModelCard(read(reported, "export", "README.md"))
    scores = json.loads(read(reported, "evaluate", "scores.json"))["mood"]
    assert (card.data.pipeline_tag, card.data.language) == ("fill-mask", ["en"])
    assert {result.metric_type: result.metric_value for result in card.data.eval_results} == scores
    assert re.search(r"\| mood \| accuracy \| [\d.]+ \| [\d.]+ \| [-+][\d.]+ \|", card.text)
    prose, _, config = re.fullmatch(r"(?s)(.*)\n(`{3,})yaml\n(.*)\2\n", card.text).groups()
    assert not re.search(r"(?<!\\)(<script|\[a\]\()", prose)

    (tmp_path / "again.yaml").write_text(config)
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
    with pytest.raises(InputError, match="is no run or study"):
        report_command(str(tmp_path))
