"""An operation's monitor samples, reduced to one median per channel and minute.

Samples are kept whole for as long as a straggler may still join their minute, so a minute's median depends
on the set of samples alone: not on their order, their repeats or their packing. Bundles build their own bins
from the minutes, which lets a bundle be replaced in mid-operation.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ...schemas.checks import MAX_EXTRA_CHANNELS
from ...schemas.journal import Rows, Samples, Span, row_type
from ...schemas.outputs import Unused
from ...schemas.record import HOUR, MINUTE
from ...schemas.units import CHANNEL_LIMITS, OTHER_CHANNEL_LIMITS
from ...schemas.vitals import CHANNELS
from .chart import NEVER
from .medians import Times, Values, grouped_medians

MAX_SPAN = 72 * HOUR
"""Older minutes leave the score."""
MAX_RECENT_SAMPLES = 20_000
"""Within the allowed lateness: about 25 a second."""
CUFF_RESEND = 2 * MINUTE
"""The same cuff values again within this time are the old reading, sent again."""
TIDY_EVERY = 5 * MINUTE

_CUFF = 3  # the first channels
_NAN = np.float32("nan")


class Dropped(NamedTuple):
    reason: Unused
    subject: str
    rows: Rows


class MonitorState(Struct, array_like=True):
    extra_channels: tuple[str, ...]
    first_at: int
    reach: int
    frontier: int
    last_offsets: dict[int, int]
    pending: bytes
    times: bytes
    values: bytes
    minutes: bytes
    medians: bytes


class Monitor:
    __slots__ = (
        "_frontier", "_last_offsets", "_pending", "_times", "_values",
        "dropped", "extra_channels", "first_at", "medians", "minutes", "reach",
    )  # fmt: skip

    def __init__(self, state: MonitorState | None = None) -> None:
        state = state or MonitorState((), NEVER, -1, 0, {}, b"", b"", b"", b"", b"")
        width = len(CHANNELS) + len(state.extra_channels)
        self.extra_channels = state.extra_channels
        self.first_at = state.first_at
        self.reach = state.reach
        """The newest sample's time, or -1."""
        self._frontier = state.frontier  # samples before it are late
        self._last_offsets = state.last_offsets
        self._pending = bytearray(state.pending)  # rows not yet looked at
        self._times: Times = np.frombuffer(state.times, "<i8")
        self._values: Values = np.frombuffer(state.values, "<f4").reshape(-1, width)
        self.minutes: Times = np.frombuffer(state.minutes, "<i8")
        """The start of each minute that has a reading. Call `tidy` first."""
        self.medians: Values = np.frombuffer(state.medians, "<f4").reshape(-1, width)
        self.dropped: list[Dropped] = []
        """What was set aside, until the engine reports it."""

    def state(self) -> MonitorState:
        arrays = (array.tobytes() for array in (self._times, self._values, self.minutes, self.medians))
        head = self.extra_channels, self.first_at, self.reach, self._frontier, self._last_offsets
        return MonitorState(*head, bytes(self._pending), *arrays)

    @property
    def channels(self) -> tuple[str, ...]:
        return CHANNELS + self.extra_channels

    def add(self, samples: Samples, lateness_ms: int) -> int:
        """Take samples in. Returns the earliest time whose readings may have changed, or NEVER."""
        reach, changed_from = self.reach, samples.first_at
        if samples.replaces:
            self._replace(samples.replaces, self._widened(samples))
            changed_from, reach = samples.replaces.start, self.reach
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
        if samples.last_at > reach and samples.packed:
            self.reach = samples.last_at
        self._frontier = max(self._frontier, (self.reach - lateness_ms) // MINUTE * MINUTE)
        crowded = len(self._pending) > MAX_RECENT_SAMPLES * row_type().itemsize
        phase = self.first_at // MINUTE * MINUTE  # in step with the bins, which need a tidy anyway
        if crowded or samples.replaces or (self.reach - phase) // TIDY_EVERY != (reach - phase) // TIDY_EVERY:
            self.tidy()
            self._trim()
        return changed_from

    def tidy(self) -> None:
        """Bring `minutes` and `medians` up to date."""
        if self._pending:
            rows = np.frombuffer(bytes(self._pending), row_type(len(self.extra_channels)))
            self._pending.clear()
            self._merge(rows, int(rows["at"].min()) // MINUTE * MINUTE, NEVER)

    def _trim(self) -> None:
        keep = self._times.searchsorted(self._frontier - CUFF_RESEND)
        self._times, self._values = self._times[keep:].copy(), self._values[keep:].copy()
        keep = self.minutes.searchsorted(self.reach - MAX_SPAN)
        self.minutes, self.medians = self.minutes[keep:], self.medians[keep:]

    def _drop(self, reason: Unused, rows: Rows, subject: str = "vitals") -> None:
        if len(rows):
            self.dropped.append(Dropped(reason, subject, rows))

    def _admitted(self, rows: Rows) -> Rows:
        late = rows["at"] < self._frontier
        if late.any():
            # Its twin is long gone, so only its place in the source topic shows an old sample to be a repeat.
            self.tidy()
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
            self.tidy()
            self.extra_channels += tuple(new)
            self._values = np.pad(self._values, [(0, 0), (0, len(new))], constant_values=_NAN)
            self.medians = np.pad(self.medians, [(0, 0), (0, len(new))], constant_values=_NAN)
        given = samples.rows
        rows = np.empty(len(given), row_type(len(self.extra_channels)))
        for name in ("at", "offset", "partition"):
            rows[name] = given[name]
        values, channels = rows["values"], self.channels
        values[:, : len(CHANNELS)], values[:, len(CHANNELS) :] = given["values"][:, : len(CHANNELS)], _NAN
        for column, name in enumerate(samples.extra_channels, len(CHANNELS)):
            if name in channels:
                values[:, channels.index(name)] = given["values"][:, column]
            else:
                self._drop(Unused.OVER_LIMIT, given[~np.isnan(given["values"][:, column])], name)
        return rows

    def _replace(self, span: Span, rows: Rows) -> None:
        self.tidy()
        outside = (self._times < span.start) | (self._times >= span.end)
        self._times, self._values = self._times[outside], self._values[outside]
        self._merge(rows, span.start, span.end)
        self._merge(rows[:0], max(span.end, self._frontier), NEVER)  # the next cuff value may now be new
        self.first_at = int(min(self._times.min(initial=NEVER), self.minutes.min(initial=NEVER)))
        self.reach = int(max(self._times.max(initial=-1), self.minutes.max(initial=-1)))

    def _merge(self, rows: Rows, start: int, end: int) -> None:
        """Add rows that lie between `start` and `end`, and work those minutes out again."""
        for partition in np.unique(rows["partition"]).tolist():
            newest = int(rows["offset"][rows["partition"] == partition].max())
            self._last_offsets[partition] = max(newest, self._last_offsets.get(partition, -1))
        held = len(self._times)
        times = np.concatenate([self._times, rows["at"]])
        values = np.concatenate([self._values, self._without_artefacts(rows)])
        origin = np.arange(-held, len(rows))  # a new row's index in `rows`; below zero for a held one
        if (times[1:] <= times[:-1]).any():
            order = _distinct_in_order(times, values)
            times, values, origin = times[order], values[order], origin[order]
            self._drop(Unused.REPEAT, np.delete(rows, origin[origin >= 0]))
        self._times, self._values = times, values

        context, first, last = times.searchsorted([start - CUFF_RESEND, start, end])
        resent = _resent_cuffs(times[context:last], values[context:last, :_CUFF])[first - context :]
        times, values, origin = times[first:last], values[first:last].copy(), origin[first:last]
        values[resent, :_CUFF] = _NAN
        self._drop(Unused.CUFF_RESENT, rows[origin[resent & (origin >= 0)]], "nibp")
        if len(times):
            times, values = grouped_medians(times // MINUTE * MINUTE, values)
        read = ~np.isnan(values).all(axis=1)
        before, after = self.minutes.searchsorted([start, end])
        self.minutes = np.concatenate([self.minutes[:before], times[read], self.minutes[after:]])
        self.medians = np.concatenate([self.medians[:before], values[read], self.medians[after:]])

    def _without_artefacts(self, rows: Rows) -> Values:
        usable = plausible(rows["values"], self.extra_channels)
        artefact = ~(usable | np.isnan(rows["values"]))
        for column in np.flatnonzero(artefact.any(axis=0)):
            self._drop(Unused.IMPLAUSIBLE, rows[artefact[:, column]], self.channels[column])
        return np.where(usable, rows["values"], _NAN)


def plausible(values: Values, extra_channels: tuple[str, ...]) -> NDArray[np.bool_]:
    low, high = _limits(extra_channels)
    usable: NDArray[np.bool_] = (values >= low) & (values <= high)
    # A pressure is one measurement: an aborted cuff cycle or a flushed line spoils all three numbers.
    pressures = values[:, :6].reshape(-1, 2, 3)
    spoilt = ~(usable[:, :6].reshape(-1, 2, 3) | np.isnan(pressures)) & (pressures > 0)
    spoilt = (
        spoilt[..., 0] | spoilt[..., 1] | (pressures[..., 0] <= pressures[..., 1]) & (pressures[..., 0] > 0)
    )
    usable[:, :6] &= ~spoilt.repeat(3, axis=1)
    return usable


@lru_cache(maxsize=256)
def _limits(extra_channels: tuple[str, ...]) -> Values:
    limits = [CHANNEL_LIMITS.get(name, OTHER_CHANNEL_LIMITS) for name in CHANNELS + extra_channels]
    return np.array(limits, np.float32).T.copy()


def _distinct_in_order(times: Times, values: Values) -> NDArray[np.intp]:
    """The first of each set of identical samples, by time and then by content."""
    keys = np.hstack([times.astype(">i8")[:, None].view(np.uint8), values.view(np.uint8)])
    return np.unique(keys.view(f"V{keys.shape[1]}").ravel(), return_index=True)[1]


def _resent_cuffs(times: Times, cuffs: Values) -> NDArray[np.bool_]:
    """Samples whose every cuff value is the one that its channel last had, moments ago."""
    present = ~np.isnan(cuffs)
    fresh = present.copy()
    for column in range(_CUFF):
        index = np.flatnonzero(present[:, column])
        later, earlier = index[1:], index[:-1]
        same = (cuffs[later, column] == cuffs[earlier, column]) & (
            times[later] - times[earlier] < CUFF_RESEND
        )
        fresh[later[same], column] = False
    return np.asarray(present.any(axis=1) & ~fresh.any(axis=1))
