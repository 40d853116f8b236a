import subprocess
import sys

import jsonschema
import pytest
import yaml

from orchestrator import registry
from orchestrator.config.loading import shipped_configs
from orchestrator.config.reference import json_schema, reference, sections_in
from orchestrator.config.schema import Config
from tests.support.ranks import ROOT

EDITOR = jsonschema.Draft202012Validator(json_schema())


def generated(*options):
    """In a process of its own, which has loaded none of the other tests' plugins."""
    return subprocess.check_output([sys.executable, "-m", "orchestrator", "reference", *options], text=True)


def test_the_reference_page_and_the_json_schema_are_current():
    assert (ROOT / "docs/config-keys.md").read_text() == generated(), "run `make reference`"
    assert (ROOT / "docs/config.schema.json").read_text() == generated("--json"), "run `make reference`"


def test_every_component_and_setting_is_documented():
    components = [registry.find(group, name) for group, names in registry.BUILT_IN.items() for name in names]
    assert [component for component in components if not component.__doc__] == []
    sections = [Config, *components]
    for section in sections:
        sections += {inner for field in section.model_fields.values() for inner in sections_in(field)} - {*sections}
    fields = [(section, name, field) for section in sections for name, field in section.model_fields.items()]
    assert len(fields) > 300
    assert [
        entry[:2] for entry in fields if not (entry[1] == "kind" or entry[2].description or sections_in(entry[2]))
    ] == []


def test_the_reference_has_every_component():
    text = reference()
    assert [name for names in registry.BUILT_IN.values() for name in names if f"\n| `{name}` |" not in text] == []
    assert "## profile.cpu: `slurm`" in text and "## profile.cpu: `kubernetes`" in text


@pytest.mark.parametrize("name", [name for name, path in shipped_configs().items() if path.parent.name != "studies"])
def test_an_editor_accepts_every_shipped_config(name):
    EDITOR.validate(yaml.safe_load(shipped_configs()[name].read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "trian: {}",
        "train: {stpes: 1}",
        "train: {steps: many}",
        "model: {size: huge}",
        "corpus: {filters: [finewbe]}",
        "objective: {mask_rat: 0.2}",
    ],
)
def test_an_editor_marks_a_mistake(text):
    with pytest.raises(jsonschema.ValidationError):
        EDITOR.validate(yaml.safe_load(text))
