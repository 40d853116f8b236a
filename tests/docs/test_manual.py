"""The configs, commands and links that the manual shows are real ones."""

import re
import textwrap

import pytest
import typer
import yaml

import orchestrator
from orchestrator.cli.main import app
from orchestrator.config.loading import shipped_configs
from orchestrator.config.schema import Config
from orchestrator.launch.launcher import load_profile
from orchestrator.studies.design import load_study
from tests.docs.pages import PAGES, blocks, commands, write_extending_example


def named(entries):
    return [pytest.param(text, id=f"{page.name}-{number}") for number, (page, text) in enumerate(entries)]


def is_config(text):
    return yaml.safe_load(text).keys() <= {"extends", *Config.model_fields}


@pytest.mark.parametrize("text", named((page, text) for page, text in blocks("yaml") if is_config(text)))
def test_a_config_loads(tmp_path, monkeypatch, text):
    (tmp_path / "shown.yaml").write_text(text)
    write_extending_example(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "dutch.yaml").write_text(blocks("yaml")[0][1])  # The README's, which other pages extend.
    shown = yaml.safe_load(text)
    # A page may show one section alone, so the rest comes from the least that goes with it.
    least = [] if {"sources", "from"} & shown.get("corpus", {}).keys() else ["corpus.sources=[text.txt]"]
    least += ["train.steps=1"] * ("evaluate" in shown and not {"train", "model", "extends"} & shown.keys())
    least += ["objective.kind=entities"] * (shown.keys() == {"knowledge"})
    assert shown.keys() - {"extends"} <= orchestrator.load(tmp_path / "shown.yaml", least).model_fields_set


@pytest.mark.parametrize("text", named((page, text) for page, text in blocks("yaml") if not is_config(text)))
def test_a_profile_a_study_or_a_part_of_a_config_loads(tmp_path, text):
    (file := tmp_path / "shown.yaml").write_text(text)
    shown = yaml.safe_load(text)
    if "kind" in shown:
        assert load_profile(str(file)).kind == shown["kind"]
    elif "base" in shown:
        assert len(load_study(str(file)).variants) > 1
    elif "filters" in shown:
        (tmp_path / "my_filters.py").write_text("def keep(document, longest):\n    return True\n")
        file.write_text(f"corpus:\n  sources: [text.txt]\n{textwrap.indent(text, '  ')}")
        assert orchestrator.load(file).corpus.filters
    else:
        file.write_text(f"model: {{pretrained: gpt2}}\nevaluate:\n  tasks:\n{textwrap.indent(text, '    ')}")
        assert orchestrator.load(file).evaluate.tasks.keys() == shown.keys()


@pytest.mark.parametrize("words", named(commands()))
def test_a_command_takes_its_arguments(words):
    command = typer.main.get_command(app)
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
