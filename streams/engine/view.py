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
    inputs: Inputs
    reason: NoScore | None
    missing: tuple[str, ...]
    stale: tuple[str, ...]


def view(operation: Operation, model: Model, at: int, *, open_bin: bool) -> View:
    """With `open_bin`, the bin that `at` falls in is included as it stands, so that a dose counts at once."""
    spec, identity, status = model.spec, model.identity, operation.status
    chart = operation.chart(identity.outcome)
    cache = operation.caches.setdefault(identity.digest, BinCache())
    start, bins, closed = _bins(operation, model, cache, at, open_bin)

    facts = {**chart.facts, "phase": operation.phase_as_input(identity.outcome).lower()}
    began = operation.timeline.reached_at.get(Phase.IN_ROOM, start if len(bins) else None)
    if began is not None:
        facts["elapsed_min"] = max(at - began, 0) / MINUTE
    missing_facts = [name for name in spec.facts if name not in facts]

    ever, lately, enough = _coverage(spec, bins, at - start)
    monitored = [column for column in spec.monitor_columns if ever[column]]
    stale = tuple(spec.channels[column] for column in monitored if not lately[column])

    reason = None
    if operation.phase is Phase.CANCELLED:
        reason = NoScore.CANCELLED
    elif status.silent and spec.monitor_columns:
        reason = NoScore.MONITOR_SILENT
    elif not enough:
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
        closed,
        start,
        status.graph_version or 0,
        status.freed,
        cache.memo,
    )
    missing = (*missing_facts, *(name for name, seen in zip(spec.channels, ever, strict=True) if not seen))
    return View(inputs, reason, tuple(dict.fromkeys(missing)), stale)


def _coverage(spec: InputSpec, bins: Floats, elapsed: int) -> tuple[list[bool], list[bool], bool]:
    """Which channels have ever had a value, which lately, and whether enough bins have a monitor reading."""
    if not bins.size:
        return (never := [False] * len(spec.channels)), never, not spec.min_bins
    present, either = bins == bins, np.logical_or.reduce
    fresh_from = max(ceil((elapsed - spec.stale_after_s * SECOND + 1) / spec.bin_ms) - 1, 0)
    read = int(np.count_nonzero(either(present.take(spec.monitor_columns, 1), 1)))
    return either(present).tolist(), either(present[fresh_from:]).tolist(), read >= spec.min_bins


def _bins(
    operation: Operation, model: Model, cache: BinCache, at: int, open_bin: bool
) -> tuple[int, Floats, int]:
    """The first bin's start, the bins up to `at`, and how many of them are closed."""
    spec, outcome, monitor, width = model.spec, model.identity.outcome, operation.monitor, model.spec.bin_ms
    if not spec.follows_time:
        return at, np.empty((0, 0)), 0
    monitor.update_medians()
    horizon, chart = operation.horizons[outcome], operation.chart(outcome)
    first = int(monitor.minutes.searchsorted((operation.timeline.in_room_at or 0) // MINUTE * MINUTE))
    began = int(monitor.minutes[first]) if first < len(monitor.minutes) else None
    if began is None or began + MINUTE > horizon or began >= at + open_bin:
        # Without a monitor, a bundle that also reads labs or doses starts when the patient enters the room.
        began = operation.timeline.in_room_at
        if began is None or began >= at + open_bin or len(spec.monitor_columns) == len(spec.channels):
            return at, np.empty((0, len(spec.channels))), 0
    start = operation.bin_start(began, width)
    bounds = start, began, horizon

    if cache.bounds != bounds:
        cache.bounds, cache.valid_to, cache.bins = bounds, start, np.empty((0, len(spec.channels)))
    kept = max(cache.valid_to - start, 0) // width
    most = MAX_SPAN // width + 2
    closed = min(max(min(monitor.latest_sample_at, horizon) - start, 0) // width, most)
    wanted = min((min(at + open_bin, horizon) - 1 - start) // width + 1, most)
    bins = cache.bins[:kept]
    if wanted > kept:
        edges = range(start + kept * width, start + (max(wanted, closed) + 1) * width, width)
        bins = np.concatenate(
            [bins, _fill(spec, monitor, chart, edges, (began, horizon), first_bin=kept == 0)]
        )
        cache.bins, cache.valid_to = bins[:closed], start + closed * width
    return start, bins[:wanted], min(closed, wanted)


def _fill(
    spec: InputSpec,
    monitor: Monitor | BothSources,
    chart: Chart,
    edges: range,
    bounds: tuple[int, int],
    *,
    first_bin: bool,
) -> Floats:
    bins = np.full((len(edges) - 1, len(spec.channels)), np.nan)
    began, horizon = bounds
    first, last = monitor.minutes.searchsorted(
        [max(edges[0], began // MINUTE * MINUTE), min(edges[-1], horizon // MINUTE * MINUTE)]
    ).tolist()
    columns, places = _shared_columns(spec.channels, monitor.channels)
    if last > first and len(columns):
        values = monitor.medians[first:last].take(places, 1)
        rows, medians = grouped_medians((monitor.minutes[first:last] - edges[0]) // edges.step, values)
        bins[rows[:, None], columns] = medians
    for column, name in enumerate(spec.channels):
        if series := chart.series.get(name):
            times, amounts = series
            total = not name.startswith("lab:")
            for row, end in enumerate(edges[1:]):
                latest = bisect_left(times, end + (end >= horizon)) - 1
                if latest >= 0 and (total or times[latest] >= end - edges.step or (first_bin and row == 0)):
                    bins[row, column] = amounts[latest]
    return bins


@lru_cache(maxsize=256)
def _shared_columns(wanted: tuple[str, ...], held: tuple[str, ...]) -> tuple[Indices, Indices]:
    """Where the channels that a bundle reads from the monitor stand in its bins, and in the medians."""
    columns = [column for column, name in enumerate(wanted) if name in held and ":" not in name]
    return np.array(columns, np.intp), np.array([held.index(wanted[column]) for column in columns], np.intp)
