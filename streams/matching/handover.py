"""Turning samples that an operation gains or loses into journal entries."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...schemas.checks import MAX_EXTRA_CHANNELS
from ...schemas.journal import Rows, Samples, Span, row_type
from ...schemas.record import MINUTE
from ...schemas.vitals import CHANNELS
from ..engine.artefacts import CUFF_CHANNELS, CUFF_RESEND
from ..packing import MAX_ENTRY_BYTES
from .place import Chunk

_CUFF = slice(CUFF_CHANNELS)


def appended(chunks: Sequence[Chunk]) -> Iterator[Samples]:
    """In time order across all sources, or the engine would take one device's samples as late."""
    if chunks:
        rows, extra = _together(chunks)
        size = MAX_ENTRY_BYTES // rows.itemsize
        yield from (Samples.of(chunks[0].topic, rows[i : i + size], extra) for i in range(0, len(rows), size))


def replaced(changed: Sequence[Chunk], held: Sequence[Chunk], traces: Sequence[Chunk]) -> Iterator[Samples]:
    """Restate the minutes that `changed` touch from `held`, which is all that the operation now has."""
    for start, end in _spans(changed, traces):
        near = [c for c in held if c.first_at < end and c.last_at >= start - CUFF_RESEND]
        rows, extra = _together(near) if near else (np.empty(0, row_type()), ())
        times, size, topic = rows["at"], MAX_ENTRY_BYTES // rows.itemsize, changed[0].topic
        while start < end:
            first, last = times.searchsorted([start, end])
            stop = end if last - first <= size else max(_minute(times[first + size]), start + MINUTE)
            inside = rows[first : times.searchsorted(stop)]
            context = _cuff_context(rows[times.searchsorted(start - CUFF_RESEND) : first], inside, start)
            yield Samples.of(
                topic, np.concatenate([context[-size:], inside[:size]]), extra, Span(start, stop)
            )
            # Only a flood has more in one minute than fits an entry.
            yield from (
                Samples.of(topic, inside[i : i + size], extra) for i in range(size, len(inside), size)
            )
            start = stop


def adds_to(held: Sequence[Chunk], new: Sequence[Chunk], before: int) -> bool:
    """Whether any new sample from before that time is more than a repeat. `held` includes the new ones."""
    times = np.concatenate([chunk.rows["at"] for chunk in new])
    times = times[times < before]
    first, last = times.min(), times.max()

    def readings(chunks: Sequence[Chunk]) -> Counter[tuple[int, bytes]]:
        near = (
            c.rows[np.isin(c.rows["at"], times)] for c in chunks if c.first_at <= last and c.last_at >= first
        )
        return Counter((int(row["at"]), row["values"].tobytes()) for rows in near for row in rows)

    everything = readings(held)
    return any(everything[reading] == count for reading, count in readings(new).items())


def overlaps(traces: Iterable[Chunk], start: int, end: int) -> bool:
    """Whether restating these minutes would lose samples that are no longer held."""
    return any(
        trace.first_at < _minute(end - 1) + MINUTE and trace.last_at >= _minute(start) for trace in traces
    )


def _minute(at: int) -> int:
    return int(at) // MINUTE * MINUTE


def _spans(changed: Sequence[Chunk], traces: Sequence[Chunk]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for start, end in sorted((_minute(c.first_at), _minute(c.last_at) + MINUTE) for c in changed):
        # Whether the next cuff value is new or sent again may have changed too.
        if not overlaps(traces, end, end + CUFF_RESEND):
            end += CUFF_RESEND
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans


def _cuff_context(before: Rows, inside: Rows, start: int) -> Rows:
    """Cuff readings just before a span, if it opens with one of them sent again: the engine may have
    forgotten them, and would count the reading twice."""
    cuffs = before["values"][:, _CUFF]
    opening = inside["values"][inside["at"] < start + CUFF_RESEND, _CUFF]
    return before[~np.isnan(cuffs).all(axis=1)] if np.isin(opening, cuffs).any() else before[:0]


def _together(chunks: Sequence[Chunk]) -> tuple[Rows, tuple[str, ...]]:
    """In time order, with a column for each extra channel that an operation has room for."""
    extra = tuple(dict.fromkeys(name for c in chunks for name in c.extra_channels))[: 2 * MAX_EXTRA_CHANNELS]
    parts = [c.rows if c.extra_channels == extra else _widened(c, extra) for c in chunks]
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return rows[rows["at"].argsort(kind="stable")], extra


def _widened(chunk: Chunk, extra: tuple[str, ...]) -> Rows:
    given, rows = chunk.rows, np.empty(len(chunk.rows), row_type(len(extra)))
    rows[["at", "offset", "partition"]] = given[["at", "offset", "partition"]]
    rows["values"] = np.nan
    for column, name in enumerate(CHANNELS + chunk.extra_channels):
        if name in CHANNELS + extra:
            rows["values"][:, (CHANNELS + extra).index(name)] = given["values"][:, column]
    return rows
