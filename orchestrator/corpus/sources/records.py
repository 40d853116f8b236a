"""What a file format's reader is given and what it yields, and the count of kept and dropped records."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.corpus.sources.decoding import Codec, DecompressionStats, Stream

MAX_RECORD_BYTES = 16 << 20
OVER_RECORD_LIMIT = f"it is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB for a record"
OVER_TEXT_LIMIT = f"{OVER_RECORD_LIMIT} (a text that long can be saved as a plain text file, which is read in pieces)"

DAMAGED = "damaged"
EMPTY = "empty"
NOT_TEXT = "not_text"
PASSED_OVER = "passed_over"
TOO_LARGE = "too_large"
TRUNCATED = "truncated"


@dataclass(slots=True)
class Record:
    """Cutting a file into records is cheap and serial. All that is costly waits for `convert`, on any worker."""

    media: str
    """What `body` holds: a key of `extract.CONVERTERS`."""
    body: bytes
    place: str
    """Where it is in its file, such as "line 12"."""
    url: str | None = None
    charset: str = ""
    """Empty when it is not known."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """A WARC record's headers and the fields of its metadata record, by lower-case name."""
    fields: Mapping[str, str | None] = field(default_factory=dict)
    """Those of `Options.metadata` that it has. JSON keeps them in `body` until it is converted."""
    web: bool = False
    """Whether it is a web page, or the text of one."""
    name: str = ""
    """For a document that is a file or a part of one, that file's name within its source."""
    position: str = ""
    """Tells it from its file's other records, wherever the file is cut. Only a reader with spans has to give it."""


class Drop(Exception):
    """A record that gives no document. Readers yield it and converters raise it."""

    def __init__(self, reason: str, cause: str = "", place: str = "") -> None:
        super().__init__(reason, cause, place)
        self.reason, self.cause, self.place = reason, cause, place


class Damage(Drop):
    def __init__(self, cause: str, place: str = "") -> None:
        super().__init__(DAMAGED, cause, place)


class MissingField(Damage):
    """Damage in one record, but a mistake in the config when no record has the field."""


class Truncated(Drop):
    """The rest of a file, or a stretch of it, is lost, and nobody can say how many records it held."""

    def __init__(self, cause: str, place: str = "") -> None:
        super().__init__(TRUNCATED, cause, place)

    def unless_refused(self, allow_truncated: bool) -> Truncated:
        if allow_truncated:
            return self
        where = f"{self.place}: " if self.place else ""
        remedy = "Fetch or make the file again, or set a source's `allow_truncated: true` to use what is left"
        raise Unreadable(f"{where}{self.cause}, and how much is lost is unknown. {remedy}", "allow_truncated")


class Unreadable(Exception):
    """A whole file cannot be read as it is. `setting` is the key of the source that may mend that."""

    def __init__(self, cause: str, setting: str | None = None) -> None:
        super().__init__(cause)
        self.setting = setting


def describe_missing_field(wanted: str, fields: list[str]) -> str:
    listed = ", ".join(name[:60] for name in fields[:30]) + (", ..." if len(fields) > 30 else "")
    return f"there is no field '{wanted}'; the fields are: {listed or 'none'}"


DEFAULT_SHARE = 0.05
FEW_DAMAGED = 5
"""Unless the user sets a share, this many pass in any source that is not mostly damage: 5% of a small file is none."""


