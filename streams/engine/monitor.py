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
"""How often, in sample time, the medians are worked out if no score has asked for them."""

_MAX_PENDING_BYTES = MAX_RECENT_SAMPLES * row_type().itemsize
_NAN = np.float32("nan")


class Dropped(NamedTuple):
    """Samples, or one channel of them, that no score will use. Each becomes a notice."""

    reason: Unused
    subject: str
    """A channel, or vitals for whole samples."""
    rows: Rows


class MonitorState(Struct, array_like=True):
    """A `Monitor` as a snapshot stores it, with each array as its bytes."""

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


def _empty_state() -> MonitorState:
    return MonitorState(
        extra_channels=(),
        first_at=NEVER,
        latest_sample_at=-1,
        frontier=0,
        last_offsets={},
        pending=b"",
        times=b"",
        values=b"",
        minutes=b"",
        medians=b"",
    )


class Monitor:
    """The samples that reach an operation by one route, and their medians.

    A new sample is only appended to `_pending`, which is cheap. `update_medians` later moves it, without its
    artefacts, to the recent samples in `_times` and `_values`, and works its minute out again.
    """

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
        state = state or _empty_state()
        width = len(CHANNELS) + len(state.extra_channels)
        self.extra_channels = state.extra_channels
        self.first_at = state.first_at
        """The oldest sample's time, or NEVER."""
        self.latest_sample_at = state.latest_sample_at
        """The newest sample's time, or -1."""
        self._frontier = state.frontier  # samples before it are late
        self._last_offsets = state.last_offsets  # the highest seen from each source partition
        self._pending = bytearray(state.pending)  # rows not yet looked at
        self._times: Times = np.frombuffer(state.times, "<i8")
        self._values: Values = np.frombuffer(state.values, "<f4").reshape(width, -1)  # [channels, samples]
        self.minutes: Times = np.frombuffer(state.minutes, "<i8")
        """The start of each minute that has a reading. Call `update_medians` first."""
        self.medians: Values = np.frombuffer(state.medians, "<f4").reshape(-1, width)
        """[minutes, channels], NaN where a channel had no reading."""
        self.dropped: list[Dropped] = []
        """What was set aside, until the engine reports it."""

    def state(self) -> MonitorState:
        """What to save, from which `Monitor(state)` carries on."""
        return MonitorState(
            extra_channels=self.extra_channels,
            first_at=self.first_at,
            latest_sample_at=self.latest_sample_at,
            frontier=self._frontier,
            last_offsets=self._last_offsets,
            pending=bytes(self._pending),
            times=self._times.tobytes(),
            values=self._values.tobytes(),
            minutes=self.minutes.tobytes(),
            medians=self.medians.tobytes(),
        )

    @property
    def channels(self) -> tuple[str, ...]:
        """The name of each column of `medians`."""
        return CHANNELS + self.extra_channels

    def add(self, samples: Samples, lateness_ms: int, in_room_at: int | None) -> int:
        """Take samples in. Returns the earliest time whose readings may have changed, or NEVER."""
        previous_latest = self.latest_sample_at
        changed_from = samples.first_at
        fit_as_they_are = (
            changed_from >= self._frontier
            and samples.extra_channels == self.extra_channels
            and len(self._times) < MAX_RECENT_SAMPLES
        )
        if samples.replaces:
            self._restate(samples.replaces, self._widened(samples))
            changed_from = samples.replaces.start
            previous_latest = self.latest_sample_at
        elif fit_as_they_are:
            self._pending += samples.packed
        else:
            rows = self._admitted(self._widened(samples))
            self._pending += rows.tobytes()
            changed_from = int(rows["at"].min(initial=NEVER))

        if changed_from < self.first_at and not samples.replaces:
            self.first_at = changed_from
        if samples.last_at > previous_latest and samples.packed:
            self.latest_sample_at = samples.last_at
        self._frontier = max(self._frontier, (self.latest_sample_at - lateness_ms) // MINUTE * MINUTE)

        # Updates count from the same minute as the bins, which need the medians anyway.
        origin = (in_room_at or self.first_at) // MINUTE * MINUTE
        period = (self.latest_sample_at - origin) // UPDATE_EVERY
        previous_period = (previous_latest - origin) // UPDATE_EVERY
        crowded = len(self._pending) > _MAX_PENDING_BYTES
        if crowded or samples.replaces or period != previous_period:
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
        """Let go of the samples that no straggler can join, and the minutes that have left the score."""
        first_sample = self._times.searchsorted(self._frontier - CUFF_RESEND)
        self._times = self._times[first_sample:].copy()
        self._values = self._values[:, first_sample:].copy()
        first_minute = self.minutes.searchsorted(self.latest_sample_at - MAX_SPAN)
        self.minutes = self.minutes[first_minute:]
        self.medians = self.medians[first_minute:]

    def _drop(self, reason: Unused, rows: Rows, subject: str = "vitals") -> None:
        if len(rows):
            self.dropped.append(Dropped(reason, subject, rows))

    def _admitted(self, rows: Rows) -> Rows:
        """The rows that are in time, if there is room for more. The rest are dropped."""
        late = rows["at"] < self._frontier
        if late.any():
            # Its twin is long gone, so only its place in the source topic shows an old sample to be a repeat.
            self.update_medians()
            old = rows[late]
            last_offsets = [self._last_offsets.get(partition, -1) for partition in old["partition"].tolist()]
            seen = old["offset"] <= last_offsets
            self._drop(Unused.REPEAT, old[seen])
            self._drop(Unused.LATE, old[~seen])
        if len(self._times) >= MAX_RECENT_SAMPLES:
            self._drop(Unused.OVER_LIMIT, rows[~late])
            return rows[:0]
        return rows[~late]

    def _widened(self, samples: Samples) -> Rows:
        """The samples' rows in this operation's channels, which grow to fit as far as the limit allows."""
        unknown = [name for name in samples.extra_channels if name not in self.extra_channels]
        new = unknown[: MAX_EXTRA_CHANNELS - len(self.extra_channels)]
        if new:
            self._add_channels(tuple(new))
        given = samples.block
        for name in given.extra_channels:
            if name not in self.extra_channels:
                self._drop(Unused.OVER_LIMIT, given.rows[~np.isnan(given.columns()[name])], name)
        return given.aligned(self.extra_channels).rows

    def _add_channels(self, names: tuple[str, ...]) -> None:
        self.update_medians()  # the pending rows have the old width
        held = self.extra_channels
        self.extra_channels += names
        self._values = aligned_values(self._values.T, held, self.extra_channels).T.copy()
        self.medians = aligned_values(self.medians, held, self.extra_channels)

    def _restate(self, span: Span, rows: Rows) -> None:
        """Make these rows the only samples in the span."""
        self.update_medians()
        outside = (self._times < span.start) | (self._times >= span.end)
        self._times = self._times[outside]
        self._values = self._values[:, outside]
        self._merge(rows, span.start, span.end)
        self._merge(rows[:0], max(span.end, self._frontier), NEVER)  # the next cuff value may now be new
        self.first_at = int(min(self._times.min(initial=NEVER), self.minutes.min(initial=NEVER)))
        self.latest_sample_at = int(max(self._times.max(initial=-1), self.minutes.max(initial=-1)))

    def _merge(self, rows: Rows, start: int, end: int) -> None:
        """Add rows that lie between `start` and `end`, and work those minutes out again."""
        partitions = rows["partition"]
        offsets = rows["offset"]
        for partition in sorted(set(partitions.tolist())):
            newest = int(offsets[partitions == partition].max())
            self._last_offsets[partition] = max(newest, self._last_offsets.get(partition, -1))

        # Put the rows among the recent samples, in time order and without repeats.
        times = np.concatenate([self._times, rows["at"]])
        values = np.concatenate([self._values, self._without_artefacts(rows)], axis=1)
        row_of = np.arange(-len(self._times), len(rows))  # each sample's index in `rows`; negative if held
        if np.count_nonzero(times[1:] <= times[:-1]):
            order = distinct_in_order(times, values)
            times = times[order]
            values = values.take(order, axis=1)
            row_of = row_of[order]
            self._drop(Unused.REPEAT, np.delete(rows, row_of[row_of >= 0]))
        self._times = times
        self._values = values

        # Blank the cuff values that were sent again. Do it in a copy: a straggler may change which they are.
        context, first, last = times.searchsorted([start - CUFF_RESEND, start, end]).tolist()
        resent = resent_cuffs(times[context:last], values[:, context:last])
        if len(resent):
            resent = resent[resent >= first - context] + context
            values = values.copy()
            values[:CUFF_CHANNELS, resent] = _NAN
            resent_rows = row_of[resent]
            self._drop(Unused.CUFF_RESENT, rows[resent_rows[resent_rows >= 0]], "nibp")

        # Replace the medians of those minutes, leaving out any minute with no reading.
        minutes, medians = grouped_medians(times[first:last] // MINUTE * MINUTE, values[:, first:last].T)
        has_reading = np.logical_or.reduce(medians == medians, axis=1)  # NaN is not equal to itself
        if not all(has_reading.tolist()):
            minutes = minutes[has_reading]
            medians = medians[has_reading]
        before, after = self.minutes.searchsorted([start, end]).tolist()
        self.minutes = np.concatenate([self.minutes[:before], minutes, self.minutes[after:]])
        self.medians = np.concatenate([self.medians[:before], medians, self.medians[after:]])

    def _without_artefacts(self, rows: Rows) -> Values:
        """The rows' values as [channels, samples], with each artefact dropped and NaN in its place."""
        values = rows["values"].T.copy()
        usable = plausible(values, self.extra_channels)
        given = values == values  # not NaN
        if np.count_nonzero(usable) < np.count_nonzero(given):
            artefact = given & ~usable
            for channel in artefact.any(axis=1).nonzero()[0].tolist():
                self._drop(Unused.IMPLAUSIBLE, rows[artefact[channel]], self.channels[channel])
        return np.where(usable, values, _NAN) + 0  # so that -0, which may sort either side of 0, is 0
