"""The `docstrings` source. Each installed library stands for one file, and nothing is imported or parsed."""

from __future__ import annotations

import csv
import inspect
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from orchestrator.config.corpus import Source, SourceContext
from orchestrator.corpus.sources.records import Damage, Record, Records, Span, Unreadable
from orchestrator.errors import InputError, did_you_mean
from orchestrator.store.inputs import InputFile

MIN_CHARACTERS = 200
_QUOTES = b'"""'
_UNINDENTED = re.compile(r"\n\S")


def _check_libraries(value: Any) -> Any:
    if value is True or (isinstance(value, list) and value and all(isinstance(name, str) for name in value)):
        return value
    raise ValueError("should be true, or a list of installed libraries such as [torch, numpy]")


class DocstringsSource(Source):
    """The long docstrings of installed Python libraries: real text that needs no download."""

    docstrings: Annotated[bool | list[str], BeforeValidator(_check_libraries)]
    """`true` for every installed library, or a list of distribution names."""

    def fingerprint_settings(self, context: SourceContext) -> dict[str, Any]:
        # The inputs name the libraries, and no web page is involved.
        settings = super().fingerprint_settings(context) | {"corpus.sources.docstrings": True}
        del settings["corpus.extractor"]
        return settings

    def find_inputs(self, context: SourceContext) -> list[InputFile]:
        installed: dict[str, tuple[str, metadata.Distribution]] = {}
        for library in metadata.distributions(path=_library_folders()):
            header = (library.read_text("METADATA") or "")[:2000]
            fields = dict(reversed(re.findall(r"^(Name|Version): *(\S+)", header, re.M)))
            if len(fields) == 2 and (name := _normalise(fields["Name"])) not in installed:
                installed[name] = f"{name}=={fields['Version']}", library
        wanted = self.docstrings
        names = set(map(_normalise, wanted)) if isinstance(wanted, list) else set(installed)
        if missing := sorted(names - set(installed)):
            name = missing[0]
            raise InputError(
                f"no library '{name}' is installed; {did_you_mean(name, installed)}", context.key("docstrings")
            )
        chosen = (installed[name] for name in sorted(names))
        files = [InputFile(release, sum(size for _, size in _modules(library)), release) for release, library in chosen]
        return [file for file in files if file.size]

    def spans(self, file: InputFile, target: int) -> list[Span]:
        return list(pairwise([*range(0, file.size, target), file.size]))

    def records(self, file: InputFile, span: Span | None) -> Records:
        name, version = file.url.split("==")
        library = next(iter(metadata.distributions(name=name, path=_library_folders())), None)
        if library is None or library.version != version:
            raise Unreadable("a worker does not have this version of the library", "docstrings")
        start, stop = span or (0, file.size)
        offset = 0
        for module, size in _modules(library):
            if start <= offset < stop:
                try:
                    with open(str(library.locate_file(module)), "rb") as code:
                        for number, text in enumerate(long_docstrings(code.read())):
                            yield Record("text", text.encode(), module, position=f"{offset}.{number}")
                except OSError as error:
                    yield Damage(error.strerror or str(error), module)
            offset += size


def _library_folders() -> list[str]:
    """Ray and setuptools put partial copies of other libraries on the path, in folders within their own packages."""
    return [folder for folder in sys.path if not Path(folder).absolute().parent.joinpath("__init__.py").exists()]


def _normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _modules(library: metadata.Distribution) -> list[tuple[str, int]]:
    """Names and sizes. Scripts are left out, since their first line holds the path of the installation."""
    lines = [line for line in (library.read_text("RECORD") or "").splitlines() if ".py," in line and line[0] != "."]
    return sorted((row[0], int(row[2])) for row in csv.reader(lines) if len(row) == 3 and row[2].isdigit())


def long_docstrings(code: bytes) -> Iterator[str]:
    """Triple-quoted strings that open a module, a class or a function."""
    parts = code.split(_QUOTES)
    for before, string in zip(parts[:-2:2], parts[1::2], strict=False):
        if len(string) < MIN_CHARACTERS:
            continue
        above, _, prefix = before.rpartition(b"\n")
        above = above.rstrip().rpartition(b"\n")[2]
        if prefix.strip() in (b"", b"r") and (above.endswith(b":") or above[:1] in (b"", b"#")):
            text = string.decode(errors="replace").replace("\r", "")
            text = text if prefix.endswith(b"r") else text.replace("\\\n", "")
            text = text.replace("\n" + prefix.removesuffix(b"r").decode(), "\n")
            # `cleandoc` is slow, and needed only where the text is indented further than its quotation marks.
            text = (text if _UNINDENTED.search(text) else inspect.cleandoc(text)).strip()
            if len(text) >= MIN_CHARACTERS:
                yield text