@dataclass
class Tally:
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    """The file, place and cause of the first drop for each reason that has a cause."""
    fields: set[str] = field(default_factory=set)
    """The metadata that any document had."""

    @property
    def records(self) -> int:
        return self.kept + self.dropped.total()

    def drop(self, drop: Drop, where: str) -> None:
        self.dropped[drop.reason] += 1
        if drop.cause:
            self.examples.setdefault(drop.reason, f"{where}: {drop.cause}")

    def to_json(self) -> list[Any]:
        return [self.kept, dict(self.dropped), self.examples, sorted(self.fields)]

    @classmethod
    def from_json(cls, value: list[Any]) -> Tally:
        return cls(value[0], Counter(value[1]), value[2], set(*value[3:]))

    def totals(self, order: int) -> dict[str, Any]:
        """In a form that `add_up` takes. Of all tallies' examples, those of the lowest `order` stay."""
        examples = {reason: [[order, example]] for reason, example in self.examples.items()}
        return {
            "kept": self.kept,
            "dropped": self.dropped,
            "examples": examples,
            "fields": dict.fromkeys(self.fields, 1),
        }

    @classmethod
    def of(cls, totals: Mapping[str, Any]) -> Tally:
        examples = {reason: found[0][1] for reason, found in totals.get("examples", {}).items()}
        return cls(totals.get("kept", 0), Counter(totals.get("dropped")), examples, set(totals.get("fields", ())))

    @property
    def is_mostly_damage(self) -> bool:
        return self.dropped[DAMAGED] > max(FEW_DAMAGED, self.records / 2)

    @classmethod
    def sum(cls, tallies: Iterable[Tally]) -> Tally:
        total = cls()
        for tally in tallies:
            total.kept += tally.kept
            total.dropped += tally.dropped
            total.examples = tally.examples | total.examples
            total.fields |= tally.fields
        return total


def check_damage(source: Tally, files: Iterable[Tally], share: float | None) -> None:
    damaged = source.dropped[DAMAGED]
    limit = DEFAULT_SHARE if share is None else share
    tolerated = min(FEW_DAMAGED, source.records / 2) if share is None else 0
    if damaged > tolerated and damaged / source.records > limit:
        raise _too_much(source, "this source", f"more than the {limit * 100:g}% allowed")
    for file in files if share is None else ():
        if file.is_mostly_damage:
            raise _too_much(file, "this file", "which is most of it")


def _too_much(tally: Tally, whole: str, verdict: str) -> InputError:
    counts = f"{tally.dropped[DAMAGED]:,} of the {tally.records:,} records of {whole} are damaged"
    message = f"{tally.examples[DAMAGED]}. In all, {counts}, {verdict}. Mend them, or allow a larger share"
    return InputError(message, "corpus.max_damaged_share")


MAX_PAGE_BYTES = 8 << 20
MAX_TAGS = 100_000
MAX_DEPTH = 400


def check_size(page: bytes) -> None:
    if len(page) > MAX_PAGE_BYTES:
        raise Drop(TOO_LARGE, f"it is larger than the limit of {MAX_PAGE_BYTES >> 20} MiB for a page")


Records = Iterator[Record | Drop]
Span = tuple[int, int]


@dataclass(frozen=True)
class Options:
    """The settings of a source that say how its files are read. `PathSource` describes them."""

    format: str = "auto"
    text_field: str = "text"
    split: str = "file"
    encoding: str | None = None
    id_field: str | None = None
    keep_fields: Sequence[str] = ()
    allow_truncated: bool = False

    @property
    def metadata(self) -> list[str]:
        """The fields that are read beside the text: the id first, then those to keep."""
        return [self.id_field or "id", *self.keep_fields]


@dataclass(frozen=True)
class Content:
    """An open file, decompressed."""

    stream: Stream
    head: bytes
    """The start of the stream."""
    charset: str
    options: Options
    file: IO[bytes]
    """The file as it is stored, for formats that seek."""
    codec: Codec | None
    as_stored: bool
    """Whether the stream has the file's own bytes, neither decompressed nor transcoded."""
    span: Span | None
    """The part to read, if `Format.spans` cut the file. The stream already holds just that part."""
    name: str
    """The file's name within its source, or nothing."""
    decompression: DecompressionStats

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """For formats whose index is at the end: the file itself, or else a temporary copy of its content."""
        if self.as_stored and self.file.seekable():
            yield self.file
            return
        with tempfile.TemporaryFile() as copy:
            try:
                while block := self.stream.read(1 << 20):
                    copy.write(block)
            except Damage as damage:
                raise Truncated(damage.cause) from None
            yield copy


@dataclass(frozen=True)
class FileFormat:
    matches: Callable[[bytes, Options], bool]
    """Recognises the start of a file."""
    read: Callable[[Content], Records]
    """Raises `Truncated` where the rest of the file is lost."""
    spans: Callable[[Content, int, int], list[Span]] = lambda content, size, target: []
    """Cuts a file of `size` bytes into byte ranges of about `target` that can be read apart, where that is possible."""
    is_text: bool = True
    """Whether the whole file has one character set."""
