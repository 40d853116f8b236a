"""Reads a page's bytes into blocks of text and the elements that hold them, in one compiled pass and without a tree.

Its time is linear in the page and every index is checked, so it needs no sandbox.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import njit, types

from orchestrator.corpus.sources import markup as m
from orchestrator.corpus.sources.records import MAX_DEPTH, MAX_TAGS, TOO_LARGE, Drop

_FINE, _NOT_UTF8, _TOO_MANY_TAGS, _TOO_DEEP = range(4)
_PROSE_RUN = 60
_PADDING = 16
_LT, _GT, _SLASH, _EQUALS, _AMPERSAND, _DASH, _COLON, _SEMICOLON, _HASH = b"<>/=&-:;#"
_NAMING = tuple(map(m.key_of, ("class", "id", "itemprop", "role")))
_HREF, _HIDDEN, _STYLE, _NUMBERED = map(m.key_of, ("href", "hidden", "style", "#"))
_INVISIBLE = tuple(m.key_of(text) for text in ("display:none", "visibility:hidden"))
_WORD_BREAK, _START, _END = map(m.SPELLING.index, "-^$")
# The columns of an open element: its tag, and how far the page had come where it started.
_KEY, _TRAITS, _RANK, _HINT, _WITHIN, _CHILDREN, _BLOCKS, _REGIONS, _TEXT, _LINKED, _PROSE, _UNLINKED = range(12)

_memchr = types.ExternalFunction("memchr", types.intp(types.intp, types.int32, types.intp))
_inline = njit(boundscheck=True, forceinline=True)


class Layout(NamedTuple):
    text: np.ndarray
    """Code points."""
    blocks: np.ndarray
    """For each: its start and stop in `text`, its tag's traits, how many characters are in links, and its size."""
    regions: np.ndarray
    """For each element, after those inside it: its first block, the stop of its blocks, and its hint."""


def lay_out(page: bytes) -> Layout:
    """Raises UnicodeError unless the page's text is UTF-8."""
    status, *arrays = _scan(np.frombuffer(page + b"\0" * _PADDING, np.uint8), len(page), *m.tables())
    if status == _NOT_UTF8:
        raise UnicodeError
    if status == _TOO_MANY_TAGS:
        raise Drop(TOO_LARGE, f"it has more tags than the limit of {MAX_TAGS:,} for a page")
    if status == _TOO_DEEP:
        raise Drop(TOO_LARGE, f"it is nested deeper than the limit of {MAX_DEPTH} elements")
    return Layout(*arrays)


