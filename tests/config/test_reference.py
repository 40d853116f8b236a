from orchestrator.config.reference import _keys_of_sections, _sections, reference
from tests.support.ranks import ROOT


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
