"""An operation as one bundle sees it: its inputs at a given moment, or the reason they will not do."""

from bisect import bisect_left
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

from ...models.cohort import Indices
from ...models.inputs import Floats, Inputs, InputSpec
from ...models.model import Model
from ...schemas.outputs import NoScore
from ...schemas.record import MINUTE, SECOND
from ...schemas.timeline import Phase
from .chart import Chart
from .medians import grouped_medians
from .monitor import MAX_SPAN, Monitor
from .operation import BinCache, Operation
from .sources import BothSources


class View(NamedTuple):
    """What one score is made from."""

    inputs: Inputs
    reason: NoScore | None
    """Why the inputs will not do, or None if they will."""
    missing: tuple[str, ...]
    """The bundle's facts and channels that have never had a value."""
    stale: tuple[str, ...]
    """The monitor channels that have had one, but not lately."""


def view(operation: Operation, model: Model, at: int, *, open_bin: bool) -> View:
    """The bundle's view of the operation at the time `at`.

    With `open_bin`, the bin that `at` falls in is included as it stands, so that a dose counts at once.
    """
    spec = model.spec
    identity = model.identity
    status = operation.status
    chart = operation.chart(identity.outcome)
    cache = operation.caches.setdefault(identity.digest, BinCache())
    start, bins, closed_bins = _bins(operation, model, cache, at, open_bin)

    facts = {**chart.facts, "phase": operation.phase_as_input(identity.outcome).lower()}
    began = operation.timeline.reached_at.get(Phase.IN_ROOM, start if len(bins) else None)
    if began is not None:
        facts["elapsed_min"] = max(at - began, 0) / MINUTE
    missing_facts = [name for name in spec.facts if name not in facts]

    seen_ever, seen_lately, enough_bins = _coverage(spec, bins, at - start)
    monitored = [column for column in spec.monitor_columns if seen_ever[column]]
    stale = tuple(spec.channels[column] for column in monitored if not seen_lately[column])

    reason = None
    if operation.phase is Phase.CANCELLED:
        reason = NoScore.CANCELLED
    elif status.silent and spec.monitor_columns:
        reason = NoScore.MONITOR_SILENT
    elif not enough_bins:
        reason = NoScore.TOO_FEW_VITALS
    elif monitored and len(stale) == len(monitored):
        reason = NoScore.STALE_VITALS
    elif len(spec.facts) - len(missing_facts) < spec.min_facts:
        reason = NoScore.TOO_FEW_FACTS

    inputs = Inputs(
        status.operation_id,
        operation.patient_id,
        at,
        operation.phase,
        facts,
        spec.static(facts),
        bins,
        closed_bins,
        start,
        status.graph_version or 0,
        status.freed,
        cache.memo,
    )
    missing_channels = [name for name, seen in zip(spec.channels, seen_ever, strict=True) if not seen]
    missing = tuple(dict.fromkeys(missing_facts + missing_channels))  # a lab or a dose can be both
    return View(inputs, reason, missing, stale)


def _coverage(spec: InputSpec, bins: Floats, elapsed_ms: int) -> tuple[list[bool], list[bool], bool]:
    """Which channels have ever had a value, which lately, and whether enough bins have a monitor reading."""
    if not bins.size:
        unseen = [False] * len(spec.channels)
        return unseen, unseen, not spec.min_bins
    present = bins == bins  # [bins, channels]: not NaN
    first_recent_bin = max(ceil((elapsed_ms - spec.stale_after_s * SECOND + 1) / spec.bin_ms) - 1, 0)
    seen_ever = np.logical_or.reduce(present).tolist()
    seen_lately = np.logical_or.reduce(present[first_recent_bin:]).tolist()
    has_reading = np.logical_or.reduce(present.take(spec.monitor_columns, 1), 1)  # [bins]
    return seen_ever, seen_lately, int(np.count_nonzero(has_reading)) >= spec.min_bins