@njit(cache=True, boundscheck=True)
def _scan(
    data: np.ndarray, size: int, tags: np.ndarray, entities: np.ndarray, names: np.ndarray
) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    text, most = np.empty(size + 1, np.uint32), min(size // 3, MAX_TAGS) + 2
    blocks, regions = np.empty((2 * most, 5), np.int64), np.empty((most, 3), np.int64)
    stack = np.zeros((MAX_DEPTH + 2, 12), np.int64)
    # `state` has the next place in `text`, the start of the block, its linked characters, the gap that waits to be
    # written, and the numbers of blocks, of runs of prose, and of runs outside links.
    state = np.zeros(7, np.int64)
    at = depth = count = region_count = status = 0
    while at <= size and not status:
        stop = _find(data, _LT, at, size)
        while stop < size and not _opens_tag(data[stop + 1]):
            stop = _find(data, _LT, stop + 1, size)
        within = stack[depth, _WITHIN]
        if stop > at and not within & m.SKIPPED:
            status = _add_text(data, at, stop, within, entities, text, state)
        is_end = stop < size and data[stop + 1] == _SLASH
        if stop < size and not _is_letter(data[stop + 1 + is_end]):
            at = _after_comment(data, stop, size)
            continue
        key, at = _read_name(data, stop + 1 + is_end, size) if stop < size else (0, size)
        row = _row_of(tags, key)
        traits, ends, rank = (tags[1, row], tags[2, row], tags[3, row]) if row >= 0 else (0, 0, 0)
        at, hint, has_address, is_empty = _read_attributes(data, at, size, names, m.CLUTTER if traits & m.MARGIN else 0)
        count += 1
        status = status or (_TOO_MANY_TAGS if count > MAX_TAGS else _FINE)
        if traits & (m.RAW | m.BULK) and not (is_end or is_empty):
            after = _after_element(data, at, size, key, traits & m.RAW)
            if after >= 0:
                at = after
                continue

        keep = depth if stop < size else 0
        if is_end:
            level = depth
            while level and stack[level, _KEY] != key and stack[level, _RANK] <= rank:
                level -= 1
            keep = level - 1 if level and stack[level, _KEY] == key else depth
        while not is_end and keep and stack[keep, _TRAITS] & ends:
            keep -= 1
        while depth > keep:
            region_count = _close(stack[depth], text, blocks, regions, region_count, state)
            depth -= 1
        if is_end or stop == size or traits & m.IGNORED:
            continue

        within, parent = stack[depth, _WITHIN], stack[depth]
        if within & m.SKIPPED or traits & m.SKIPPED:
            traits, hint, within = traits & ~(m.BLOCK | m.BREAK | m.LIST), 0, within | m.SKIPPED
        elif within & m.PRE:  # Highlighted code has `comment` spans.
            traits, hint = traits & (m.BREAK | m.VOID), 0
        parent[_CHILDREN] += not traits & m.VOID or traits & m.BREAK > 0
        # A cell that lays out the page is a block, and one that holds data is part of its row.
        if (
            parent[_TRAITS] & m.CELL
            and parent[_CHILDREN] == 3
            and not (parent[_TRAITS] & m.BLOCK or within & m.SKIPPED)
        ):
            _promote(parent, stack[depth - 1, _WITHIN], text, blocks, state)
        if traits & m.BLOCK or (traits & m.CELL and hint):
            _finish(within, text, blocks, state)
            traits |= m.BLOCK
            within = traits & ~m.LINK | within & m.LINK
        elif traits & (m.BREAK | m.CELL) and not within & m.SKIPPED:
            state[3] = max(state[3], 2 if traits & m.BREAK else 1)
        if is_empty or traits & m.VOID:
            continue
        depth += 1
        status = status or (_TOO_DEEP if depth > MAX_DEPTH else _FINE)
        opened = stack[depth]
        opened[_KEY], opened[_TRAITS], opened[_RANK], opened[_HINT], opened[_CHILDREN] = key, traits, rank, hint, 0
        opened[_WITHIN] = within | (traits & m.LINK if has_address else 0)
        opened[_BLOCKS], opened[_REGIONS], opened[_TEXT], opened[_LINKED] = state[4], region_count, state[0], state[2]
        opened[_PROSE], opened[_UNLINKED] = state[5], state[6]
    _finish(0, text, blocks, state)
    regions[region_count, 0], regions[region_count, 1], regions[region_count, 2] = 0, state[4], 0
    return status, text[: state[0]], blocks[: state[4]], regions[: region_count + 1]


@njit(boundscheck=True)
def _close(
    element: np.ndarray, text: np.ndarray, blocks: np.ndarray, regions: np.ndarray, count: int, state: np.ndarray
) -> int:
    """Returns the new number of regions."""
    traits, is_unwanted = element[_TRAITS], element[_HINT] >= m.CLUTTER
    if traits & m.BLOCK:
        _finish(traits, text, blocks, state)
        if (is_unwanted and state[5] == element[_PROSE]) or (traits & m.LIST and state[6] == element[_UNLINKED]):
            state[4] = element[_BLOCKS]  # A menu, or a margin without prose.
            return element[_REGIONS]
    if state[4] > element[_BLOCKS]:
        regions[count, 0], regions[count, 1], regions[count, 2] = element[_BLOCKS], state[4], element[_HINT]
        return count + 1
    if is_unwanted and element[_TEXT] <= state[1]:  # A label such as a date, and not a phrase within a sentence.
        state[0], state[2] = state[1], 0
    return count


@njit(boundscheck=True)
def _promote(cell: np.ndarray, outside: int, text: np.ndarray, blocks: np.ndarray, state: np.ndarray) -> None:
    """Makes a cell a block after all. What its row had before it becomes a block of its own."""
    if state[1] < cell[_TEXT] <= state[0]:
        end, linked, gap = state[0], state[2], state[3]
        state[0], state[2] = cell[_TEXT], cell[_LINKED]
        _finish(outside, text, blocks, state)
        state[0], state[1], state[2], state[3] = end, min(cell[_TEXT] + 1, end), linked - cell[_LINKED], gap
        cell[_BLOCKS] = state[4]
    cell[_TRAITS] |= m.BLOCK
    cell[_WITHIN] = cell[_TRAITS] | cell[_WITHIN] & m.LINK


@njit(boundscheck=True)
def _finish(traits: int, text: np.ndarray, blocks: np.ndarray, state: np.ndarray) -> None:
    start, stop = state[1], state[0]
    while stop > start and text[stop - 1] <= 32:
        stop -= 1
    while start < stop and text[start] == 10:
        start += 1
    if stop > start:
        size = stop - start
        for index in range(start, stop):
            size += 2 * (0x2E80 <= text[index] <= 0xD7FF)  # Chinese, Japanese and Korean say more with a character.
        block = blocks[state[4]]
        block[0], block[1], block[2], block[3], block[4] = start, stop, traits, state[2], size
        state[4] += 1
    state[1], state[2], state[3] = state[0], 0, 0


@njit(boundscheck=True)
def _add_text(
    data: np.ndarray, at: int, stop: int, within: int, entities: np.ndarray, text: np.ndarray, state: np.ndarray
) -> int:
    place, gap = state[0], state[3]
    while at < stop:
        point = np.int64(data[at])
        at += 1
        if point == _AMPERSAND:
            point, at = _read_entity(data, at, stop, entities)
        elif point >= 0x80:
            following = 1 + (point >= 0xE0) + (point >= 0xF0)
            is_valid, point = 0xC2 <= point <= 0xF4, point & 0x3F >> following
            for _ in range(following):
                is_valid &= data[at] >> 6 == 2
                point, at = point << 6 | data[at] & 0x3F, at + 1
            if not is_valid or point > 0x10FFFF or 0xD800 <= point <= 0xDFFF:
                return _NOT_UTF8
        if point == 0 or (point == 13 and within & m.PRE):
            continue
        if _is_space(point) and not within & m.PRE:
            gap = max(gap, 1)
            continue
        if gap and place > state[1]:
            text[place], place = 10 if gap == 2 else 32, place + 1
        text[place], place, gap = point, place + 1, 0
    added = place - state[0]
    if added:
        state[2] += added if within & m.LINK else 0
        state[5] += added > _PROSE_RUN
        state[6] += not within & m.LINK
    state[0], state[3] = place, gap
    return _FINE


@_inline
def _is_space(point: int) -> bool:
    if point < 0x1680:
        return point <= 32 or point in (0x85, 0xA0)
    return 0x2000 <= point <= 0x200A or point in (0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000)


@njit(boundscheck=True)
def _read_entity(data: np.ndarray, start: int, stop: int, entities: np.ndarray) -> tuple[Any, int]:
    """From after an ampersand: the code point, and where the text goes on."""
    at, key = start, 0
    if data[at] == _HASH:
        base = 16 if data[at + 1] | 32 == 120 else 10
        at = first = at + 1 + (base == 16)
        while at < stop and (48 <= data[at] <= 57 or (base == 16 and 97 <= data[at] | 32 <= 102)):
            key, at = min(key * base + (data[at] & 15) + 9 * (data[at] > 57), 0x110000), at + 1
        if at == first:
            return np.int64(_AMPERSAND), start
        if 128 <= key < 160:
            digits = ((_NUMBERED * m.FACTOR + 49) * m.FACTOR + 48 + key // 10 % 10) * m.FACTOR + 48 + key % 10
            key = entities[1, _row_of(entities, digits)]
        return 0xFFFD if key > 0x10FFFF or 0xD800 <= key <= 0xDFFF else key, at + (data[at] == _SEMICOLON)
    point, end = np.int64(_AMPERSAND), start
    while at < min(stop, start + 32) and (_is_letter(data[at]) or 48 <= data[at] <= 57 or data[at] == _SEMICOLON):
        key, at = (key * m.FACTOR + data[at]) & m.MASK, at + 1
        row = _row_of(entities, key)
        if row >= 0:  # Some need no semicolon, so the longest name wins.
            point, end = entities[1, row], at
        if data[at - 1] == _SEMICOLON:
            break
    return point, end


@njit(boundscheck=True)
def _read_attributes(data: np.ndarray, at: int, size: int, names: np.ndarray, hint: int) -> tuple[int, int, bool, bool]:
    """Returns the place after the tag, its hint, whether it has an address, and whether it ends in a slash."""
    has_address = is_empty = False
    while at < size and data[at] != _GT:
        if data[at] <= 32 or data[at] == _SLASH or _LT <= data[at] <= _EQUALS:
            is_empty, at = data[at] == _SLASH, at + 1
            continue
        key, at = _read_name(data, at, size)
        while at < size and data[at] <= 32:
            at += 1
        start = stop = at
        if data[at] == _EQUALS:
            at += 1
            while at < size and data[at] <= 32:
                at += 1
            if data[at] == 34 or data[at] == 39:
                start, stop = at + 1, _find(data, data[at], at + 1, size)
                at = min(stop + 1, size)
            else:
                start = at
                while at < size and data[at] > 32 and data[at] != _GT:
                    at += 1
                stop = at
        is_empty, has_address = False, has_address or key == _HREF
        if key in _NAMING:
            named = _hint_of(data, start, min(stop, start + 1000), names)
            hint = named if named and (named == m.BODY or hint == m.NONE or hint == m.CLUTTER) else hint
        elif not hint and (key == _HIDDEN or (key == _STYLE and _is_invisible(data, start, stop))):
            hint = m.CLUTTER
    return at + 1, hint, has_address, is_empty


@_inline
def _hint_of(data: np.ndarray, start: int, stop: int, names: np.ndarray) -> int:
    """Of the value of an attribute such as `class`. One name of an article's body outweighs all others."""
    first = names[names[0, _START], _WORD_BREAK]
    state, hint, best, is_body, in_word = first, 0, 0, False, False
    for at in range(start, stop + 1):
        byte = data[at] if at < stop else 32
        is_letter = _is_letter(byte)
        if in_word and (not is_letter or (byte < 97 and (data[at - 1] >= 97 or data[at + 1] >= 97))):
            state = names[state, _WORD_BREAK]
            hint = max(hint, names[state, -1])
        in_word = is_letter
        if is_letter or byte <= 32:
            state = names[state, (byte | 32) - 97 if is_letter else _END]
            hint = max(hint, names[state, -1])
        if byte == _COLON:
            hint = m.DESCRIBES
        elif byte <= 32:
            best, is_body = max(best, hint % m.DESCRIBES), is_body or hint == m.BODY
            state, hint = first, 0
    return m.BODY if is_body else best


@_inline
def _is_invisible(data: np.ndarray, start: int, stop: int) -> bool:
    key = 0
    for at in range(start, stop):
        if data[at] > 32:
            key = 0 if data[at] == _SEMICOLON else (key * m.FACTOR + data[at]) & m.MASK
            if key in _INVISIBLE:
                return True
    return False


@njit(boundscheck=True)
def _after_element(data: np.ndarray, at: int, size: int, key: int, is_raw: int) -> int:
    """The place after its end tag. For all but raw text, -1 if it has none, or holds another of its kind."""
    at = _find(data, _LT, at, size)
    while at < size:
        is_end = data[at + 1] == _SLASH
        found, at = _read_name(data, at + 1 + is_end, min(size, at + 12))
        if found == key and is_end:
            return min(_find(data, _GT, at, size) + 1, size)
        if found == key and not is_raw:
            break
        at = _find(data, _LT, at, size)
    return size if is_raw else -1


@njit(boundscheck=True)
def _after_comment(data: np.ndarray, start: int, size: int) -> int:
    is_comment, at = data[start + 2] == _DASH and data[start + 3] == _DASH, _find(data, _GT, start, size)
    while is_comment and at < size and not (data[at - 1] == _DASH and data[at - 2] == _DASH):
        at = _find(data, _GT, at + 1, size)
    return min(at + 1, size)


@_inline
def _read_name(data: np.ndarray, at: int, size: int) -> tuple[int, int]:
    key = 0
    while at < size and data[at] > 32 and data[at] != _SLASH and not _LT <= data[at] <= _GT:
        key, at = (key * m.FACTOR + (data[at] | 32)) & m.MASK, at + 1
    return key, at


@_inline
def _find(data: np.ndarray, byte: int, start: int, size: int) -> Any:
    """The first place of a byte from `start`, or else `size`."""
    address = np.intp(data.ctypes.data)
    found = _memchr(address + start, np.int32(byte), size - start) if start < size else 0
    return found - address if found else size


@_inline
def _row_of(table: np.ndarray, key: int) -> int:
    low, count = 0, table.shape[1]
    while count > 1:
        half = count // 2
        low, count = low + half * (table[0, low + half] <= key), count - half
    return low if table[0, low] == key else -1


@_inline
def _is_letter(byte: int) -> bool:
    return 97 <= byte | 32 <= 122


@_inline
def _opens_tag(byte: int) -> bool:
    return _is_letter(byte) or byte in (_SLASH, 33, 63)
