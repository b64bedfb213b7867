"""Chart geometry. Positions are percentages of the plot, so a chart fits any screen without a script."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil, floor
from typing import NamedTuple

import numpy as np

from ...schemas.his import Step
from ...schemas.outcomes import OUTCOMES
from ...schemas.outputs import AlertState
from ...schemas.record import DAY, HOUR, MINUTE, NEVER
from ...schemas.timeline import Timeline
from ...schemas.vitals import CHANNELS
from ..display import display_text
from ..display.suite import ScoreSeries, is_pain
from .operation_detail import OperationDetail, OutcomeRisk

LINE_GAP = 3 * MINUTE
"""A line breaks at a longer gap: missing data is never drawn."""
_TICK_STEPS = (5 * MINUTE, 10 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR, 2 * HOUR, 4 * HOUR, 12 * HOUR, DAY)
_RISK_TOPS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
"""Where a surgical risk's axis may end."""
_LABEL_WIDTH = 13
"""How much of the axis a milestone's name can take."""
_EXTRA_CHANNELS = {
    "etco2": ("End-tidal CO₂", "mmHg"),
    "resp_rate": ("Respiration", "per min"),
    "temperature": ("Temperature", "°C"),
}

TimedValue = tuple[int, float | None]


class Band(NamedTuple):
    """A shaded stretch of time in a lane: an interval that drew attention, or an alert that stood."""

    x: float
    width: float
    kind: str
    strength: float = 1


class Mark(NamedTuple):
    """A moment on the time axis: a tick, a milestone or a dose."""

    x: float
    at: int
    text: str
    row: int = 0
    before: bool = False
    """Its text ends at `x`, for want of room after it."""


@dataclass
class Lane:
    """One strip of the chart, for a risk or a vital sign. All lanes share the time axis."""

    title: str
    note: str
    kind: str
    levels: list[tuple[float, str]]
    """Grid lines, each with its label."""
    paths: dict[str, str]
    """SVG paths, each under the CSS class that styles it."""
    threshold: float | None = None
    bands: list[Band] = field(default_factory=list)


class DoseRow(NamedTuple):
    """The doses of one drug or fluid in one unit, and their total."""

    drug: str
    total: str
    marks: list[Mark]


class AxisScale(NamedTuple):
    """The values at the two ends of an axis. One beyond them is drawn at the edge."""

    low: float
    high: float

    def x(self, value: float) -> float:
        """How far across the plot the value lies, as a percentage."""
        return round(min(max((value - self.low) / (self.high - self.low), 0), 1) * 100, 2)

    def y(self, value: float) -> float:
        """How far down the plot the value lies, as a percentage."""
        return round(100 - self.x(value), 2)


