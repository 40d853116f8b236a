import ast
import inspect
from importlib import metadata

import pytest

from orchestrator.corpus.sources.docstrings import MIN_CHARACTERS, long_docstrings
from orchestrator.corpus.steps import source_steps
from orchestrator.errors import InputError
from tests.corpus.sources.helpers import configure, extract


def test_they_are_the_docstrings_that_python_finds():
    code = inspect.getsource(inspect)
    nodes = [n for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Module | ast.ClassDef | ast.FunctionDef)]
    wanted = {text.strip() for node in nodes if len(text := ast.get_docstring(node) or "") >= MIN_CHARACTERS}
    assert len(wanted) > 20
    assert set(long_docstrings(code.encode())) == wanted


def test_libraries_are_identified_by_name_and_version():
    (file,) = source_steps(configure({"docstrings": ["PyYAML", "pyyaml"]}))[0].find_inputs()
    assert file.digest == f"pyyaml=={metadata.version('pyyaml')}"


@pytest.mark.slow
def test_the_runtime_dependencies_give_enough_text_in_several_shards():
    result = extract({"docstrings": ["torch", "transformers", "ray", "numpy", "pyarrow", "deepspeed", "sympy"]})
    assert sum(shard["bytes"] for shard in result.summary["shards"]) > 15e6
    assert len(result.summary["shards"]) >= 8
    assert len(set(result.texts)) < 0.95 * len(result.texts)


def test_a_library_that_is_not_installed():
    with pytest.raises(InputError, match="did you mean 'numpy'") as error:
        extract({"docstrings": ["numpi"]})
    assert error.value.key == "corpus.sources.0.docstrings"


def test_the_partial_copy_of_a_library_that_ray_brings_to_its_workers_is_passed_over(monkeypatch):
    expected = extract({"docstrings": ["colorama", "psutil"]}).texts
    monkeypatch.syspath_prepend(str(metadata.distribution("ray").locate_file("ray/thirdparty_files")))
    assert "thirdparty_files" in str(metadata.distribution("colorama").locate_file(""))
    assert extract({"docstrings": ["colorama", "psutil"]}).texts == expected
