import json

import jsonschema
import pytest
import yaml

from orchestrator.config.loading import shipped_configs
from orchestrator.config.reference import _keys_of_sections, _sections, json_schema, reference
from tests.support.ranks import ROOT

EDITOR = jsonschema.Draft202012Validator(json_schema())


def test_the_reference_page_is_current():
    assert (ROOT / "docs" / "config-keys.md").read_text() == reference(), "run `make reference`"


def test_every_setting_is_documented():
    fields = [
        (key, name, field)
        for section, key in _keys_of_sections().items()
        for name, field in section.model_fields.items()
    ]
    assert len(fields) > 100
    assert [(key, name) for key, name, field in fields if not field.description and not _sections(field)] == []


def test_the_json_schema_is_current():
    assert json.loads((ROOT / "docs" / "config.schema.json").read_text()) == EDITOR.schema, "run `make reference`"


@pytest.mark.parametrize("name", [name for name, path in shipped_configs().items() if path.parent.name != "studies"])
def test_an_editor_accepts_every_shipped_config(name):
    EDITOR.validate(yaml.safe_load(shipped_configs()[name].read_text()))


@pytest.mark.parametrize(
    "text",
    ["trian: {}", "train: {stpes: 1}", "train: {steps: many}", "model: {size: huge}", "corpus: {filters: [finewbe]}"],
)
def test_an_editor_marks_a_mistake(text):
    with pytest.raises(jsonschema.ValidationError):
        EDITOR.validate(yaml.safe_load(text))
