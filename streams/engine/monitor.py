"""An operation's monitor samples, reduced to one median per channel and minute.

Samples are kept whole for as long as a straggler may still join their minute, so a minute's median depends
on the set of samples alone: not on their order, their repeats or their packing. Bundles build their own bins
from the minutes, which lets a bundle be replaced in mid-operation.
"""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ...schemas.checks import MAX_EXTRA_CHANNELS
from ...schemas.outputs import Unused
from ...schemas.record import HOUR, MINUTE, NEVER
from ...schemas.samples import Rows, Samples, Span, Values, aligned_values, row_type
from ...schemas.vitals import CHANNELS
from .artefacts import CUFF_CHANNELS, CUFF_RESEND, distinct_in_order, plausible, resent_cuffs
from .medians import Times, grouped_medians

MAX_SPAN = 72 * HOUR
"""Older minutes leave the score."""
MAX_RECENT_SAMPLES = 20_000
"""Within the allowed lateness: about 25 a second."""
UPDATE_EVERY = 5 * MINUTE

_MAX_PENDING_BYTES = MAX_RECENT_SAMPLES * row_type().itemsize
_NAN = np.float32("nan")


class Dropped(NamedTuple):
    reason: Unused
    subject: str
    rows: Rows


class MonitorState(Struct, array_like=True):
    extra_channels: tuple[str, ...]
    first_at: int
    latest_sample_at: int
    frontier: int
    last_offsets: dict[int, int]
    pending: bytes
    times: bytes
    values: bytes
    minutes: bytes
    medians: bytes


