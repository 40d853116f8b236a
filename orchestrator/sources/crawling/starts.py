"""The URLs that a crawl starts from: its seeds, and the entries of its list of links that score high enough."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.config.crawl import CrawlSettings
from orchestrator.errors import InputError
from orchestrator.sources.charsets import decode_text
from orchestrator.sources.crawling.frontier import Link, Outbox, partition_of
from orchestrator.sources.crawling.urls import Scope, normalise
from orchestrator.sources.fields import pick
from orchestrator.sources.formats import FORMATS, Options, open_content, records_of
from orchestrator.sources.records import Damage, Drop, Record, Unreadable
from orchestrator.sources.tally import Tally
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import open_input

_LINKS_PER_FILE = 500_000
_LIST_FORMATS = {FORMATS[name]: name for name in ("csv", "jsonl", "text")}


@dataclass(frozen=True)
class Starts:
    settings: CrawlSettings
    key: str
    partitions: int

    def __call__(self, task: tuple[int, str | None], output: Folder) -> dict[str, Any]:
        """Posts the links in one file, or else the seeds, to their partitions."""
        number, file = task
        tally, outbox, scope, posted = Tally(), Outbox(), Scope(self.settings), 0
        mail: list[tuple[int, str]] = []
        for given in self._listed(file, tally) if file else self.settings.seeds:
            if not (url := normalise(given)):
                tally.drop(Drop("invalid_url", "it is not a web address"), f"{given!r:.200}")
            elif scope.excludes(url):
                tally.drop(Drop("excluded", "it matches `exclude`"), url)
            else:
                outbox.add(partition_of(url, self.partitions), Link(url, "listed" if file else "page"))
                posted += 1
            if outbox.size >= _LINKS_PER_FILE:
                mail, outbox = mail + outbox.write(output, f"starts/{number}-{len(mail)}"), Outbox()
        mail += outbox.write(output, f"starts/{number}-{len(mail)}")
        return {"mail": mail, "tally": tally.to_json(), "posted": posted}

    def _listed(self, file: str, tally: Tally) -> Iterator[str]:
        threshold, where = self.settings.min_score, file
        try:
            with open_input(file, patiently=True) as stream:
                options = Options(text_field="url" if threshold is None else "score", split="line")
                format, content = open_content(stream, options)
                if format not in _LIST_FORMATS:
                    raise Unreadable("a list of links should be CSV, JSON or plain text")
                for record in records_of(format, content):
                    where = f"{file}, {record.place}" if record.place else file
                    if isinstance(record, Drop):
                        raise record if record.cause else Unreadable("it is empty")
                    url, score = _entry(record, _LIST_FORMATS[format])
                    if threshold is None or _number(score) >= threshold:
                        yield url
                    else:
                        tally.dropped["low_score"] += 1
        except (Drop, Unreadable, FileNotFoundError, PermissionError) as error:
            raise InputError(f"{where}: {getattr(error, 'cause', error)}", f"{self.key}.links") from None


def _entry(record: Record, format: str) -> tuple[str, Any]:
    text = decode_text(record.body, record.charset).strip()
    if format == "csv":
        return record.url or "", text
    if format == "text":
        url, *rest = text.split(maxsplit=1) or [""]
        return url, "".join(rest)
    try:
        fields = pick(json.loads(text), ("url", "score"))
        return str(fields["url"]), fields.get("score")
    except (ValueError, KeyError, RecursionError):
        raise Damage("it is not a JSON object with the field 'url'") from None


def _number(score: Any) -> float:
    try:
        if not math.isnan(number := float(score)):
            return number
    except (ValueError, TypeError, OverflowError):
        pass
    raise Damage("it has no score" if score in ("", None) else f"the score {score!r:.40} is not a number such as 2.5")
