"""robots.txt by RFC 9309, with Crawl-delay, Request-rate and Sitemap."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

# With the common misspellings, and a colon that may be missing.
_RECORD = re.compile(
    r"\s*(?:(?P<agent>user[ _-]?agent)|(?P<allow>allow)|(?P<disallow>di(?:ss?a|as)l{1,2}[oa]w)"
    r"|(?P<delay>crawl[ _-]?delay)|(?P<rate>request[ _-]?rate)|(?P<sitemap>site-?maps?))(?:\s*:|\s)",
    re.IGNORECASE,
)
_SECONDS = re.compile(r"\d+\.?\d*|\.\d+")
_RATE = re.compile(r"0*([1-9]\d{0,8})\s*/\s*(\d{1,9})([smhd]?)", re.IGNORECASE)
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPELT_TWO_WAYS = re.compile(r"%[0-9a-fA-F]{2}|[^\w.~/:=,;@!'()?&+%-]", re.ASCII)
_PLAIN = re.compile(r"[\w.~/:=,;@!'()-]", re.ASCII)
_ORIGIN = re.compile(r"https?://[^/?]*", re.IGNORECASE)


class Rule(NamedTuple):
    """The greatest of those that match decides: the longest, and of equals the one that allows."""

    length: int
    allows: bool
    pieces: list[str]
    """What lies between the wildcards."""
    anchored: bool

    def matches(self, path: str) -> bool:
        # No regular expression, which a pattern of many wildcards could keep busy for ever.
        if not path.startswith(self.pieces[0]):
            return False
        at = len(self.pieces[0])
        for piece in self.pieces[1:]:
            if (found := path.find(piece, at)) < 0:
                return False
            at = found + len(piece)
        return not self.anchored or at == len(path) or (len(self.pieces) > 1 and path.endswith(self.pieces[-1]))


class RobotsRules:
    """What a robots.txt asks of the crawler that has this name."""

    def __init__(self, text: str, name: str) -> None:
        self.sitemaps: list[str] = []
        records: dict[str, list[tuple[str, str]]] = defaultdict(list)
        # Only a rule ends a group. A delay is meant for the names just above it.
        group, just_above, has_rules, previous = set[str](), set[str](), False, ""
        for field, value in _records(text):
            if field == "sitemap":
                self.sitemaps += [value] * bool(value)
                continue
            if field == "agent":
                named = _names_in(value) & {name, "*"}
                group = named | (set() if has_rules else group)
                just_above = named | (just_above if previous == "agent" else set())
                has_rules = False
            has_rules, previous = has_rules or field in ("allow", "disallow"), field
            for agent in just_above if field in ("delay", "rate") else group:
                records[agent].append((field, value))
        ours = records.get(name) or records["*"]
        self.delay = max((_delay(field, value) for field, value in ours if field in ("delay", "rate")), default=0)
        rules = (_rule(value, field == "allow") for field, value in ours if field in ("allow", "disallow") and value)
        self._rules = sorted(rules, reverse=True)

    def allow(self, url: str) -> bool:
        if not self._rules:
            return True
        path = _comparable(_path_of(url))
        return path == "/robots.txt" or next((rule.allows for rule in self._rules if rule.matches(path)), True)


def _records(text: str) -> Iterator[tuple[str, str]]:
    for line in re.split("[\r\n]", text):
        if record := _RECORD.match(line):
            yield str(record.lastgroup), line[record.end() :].partition("#")[0].strip()


def _names_in(value: str) -> set[str]:
    """A name is matched whole, without its version: `my` is not `mybot`, and `MyBot/2` is."""
    names = (re.split(r"[\s/;(]", part.strip())[0] for part in value.lower().split(","))
    return {name.strip("*") or "*" for name in names if name}


def _delay(field: str, value: str) -> float:
    if field == "delay":
        return float(seconds[0]) if (seconds := _SECONDS.match(value)) else 0
    return int(rate[2]) * _UNITS[rate[3].lower()] / int(rate[1]) if (rate := _RATE.match(value)) else 0


def _rule(pattern: str, allows: bool) -> Rule:
    pattern, anchored = _path_of(pattern), pattern.endswith("$")
    pieces = [_comparable(piece) for piece in pattern.removesuffix("$").split("*")]
    return Rule(len("*".join(pieces)) + anchored, allows, pieces, anchored)


def _path_of(url: str) -> str:
    path = url[origin.end() :] if (origin := _ORIGIN.match(url)) else url
    return path if path.startswith(("/", "*")) else f"/{path}"


def _comparable(text: str) -> str:
    def respell(found: re.Match[str]) -> str:
        if len(found[0]) == 1:
            return quote(found[0], safe="")
        return character if _PLAIN.match(character := chr(int(found[0][1:], 16))) else found[0].upper()

    return _SPELT_TWO_WAYS.sub(respell, text)