class Monitor:
    __slots__ = (
        "_frontier",
        "_last_offsets",
        "_pending",
        "_times",
        "_values",
        "dropped",
        "extra_channels",
        "first_at",
        "latest_sample_at",
        "medians",
        "minutes",
    )  # fmt: skip

    def __init__(self, state: MonitorState | None = None) -> None:
        state = state or MonitorState((), NEVER, -1, 0, {}, b"", b"", b"", b"", b"")
        width = len(CHANNELS) + len(state.extra_channels)
        self.extra_channels = state.extra_channels
        self.first_at = state.first_at
        self.latest_sample_at = state.latest_sample_at
        """The newest sample's time, or -1."""
        self._frontier = state.frontier  # samples before it are late
        self._last_offsets = state.last_offsets
        self._pending = bytearray(state.pending)  # rows not yet looked at
        self._times: Times = np.frombuffer(state.times, "<i8")
        self._values: Values = np.frombuffer(state.values, "<f4").reshape(width, -1)  # [channels, samples]
        self.minutes: Times = np.frombuffer(state.minutes, "<i8")
        """The start of each minute that has a reading. Call `update_medians` first."""
        self.medians: Values = np.frombuffer(state.medians, "<f4").reshape(-1, width)
        self.dropped: list[Dropped] = []
        """What was set aside, until the engine reports it."""

    def state(self) -> MonitorState:
        arrays = (array.tobytes() for array in (self._times, self._values, self.minutes, self.medians))
        head = self.extra_channels, self.first_at, self.latest_sample_at, self._frontier, self._last_offsets
        return MonitorState(*head, bytes(self._pending), *arrays)

    @property
    def channels(self) -> tuple[str, ...]:
        return CHANNELS + self.extra_channels

    def add(self, samples: Samples, lateness_ms: int, in_room_at: int | None) -> int:
        """Take samples in. Returns the earliest time whose readings may have changed, or NEVER."""
        latest, changed_from = self.latest_sample_at, samples.first_at
        if samples.replaces:
            self._replace(samples.replaces, self._widened(samples))
            changed_from, latest = samples.replaces.start, self.latest_sample_at
        elif (
            changed_from >= self._frontier
            and samples.extra_channels == self.extra_channels
            and len(self._times) < MAX_RECENT_SAMPLES
        ):
            self._pending += samples.packed
        else:
            rows = self._admitted(self._widened(samples))
            self._pending += rows.tobytes()
            changed_from = int(rows["at"].min(initial=NEVER))
        if changed_from < self.first_at and not samples.replaces:
            self.first_at = changed_from
        if samples.last_at > latest and samples.packed:
            self.latest_sample_at = samples.last_at
        self._frontier = max(self._frontier, (self.latest_sample_at - lateness_ms) // MINUTE * MINUTE)
        crowded = len(self._pending) > _MAX_PENDING_BYTES
        # In step with the bins, which need the medians anyway.
        phase = (in_room_at or self.first_at) // MINUTE * MINUTE
        if (
            crowded
            or samples.replaces
            or (self.latest_sample_at - phase) // UPDATE_EVERY != (latest - phase) // UPDATE_EVERY
        ):
            self.update_medians()
            self._trim()
        return changed_from

    def update_medians(self) -> None:
        """Bring `minutes` and `medians` up to date."""
        if self._pending:
            rows = np.frombuffer(bytes(self._pending), row_type(len(self.extra_channels)))
            self._pending.clear()
            self._merge(rows, int(rows["at"].min()) // MINUTE * MINUTE, NEVER)

    def _trim(self) -> None:
        keep = self._times.searchsorted(self._frontier - CUFF_RESEND)
        self._times, self._values = self._times[keep:].copy(), self._values[:, keep:].copy()
        keep = self.minutes.searchsorted(self.latest_sample_at - MAX_SPAN)
        self.minutes, self.medians = self.minutes[keep:], self.medians[keep:]

    def _drop(self, reason: Unused, rows: Rows, subject: str = "vitals") -> None:
        if len(rows):
            self.dropped.append(Dropped(reason, subject, rows))

    def _admitted(self, rows: Rows) -> Rows:
        late = rows["at"] < self._frontier
        if late.any():
            # Its twin is long gone, so only its place in the source topic shows an old sample to be a repeat.
            self.update_medians()
            old = rows[late]
            seen = old["offset"] <= [self._last_offsets.get(p, -1) for p in old["partition"].tolist()]
            self._drop(Unused.REPEAT, old[seen])
            self._drop(Unused.LATE, old[~seen])
        if len(self._times) >= MAX_RECENT_SAMPLES:
            self._drop(Unused.OVER_LIMIT, rows[~late])
            return rows[:0]
        return rows[~late]

    def _widened(self, samples: Samples) -> Rows:
        """The samples' rows in this operation's channels, which grow to fit."""
        new = [name for name in samples.extra_channels if name not in self.extra_channels]
        if new := new[: MAX_EXTRA_CHANNELS - len(self.extra_channels)]:
            self.update_medians()
            held = self.extra_channels
            self.extra_channels += tuple(new)
            self._values = aligned_values(self._values.T, held, self.extra_channels).T.copy()
            self.medians = aligned_values(self.medians, held, self.extra_channels)
        given = samples.block
        for name in given.extra_channels:
            if name not in self.extra_channels:
                self._drop(Unused.OVER_LIMIT, given.rows[~np.isnan(given.columns()[name])], name)
        return given.aligned(self.extra_channels).rows

    def _replace(self, span: Span, rows: Rows) -> None:
        self.update_medians()
        outside = (self._times < span.start) | (self._times >= span.end)
        self._times, self._values = self._times[outside], self._values[:, outside]
        self._merge(rows, span.start, span.end)
        self._merge(rows[:0], max(span.end, self._frontier), NEVER)  # the next cuff value may now be new
        self.first_at = int(min(self._times.min(initial=NEVER), self.minutes.min(initial=NEVER)))
        self.latest_sample_at = int(max(self._times.max(initial=-1), self.minutes.max(initial=-1)))

    def _merge(self, rows: Rows, start: int, end: int) -> None:
        """Add rows that lie between `start` and `end`, and work those minutes out again."""
        partitions, offsets, held = rows["partition"], rows["offset"], len(self._times)
        for partition in sorted(set(partitions.tolist())):
            newest = int(offsets[partitions == partition].max())
            self._last_offsets[partition] = max(newest, self._last_offsets.get(partition, -1))
        times = np.concatenate([self._times, rows["at"]])
        values = np.concatenate([self._values, self._without_artefacts(rows)], axis=1)
        origin = np.arange(-held, len(rows))  # a new row's index in `rows`; below zero for a held one
        if np.count_nonzero(times[1:] <= times[:-1]):
            order = distinct_in_order(times, values)
            times, values, origin = times[order], values.take(order, axis=1), origin[order]
            self._drop(Unused.REPEAT, np.delete(rows, origin[origin >= 0]))
        self._times, self._values = times, values

        context, first, last = times.searchsorted([start - CUFF_RESEND, start, end]).tolist()
        if len(resent := resent_cuffs(times[context:last], values[:, context:last])):
            resent, values = resent[resent >= first - context] + context, values.copy()
            values[:CUFF_CHANNELS, resent] = _NAN
            self._drop(Unused.CUFF_RESENT, rows[origin[resent[origin[resent] >= 0]]], "nibp")
        minutes, medians = grouped_medians(times[first:last] // MINUTE * MINUTE, values[:, first:last].T)
        if not all((read := np.logical_or.reduce(medians == medians, axis=1)).tolist()):
            minutes, medians = minutes[read], medians[read]
        before, after = self.minutes.searchsorted([start, end]).tolist()
        self.minutes = np.concatenate([self.minutes[:before], minutes, self.minutes[after:]])
        self.medians = np.concatenate([self.medians[:before], medians, self.medians[after:]])

    def _without_artefacts(self, rows: Rows) -> Values:
        """[channels, samples]"""
        values = rows["values"].T.copy()
        usable, given = plausible(values, self.extra_channels), values == values
        if np.count_nonzero(usable) < np.count_nonzero(given):
            artefact = given & ~usable
            for channel in artefact.any(axis=1).nonzero()[0].tolist():
                self._drop(Unused.IMPLAUSIBLE, rows[artefact[channel]], self.channels[channel])
        return np.where(usable, values, _NAN) + 0  # so that -0, which may sort either side of 0, is 0