class TimeChart:
    """One operation's milestones, risks, vitals and doses, laid out along one time axis."""

    def __init__(self, detail: OperationDetail, now: int) -> None:
        self._detail = detail
        steps = [(event.occurred_at, event.milestone.step) for event in detail.events if event.milestone]
        times = [at for at, _ in steps]
        times += detail.minutes[:1].tolist()
        times += (detail.minutes[-1:] + MINUTE).tolist()
        self.drawn = bool(times)
        """False before the patient has come to theatre."""
        start = min(times, default=now)
        last_scored = [risk.scores[-1].event_time for risk in detail.risks]
        last = max([max(times, default=now), *last_scored])
        self._end = last if detail.status.ended else max(last, min(now, last + HOUR))
        """An open operation is drawn up to now, but no more than an hour past its newest data."""
        margin = max(self._end - start, 30 * MINUTE) // 50
        self._time = AxisScale(start - margin, max(self._end, start + 30 * MINUTE) + margin)
        self.ticks = self._ticks()
        self.milestones = self._milestones(steps)
        self.lanes = [*map(self._risk_lane, detail.risks), *self._vital_lanes()]
        self.doses = self._dose_rows()

    def _ticks(self) -> list[Mark]:
        """Up to eight round times along the axis."""
        low, high = self._time
        span = high - low
        whole_days = ceil(span / 8 / DAY) * DAY
        every = next((step for step in _TICK_STEPS if span <= 8 * step), whole_days)
        first = ceil(low / every) * every
        return [Mark(self._time.x(at), at, "") for at in range(first, int(high), every)]

    def _milestones(self, steps: Sequence[tuple[int, Step]]) -> list[Mark]:
        """A mark for each milestone. Its name takes the first row where it covers no other."""
        marks: list[Mark] = []
        row_ends: dict[int, float] = defaultdict(float)
        for at, step in steps:
            x = self._time.x(at)
            left = x - _LABEL_WIDTH if x > 100 - _LABEL_WIDTH else x
            row = next(row for row in range(len(steps)) if row_ends[row] <= left)
            row_ends[row] = left + _LABEL_WIDTH
            marks.append(Mark(x=x, at=at, text=display_text.plain(step), row=row, before=left < x))
        return marks

    def _risk_lane(self, risk: OutcomeRisk) -> Lane:
        """One outcome's scores as steps, over the intervals that drew attention and the alerts that stood."""
        readings = self._risk_readings(risk)
        if is_pain(risk.outcome):
            kind = "risk pain"
            top = 1.0
            held_to = readings[-1][0]
        else:
            kind = "risk surgical"
            top = _surgical_top(readings, risk.threshold)
            held_to = self._end
        scale = AxisScale(0, top)
        return Lane(
            title=display_text.outcome(risk.outcome),
            note=f"alert from {display_text.percent(risk.threshold)}" if risk.threshold else "risk",
            kind=kind,
            levels=[(scale.y(level), f"{level * 100:g}%") for level in (0, top / 2, top)],
            paths=self._step_paths(readings, held_to, scale),
            threshold=scale.y(risk.threshold) if risk.threshold else None,
            bands=[*self._attention_bands(risk), *self._alert_bands(risk.outcome)],
        )

    def _risk_readings(self, risk: OutcomeRisk) -> list[TimedValue]:
        """The probabilities to draw, in order of time.

        A moment that was scored again shows its newest score. So does waking, when it was charted late.
        """
        outcome = OUTCOMES.get(risk.outcome)  # a later periop may have scored one that this lacks
        horizon = Timeline.of(self._detail.events).horizon(outcome.horizon.phase) if outcome else NEVER
        newest = {min(score.event_time, horizon): score.probability for score in risk.scores}
        readings = sorted(newest.items())
        before_axis = sum(at <= self._time.low for at, _ in readings)
        return readings[max(before_axis - 1, 0) :]  # one enters from the left

    def _step_paths(self, readings: Sequence[TimedValue], held_to: int, scale: AxisScale) -> dict[str, str]:
        """A line that holds each probability until the next, and the area under it."""
        line = ""
        area = ""
        joined = False
        for (at, probability), (until, _) in pairwise([*readings, (held_to, None)]):
            if probability is not None:
                x = self._time.x(at)
                y = scale.y(probability)
                end = self._time.x(until)
                line += f"{'L' if joined else 'M'}{x} {y}H{end}"
                area += f"M{x} 100V{y}H{end}V100Z"
            joined = probability is not None
        return {"area": area, "line": line}

    def _attention_bands(self, risk: OutcomeRisk) -> Iterator[Band]:
        """A band for each interval that drew attention, with the heaviest at full strength."""
        attention = risk.explained.attention if risk.explained else ()
        heaviest = max((interval.weight for interval in attention), default=0) or 1
        for interval in attention:
            yield self._band(interval.start, interval.end, "attention", round(interval.weight / heaviest, 2))

    def _alert_bands(self, outcome: str) -> Iterator[Band]:
        """A band for each stretch in which the outcome's alert stood raised or escalated."""
        changes = [alert for alert in self._detail.alerts if alert.subject == outcome]
        ends = [*(change.event_time for change in changes[1:]), self._end]
        for change, end in zip(changes, ends, strict=False):
            if change.state is not AlertState.CLEARED and end > self._time.low:
                yield self._band(change.event_time, end, f"alerted {change.state.lower()}")

    def _band(self, start: int, end: int, kind: str, strength: float = 1) -> Band:
        """A band between two times, which is never too thin to see."""
        x = self._time.x(start)
        width = round(max(self._time.x(end) - x, 0.3), 2)
        return Band(x, width, kind, strength)

    def _vital_lanes(self) -> Iterator[Lane]:
        """A lane for each vital sign that was measured: heart rate, pressure, SpO₂, and then any others."""
        measured = {name for name, values in self._detail.vitals.items() if not np.isnan(values).all()}
        rates = [name for name in ("heart_rate", "pulse") if name in measured]
        if rates:
            yield self._vital_lane("Heart rate", "per min", "heart", rates, usual=(50, 100), round_to=10)
        pressures = [name for name in CHANNELS[:6] if name in measured]
        if pressures:
            note = f"mmHg {_pressure_legend(pressures)}"
            yield self._vital_lane(
                "Blood pressure", note, "pressure", pressures, usual=(60, 140), round_to=20
            )
        if "spo2" in measured:
            yield self._vital_lane("SpO₂", "%", "oxygen", ["spo2"], usual=(90, 100), round_to=2)
        for name in sorted(measured - set(CHANNELS)):
            title, unit = _EXTRA_CHANNELS.get(name, (name, ""))
            yield self._vital_lane(title, unit, "other", [name], usual=(), round_to=2)

    def _vital_lane(
        self,
        title: str,
        note: str,
        kind: str,
        channels: Sequence[str],
        *,
        usual: tuple[int, ...],
        round_to: int,
    ) -> Lane:
        """These channels on one axis, which takes in the `usual` range and every reading."""
        vitals = self._detail.vitals
        values = np.concatenate([usual, *(vitals[name] for name in channels)])
        low = floor(np.nanmin(values) / round_to) * round_to
        high = max(ceil(np.nanmax(values) / round_to) * round_to, low + round_to)
        scale = AxisScale(low, high)
        paths = {}
        for name in reversed(channels):
            if name == "nibp_sys":
                paths["cuff"] = self._cuff_bars(scale)
            elif not name.startswith("nibp"):
                faint = len(channels) > 1 and name in ("pulse", "art_mean")
                style = "line faint" if faint else "line"
                paths[style] = paths.get(style, "") + _line(self._readings(name), self._time, scale, LINE_GAP)
        levels = [(scale.y(level), f"{level:g}") for level in (low, (low + high) / 2, high)]
        return Lane(title=title, note=note, kind=f"vital {kind}", levels=levels, paths=paths)

    def _cuff_bars(self, scale: AxisScale) -> str:
        """A path with an upright bar for each cuff reading, from systolic to diastolic."""
        diastolic = dict(self._readings("nibp_dia"))
        return "".join(
            f"M{self._time.x(at)} {scale.y(systolic)}V{scale.y(diastolic.get(at, systolic))}"
            for at, systolic in self._readings("nibp_sys")
        )

    def _readings(self, channel: str) -> list[tuple[int, float]]:
        """The channel's medians, each timed at the middle of its minute."""
        values = self._detail.vitals[channel]
        measured = ~np.isnan(values)
        times = self._detail.minutes[measured] + MINUTE // 2
        return list(zip(times.tolist(), values[measured].tolist(), strict=True))

    def _dose_rows(self) -> list[DoseRow]:
        """A row for each drug and fluid, in the order first given. Those measured in mL come last."""
        given: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
        for event in self._detail.events:
            if event.dose:
                given[event.dose.drug, event.dose.unit].append((event.occurred_at, event.dose.amount))
            elif event.fluid:
                given[event.fluid.kind, "mL"].append((event.occurred_at, event.fluid.volume_ml))
        rows = []
        for drug, unit in sorted(given, key=lambda drug_and_unit: drug_and_unit[1] == "mL"):
            doses = given[drug, unit]
            total = sum(amount for _, amount in doses)
            marks = [Mark(self._time.x(at), at, _amount(amount, unit)) for at, amount in doses]
            rows.append(DoseRow(display_text.plain(drug), _amount(total, unit), marks))
        return rows


