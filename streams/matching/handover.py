"""Turning samples that an operation gains or loses into journal entries."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ...schemas.checks import MAX_EXTRA_CHANNELS
from ...schemas.record import MINUTE
from ...schemas.samples import Block, Rows, Samples, Span, all_extra_channels
from ..engine.artefacts import CUFF_CHANNELS, CUFF_RESEND
from .place import Chunk

_CUFF = slice(CUFF_CHANNELS)


def appended(chunks: Sequence[Chunk]) -> Iterator[Samples]:
    """The chunks as samples to add to those that an operation has.

    They go in time order across all sources, or the engine would take one device's samples as late.
    """
    if chunks:
        yield from _joined(chunks).split(chunks[0].topic)


def restated(changed: Sequence[Chunk], held: Sequence[Chunk], traces: Sequence[Chunk]) -> Iterator[Samples]:
    """Restate the minutes that `changed` touch from `held`, which is all that the operation now has."""
    for start, end in _spans_to_restate(changed, traces):
        near = [chunk for chunk in held if chunk.first_at < end and chunk.last_at >= start - CUFF_RESEND]
        yield from _restated_span(_joined(near), changed[0].topic, start, end)


def _restated_span(block: Block, topic: str, start: int, end: int) -> Iterator[Samples]:
    """Restate one span from a block in time order, in as many whole minutes at a time as fit an entry."""
    times = block.rows["at"]
    size = block.rows_per_pack
    while start < end:
        first, last = times.searchsorted([start, end])
        rest_fits = last - first <= size
        stop = end if rest_fits else max(_minute(times[first + size]), start + MINUTE)
        inside = block.between(start, stop).rows
        just_before = block.between(start - CUFF_RESEND, start).rows
        context = _cuff_context(just_before, inside, start)
        opening = np.concatenate([context[-size:], inside[:size]])
        yield Samples.of(topic, opening, block.extra_channels, Span(start, stop))
        # Only a flood has more in one minute than fits an entry.
        yield from Block(inside[size:], block.extra_channels).split(topic)
        start = stop


def adds_to(held: Sequence[Chunk], new: Sequence[Chunk], before: int) -> bool:
    """Whether any new sample from before that time is more than a repeat. `held` includes the new ones."""
    times = np.concatenate([chunk.rows["at"] for chunk in new])
    times = times[times < before]
    first = times.min()
    last = times.max()

    def readings(chunks: Sequence[Chunk]) -> Counter[tuple[int, bytes]]:
        """How often the chunks have each distinct sample at those times."""
        found = []
        for chunk in chunks:
            if chunk.first_at <= last and chunk.last_at >= first:
                for row in chunk.rows[np.isin(chunk.rows["at"], times)]:
                    found.append((int(row["at"]), row["values"].tobytes()))
        return Counter(found)

    everything = readings(held)
    return any(everything[reading] == count for reading, count in readings(new).items())


def overlaps(traces: Iterable[Chunk], start: int, end: int) -> bool:
    """Whether restating these minutes would lose samples that are no longer held."""
    minutes_from = _minute(start)
    minutes_to = _minute(end - 1) + MINUTE
    return any(trace.first_at < minutes_to and trace.last_at >= minutes_from for trace in traces)


def _minute(at: int) -> int:
    """The start of the minute that `at` falls in."""
    return int(at) // MINUTE * MINUTE


def _spans_to_restate(changed: Sequence[Chunk], traces: Sequence[Chunk]) -> list[tuple[int, int]]:
    """The start and end of each run of whole minutes that the changed chunks affect, in order."""
    touched = sorted((_minute(chunk.first_at), _minute(chunk.last_at) + MINUTE) for chunk in changed)
    spans: list[tuple[int, int]] = []
    for start, end in touched:
        # Whether the next cuff value is new or sent again may have changed too.
        if not overlaps(traces, end, end + CUFF_RESEND):
            end += CUFF_RESEND
        if spans and start <= spans[-1][1]:
            earlier_start, earlier_end = spans[-1]
            spans[-1] = (earlier_start, max(end, earlier_end))
        else:
            spans.append((start, end))
    return spans


def _cuff_context(before: Rows, inside: Rows, start: int) -> Rows:
    """The cuff readings just before a span, if it opens with one of them sent again.

    The engine may have forgotten them, and would count the reading twice.
    """
    cuffs = before["values"][:, _CUFF]
    opening = inside["values"][inside["at"] < start + CUFF_RESEND, _CUFF]
    if not np.isin(opening, cuffs).any():
        return before[:0]
    has_cuff: NDArray[np.bool_] = ~np.isnan(cuffs).all(axis=1)
    return before[has_cuff]


def _joined(chunks: Sequence[Chunk]) -> Block:
    """The chunks as one block in time order, with the extra channels that an operation has room for."""
    extra = all_extra_channels(chunk.extra_channels for chunk in chunks)[: 2 * MAX_EXTRA_CHANNELS]
    return Block.joined([chunk.block for chunk in chunks], extra).in_time_order()