def _bins(
    operation: Operation, model: Model, cache: BinCache, at: int, open_bin: bool
) -> tuple[int, Floats, int]:
    """The first bin's start, the bins up to `at`, and how many of them are closed."""
    spec = model.spec
    if not spec.follows_time:
        return at, np.empty((0, 0)), 0
    width = spec.bin_ms
    monitor = operation.monitor
    monitor.update_medians()
    horizon = operation.horizons[model.identity.outcome]
    chart = operation.chart(model.identity.outcome)
    until = at + 1 if open_bin else at  # exclusive

    # The bins begin with the first minute in the room that has a reading.
    in_room_at = operation.timeline.in_room_at
    first = int(monitor.minutes.searchsorted((in_room_at or 0) // MINUTE * MINUTE))
    began = int(monitor.minutes[first]) if first < len(monitor.minutes) else None
    if began is None or began + MINUTE > horizon or began >= until:
        # Without a monitor, a bundle that also reads labs or doses starts when the patient enters the room.
        reads_only_monitor = len(spec.monitor_columns) == len(spec.channels)
        if in_room_at is None or in_room_at >= until or reads_only_monitor:
            return at, np.empty((0, len(spec.channels))), 0
        began = in_room_at
    start = operation.bin_start(began, width)

    bounds = (start, began, horizon)
    if cache.bounds != bounds:
        cache.bounds = bounds
        cache.valid_to = start
        cache.bins = np.empty((0, len(spec.channels)))

    # Count, from `start`, the bins that are cached, those that are closed, and those that `at` calls for.
    cached = max(cache.valid_to - start, 0) // width
    most = MAX_SPAN // width + 2
    closed_ms = max(min(monitor.latest_sample_at, horizon) - start, 0)
    closed = min(closed_ms // width, most)
    wanted_ms = min(until, horizon) - start
    wanted = min((wanted_ms - 1) // width + 1, most)  # rounded up

    bins = cache.bins[:cached]
    if wanted > cached:
        edges = range(start + cached * width, start + (max(wanted, closed) + 1) * width, width)
        new = _build_bins(spec, monitor, chart, edges, began, horizon, from_first_bin=cached == 0)
        bins = np.concatenate([bins, new])
        cache.bins = bins[:closed]
        cache.valid_to = start + closed * width
    return start, bins[:wanted], min(closed, wanted)


def _build_bins(
    spec: InputSpec,
    monitor: Monitor | BothSources,
    chart: Chart,
    edges: range,
    began: int,
    horizon: int,
    *,
    from_first_bin: bool,
) -> Floats:
    """The bins between these edges, as [bins, channels].

    A monitor channel has the median of the bin's minutes, and a dose or fluid has its total so far. A lab
    result shows only in the bin that it was taken in, or in the operation's first bin if it is older.
    """
    bins = np.full((len(edges) - 1, len(spec.channels)), np.nan)

    minutes_from = max(edges[0], began // MINUTE * MINUTE)
    minutes_to = min(edges[-1], horizon // MINUTE * MINUTE)
    first, last = monitor.minutes.searchsorted([minutes_from, minutes_to]).tolist()
    bin_columns, median_columns = _shared_columns(spec.channels, monitor.channels)
    if last > first and len(bin_columns):
        values = monitor.medians[first:last].take(median_columns, 1)
        row_of_minute = (monitor.minutes[first:last] - edges[0]) // edges.step
        rows, medians = grouped_medians(row_of_minute, values)
        bins[rows[:, None], bin_columns] = medians

    for column, name in enumerate(spec.channels):
        series = chart.series.get(name)
        if not series:
            continue
        times, amounts = series
        is_total = not name.startswith("lab:")
        for row, end in enumerate(edges[1:]):
            until = end + 1 if end >= horizon else end  # what is charted at the horizon itself counts
            latest = bisect_left(times, until) - 1
            carries_forward = is_total or (from_first_bin and row == 0)
            if latest >= 0 and (carries_forward or times[latest] >= end - edges.step):
                bins[row, column] = amounts[latest]
    return bins


@lru_cache(maxsize=256)
def _shared_columns(wanted: tuple[str, ...], held: tuple[str, ...]) -> tuple[Indices, Indices]:
    """Where the channels that a bundle reads from the monitor stand in its bins, and in the medians."""
    bin_columns = [column for column, name in enumerate(wanted) if name in held and ":" not in name]
    median_columns = [held.index(wanted[column]) for column in bin_columns]
    return np.array(bin_columns, np.intp), np.array(median_columns, np.intp)