def sparkline(series: ScoreSeries) -> str:
    """An SVG path through the last scores, from 0 to 100%. It spans from half an hour to two hours."""
    readings = sorted({point.at: point.probability for point in series.points}.items())
    first = readings[0][0]
    end = readings[-1][0]
    start = max(min(first, end - 30 * MINUTE), end - 2 * HOUR)
    shown = (reading for reading in readings if reading[0] >= start)
    return _line(shown, AxisScale(start, end), AxisScale(0, 1), DAY)


def _surgical_top(readings: Iterable[TimedValue], threshold: float | None) -> float:
    """The lowest top for a risk's axis that leaves room above every score, and above the threshold."""
    probabilities = [probability for _, probability in readings if probability is not None]
    highest = max([*probabilities, threshold or 0])
    return next((top for top in _RISK_TOPS if top >= highest * 1.1), 1)


def _pressure_legend(channels: Sequence[str]) -> str:
    """The key to the pressure lane: a line for an arterial line, and a bar for a cuff."""
    keys = []
    if any(name.startswith("art") for name in channels):
        keys.append("― line")
    if any(name.startswith("nibp") for name in channels):
        keys.append("│ cuff")
    return " ".join(keys)


def _line(readings: Iterable[TimedValue], time: AxisScale, scale: AxisScale, gap: int) -> str:
    """An SVG path through the readings. It breaks at a missing value, and at a wait longer than `gap`."""
    parts = []
    last = None
    for at, value in readings:
        if value is not None:
            point = f"{time.x(at)} {scale.y(value)}"
            # A line of no length still draws its round cap, so a lone reading shows.
            parts.append(f"M{point}h0" if last is None or at - last > gap else f"L{point}")
        last = None if value is None else at
    return "".join(parts)


def _amount(amount: float, unit: str) -> str:
    """An amount with its unit. Less than a milligram is written in micrograms."""
    if unit == "mg" and 0 < amount < 1:
        amount *= 1000
        unit = "mcg"
    return f"{round(amount, 2):,g} {unit}"
