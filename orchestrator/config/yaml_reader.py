"""Reads YAML into plain values, and notes the line of every key.

Plain scalars follow YAML 1.2, where `1e-4` is a number and `no` is Norwegian. PyYAML alone follows 1.1.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from orchestrator.config.section import SpeltFloat, SpeltInt, Text
from orchestrator.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with aliases expanded, since a few lines of them can stand for billions of values."""

_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_LOOK_ALIKES = {"\u00a0": "a no-break space", "“": "a curly quote", "‘": "a curly quote", "„": "a curly quote"}


@dataclass
class YamlDocument:
    value: Any = None
    lines: dict[str, int] = field(default_factory=dict)
    """By dotted key."""
    problems: list[tuple[int, str]] = field(default_factory=list)
    """(line, message) for mistakes that leave the rest readable."""


def decode(data: bytes, name: str) -> str:
    """The text of a file as editors save it: UTF-8, UTF-16 or Windows-1252."""
    if len(data) > MAX_BYTES:
        raise InputError(f"{name}: is larger than a config may be ({MAX_BYTES >> 20} MiB)")
    detected = json.detect_encoding(data)  # YAML's rules for this are JSON's.
    for encoding in ("utf-8", "cp1252") if detected == "utf-8" else (detected,):
        try:
            return data.decode(encoding).lstrip("\ufeff").removesuffix("\x1a")
        except UnicodeDecodeError:
            continue
    raise InputError(f"{name}: is not text in UTF-8, UTF-16 or Windows-1252")


def parse(text: str, name: str, base: str) -> YamlDocument:
    """`name` is for messages. Relative paths in the text will start from `base`."""
    # Editors leave tabs at the ends of lines, where they mean nothing and PyYAML refuses them.
    text = re.sub(r"[ \t]+(?=\r?$)", "", text, flags=re.MULTILINE)
    try:
        _check_depth(text, name)
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if (pasted := re.search(r"(^ *|:|-)\u00a0", text, re.MULTILINE)) is not None:
            line = text.count("\n", 0, pasted.start()) + 1
            raise InputError(f"{name}:{line}: has a no-break space where YAML needs a plain one") from None
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        opened = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{name}:{line}: is not valid YAML: {problem}{opened}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{name}:{line}: holds the control character {chr(error.character)!r}") from None
    reader = _Reader(name, base)
    if root is not None:
        reader.document.value = reader.read(root, "", 0)
    return reader.document


def _check_depth(text: str, name: str) -> None:
    depth = 0
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise InputError(f"{name}:{line}: is nested more than {MAX_DEPTH} levels deep")


class _Reader:
    def __init__(self, name: str, base: str) -> None:
        self.name, self.base = name, base
        self.document = YamlDocument()
        self.values = 0

    def read(self, node: yaml.Node, key: str, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise InputError(f"{self.name}:{node.start_mark.line + 1}: expands to more than {limits}")
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        for index, item in enumerate(node.value):
            self.document.lines[f"{key}.{index}".lstrip(".")] = item.start_mark.line + 1
        return [self.read(item, f"{key}.{index}".lstrip("."), depth + 1) for index, item in enumerate(node.value)]

    def _mapping(self, node: yaml.MappingNode, key: str, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            line, name = name_node.start_mark.line + 1, name_node.value
            if not isinstance(name, str):
                self.document.problems.append((line, "a key should be a plain name"))
            elif name == "<<":
                merged = self.read(value_node, key, depth + 1)
                for mapping in merged if isinstance(merged, list) else [merged]:
                    if isinstance(mapping, dict):
                        inherited = mapping | inherited
                    else:
                        self.document.problems.append((line, "<< takes a mapping"))
            else:
                child = f"{key}.{name}".lstrip(".")
                if name in own:
                    first = self.document.lines[child]
                    self.document.problems.append((line, f"{child}: is set twice, first on line {first}"))
                self._check_look_alikes(name, line)
                self.document.lines[child] = line
                own[name] = self.read(value_node, child, depth + 1)
        return inherited | own

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        text = Text(node.value)
        text.base = self.base
        if node.style is not None:
            return text
        if text.lower() in _CONSTANTS:
            return _CONSTANTS[text.lower()]
        for pattern, kind in ((_INTEGER, SpeltInt), (_FLOAT, SpeltFloat)):
            if pattern.fullmatch(text):
                number = kind(text.replace("_", ""))
                number.text = text
                return number
        self._check_look_alikes(text, node.start_mark.line + 1)
        return text

    def _check_look_alikes(self, spelling: str, line: int) -> None:
        if what := _LOOK_ALIKES.get(spelling[:1]):
            self.document.problems.append((line, f"{spelling!r} starts with {what}: type a plain one"))
