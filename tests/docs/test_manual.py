"""The configs, commands and links that the manual shows are real ones."""

import re
import shlex

import pytest
import typer
import yaml

import orchestrator
from orchestrator.cli.main import app
from orchestrator.config.loading import shipped_configs
from orchestrator.config.schema import Config
from tests.support.ranks import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(*languages):
    pattern = rf"^```(?:{'|'.join(languages)})\n(.*?)^```"
    return [(page, text) for page in PAGES for text in re.findall(pattern, page.read_text(), re.S | re.M)]


def named(entries):
    return [pytest.param(text, id=f"{page.name}-{number}") for number, (page, text) in enumerate(entries)]


def is_config(text):
    return yaml.safe_load(text).keys() <= {"extends", *Config.model_fields}


@pytest.mark.parametrize("text", named((page, text) for page, text in blocks("yaml") if is_config(text)))
def test_a_config_loads(tmp_path, text):
    (tmp_path / "shown.yaml").write_text(text)
    (tmp_path / "dutch.yaml").write_text(blocks("yaml")[0][1])  # The README's, which other pages extend.
    shown = yaml.safe_load(text)
    # A page may show one section alone, so the rest comes from the least that goes with it.
    least = [] if {"sources", "from"} & shown.get("corpus", {}).keys() else ["corpus.sources=[text.txt]"]
    least += ["train.steps=1"] * ("evaluate" in shown and not {"train", "model", "extends"} & shown.keys())
    least += ["objective.kind=entities"] * (shown.keys() == {"knowledge"})
    assert shown.keys() - {"extends"} <= orchestrator.load(tmp_path / "shown.yaml", least).model_fields_set


COMMANDS = [
    (page, line.removeprefix("$ "))
    for page, text in blocks("sh", "console")
    for line in text.replace("\\\n", " ").splitlines()
    if line.removeprefix("$ ").startswith("orchestrator ")
]


@pytest.mark.parametrize("line", named(COMMANDS))
def test_a_command_takes_its_arguments(line):
    command, (_, *words) = typer.main.get_command(app), shlex.split(line, comments=True)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    given = command.make_context(command.name, words).params
    assert given
    if (path := shipped_configs().get(given.get("config"))) and path.parent.name != "studies":
        orchestrator.load(given["config"], given.get("overrides"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], heading
