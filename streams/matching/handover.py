"""Turning samples that an operation gains or loses into journal entries."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...schemas.checks import MAX_EXTRA_CHANNELS
from ...schemas.record import MINUTE
from ...schemas.samples import Block, Rows, Samples, Span, all_extra_channels
from ..engine.artefacts import CUFF_CHANNELS, CUFF_RESEND
from .place import Chunk

_CUFF = slice(CUFF_CHANNELS)


def appended(chunks: Sequence[Chunk]) -> Iterator[Samples]:
    """In time order across all sources, or the engine would take one device's samples as late."""
    if chunks:
        yield from _together(chunks).split(chunks[0].topic)


def replaced(changed: Sequence[Chunk], held: Sequence[Chunk], traces: Sequence[Chunk]) -> Iterator[Samples]:
    """Restate the minutes that `changed` touch from `held`, which is all that the operation now has."""
    for start, end in _spans(changed, traces):
        near = [c for c in held if c.first_at < end and c.last_at >= start - CUFF_RESEND]
        block = _together(near)
        times = block.rows["at"]
        size = block.rows_per_pack
        topic = changed[0].topic
        while start < end:
            first, last = times.searchsorted([start, end])
            stop = end if last - first <= size else max(_minute(times[first + size]), start + MINUTE)
            inside = block.between(start, stop).rows
            context = _cuff_context(block.between(start - CUFF_RESEND, start).rows, inside, start)
            opening = np.concatenate([context[-size:], inside[:size]])
            yield Samples.of(topic, opening, block.extra_channels, Span(start, stop))
            # Only a flood has more in one minute than fits an entry.
            yield from Block(inside[size:], block.extra_channels).split(topic)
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


def _together(chunks: Sequence[Chunk]) -> Block:
    """The chunks as one block in time order, with the extra channels that an operation has room for."""
    extra = all_extra_channels(chunk.extra_channels for chunk in chunks)[: 2 * MAX_EXTRA_CHANNELS]
    return Block.joined([chunk.block for chunk in chunks], extra).in_time_order()
