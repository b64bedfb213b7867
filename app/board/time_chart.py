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
from ...schemas.outputs import AlertEvent, AlertState
from ...schemas.record import DAY, HOUR, MINUTE
from ...schemas.timeline import Timeline
from ...schemas.vitals import CHANNELS
from ..display import display_text
from ..display.suite import ScoreSeries, is_pain
from .operation_detail import OperationDetail, Risk

LINE_GAP = 3 * MINUTE
"""A line breaks at a longer gap: missing data is never drawn."""
_TICKS = (5 * MINUTE, 10 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR, 2 * HOUR, 4 * HOUR, 12 * HOUR, DAY)
_RISK_TOPS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
_LABEL_WIDTH = 13
"""How much of the axis a milestone's name can take."""
_EXTRA_CHANNELS = {
    "etco2": ("End-tidal CO₂", "mmHg"),
    "resp_rate": ("Respiration", "per min"),
    "temperature": ("Temperature", "°C"),
}

TimedValue = tuple[int, float | None]


class Band(NamedTuple):
    x: float
    width: float
    kind: str
    strength: float = 1


class Mark(NamedTuple):
    x: float
    at: int
    text: str
    row: int = 0
    before: bool = False
    """Its text ends at `x`, for want of room after it."""


@dataclass
class Lane:
    title: str
    note: str
    kind: str
    levels: list[tuple[float, str]]
    """Grid lines, each with its label."""
    paths: dict[str, str]
    """By the class that styles it."""
    threshold: float | None = None
    bands: list[Band] = field(default_factory=list)


class DoseRow(NamedTuple):
    drug: str
    total: str
    marks: list[Mark]


class AxisScale(NamedTuple):
    low: float
    high: float

    def x(self, value: float) -> float:
        return round(min(max((value - self.low) / (self.high - self.low), 0), 1) * 100, 2)

    def y(self, value: float) -> float:
        return round(100 - self.x(value), 2)


class TimeChart:
    def __init__(self, detail: OperationDetail, now: int) -> None:
        self._detail = detail
        steps = [(e.occurred_at, e.milestone.step) for e in detail.events if e.milestone]
        times = (
            [at for at, _ in steps] + detail.minutes[:1].tolist() + (detail.minutes[-1:] + MINUTE).tolist()
        )
        self.drawn = bool(times)
        """False before the patient has come to theatre."""
        start, last = min(times, default=now), max(times, default=now)
        last = max(last, *(risk.scores[-1].event_time for risk in detail.risks), start)
        self._last = last if detail.case.ended else max(last, min(now, last + HOUR))
        margin = max(self._last - start, 30 * MINUTE) // 50
        self._time = AxisScale(start - margin, max(self._last, start + 30 * MINUTE) + margin)
        self.ticks = list(self._ticks())
        self.milestones = self._milestones(steps)
        self.lanes = [*map(self._risk, detail.risks), *self._vitals()]
        self.doses = self._doses()

    def _ticks(self) -> Iterator[Mark]:
        low, high = self._time
        every = next((t for t in _TICKS if high - low <= 8 * t), ceil((high - low) / 8 / DAY) * DAY)
        return (Mark(self._time.x(at), at, "") for at in range(ceil(low / every) * every, int(high), every))

    def _milestones(self, steps: Sequence[tuple[int, Step]]) -> list[Mark]:
        """Each name takes the first row where it covers no other."""
        marks: list[Mark] = []
        ends: dict[int, float] = defaultdict(float)
        for at, step in steps:
            x = self._time.x(at)
            left = x - _LABEL_WIDTH if x > 100 - _LABEL_WIDTH else x
            row = next(row for row in range(len(steps)) if ends[row] <= left)
            ends[row] = left + _LABEL_WIDTH
            marks.append(Mark(x, at, display_text.plain(step), row, before=left < x))
        return marks

    def _risk(self, risk: Risk) -> Lane:
        # A moment that was scored again shows its newest score. So does waking, when it was charted late.
        horizon = Timeline.of(self._detail.events).horizon(OUTCOMES[risk.outcome].horizon.phase)
        readings = sorted(
            {min(score.event_time, horizon): score.probability for score in risk.scores}.items()
        )
        del readings[
            : max(sum(at <= self._time.low for at, _ in readings) - 1, 0)
        ]  # one enters from the left
        highest = max([p for _, p in readings if p is not None] + [risk.threshold or 0])
        top = 1 if is_pain(risk.outcome) else next((top for top in _RISK_TOPS if top >= highest * 1.1), 1)
        scale = AxisScale(0, top)
        held_to = readings[-1][0] if is_pain(risk.outcome) else self._last
        line = area = ""
        joined = False
        for (at, probability), (until, _) in pairwise([*readings, (held_to, None)]):
            if probability is not None:
                x, y, end = self._time.x(at), scale.y(probability), self._time.x(until)
                line += f"{'L' if joined else 'M'}{x} {y}H{end}"
                area += f"M{x} 100V{y}H{end}V100Z"
            joined = probability is not None
        attention = risk.explained.attention if risk.explained else ()
        most = max((interval.weight for interval in attention), default=0) or 1
        bands = [self._band(i.start, i.end, "attention", round(i.weight / most, 2)) for i in attention]
        return Lane(
            display_text.outcome(risk.outcome),
            f"alert from {display_text.percent(risk.threshold)}" if risk.threshold else "risk",
            "risk pain" if is_pain(risk.outcome) else "risk surgical",
            [(scale.y(level), f"{level * 100:g}%") for level in (0, top / 2, top)],
            {"area": area, "line": line},
            scale.y(risk.threshold) if risk.threshold else None,
            [*bands, *self._alerted([a for a in self._detail.alerts if a.subject == risk.outcome])],
        )

    def _alerted(self, changes: Sequence[AlertEvent]) -> Iterator[Band]:
        ends = [*(change.event_time for change in changes[1:]), self._last]
        for change, end in zip(changes, ends, strict=False):
            if change.state is not AlertState.CLEARED and end > self._time.low:
                yield self._band(change.event_time, end, f"alerted {change.state.lower()}")

    def _band(self, start: int, end: int, kind: str, strength: float = 1) -> Band:
        x = self._time.x(start)
        return Band(x, round(max(self._time.x(end) - x, 0.3), 2), kind, strength)

    def _vitals(self) -> Iterator[Lane]:
        read = {name for name, values in self._detail.vitals.items() if not np.isnan(values).all()}
        pressures = [name for name in CHANNELS[:6] if name in read]
        rate = [name for name in ("heart_rate", "pulse") if name in read]
        sources = [
            note for note, kind in (("― line", "art"), ("│ cuff", "nibp")) if kind in "".join(pressures)
        ]
        if rate:
            yield self._vital("Heart rate", "per min", "heart", rate, (50, 100), 10)
        if pressures:
            yield self._vital(
                "Blood pressure", f"mmHg {' '.join(sources)}", "pressure", pressures, (60, 140), 20
            )
        if "spo2" in read:
            yield self._vital("SpO₂", "%", "oxygen", ["spo2"], (90, 100), 2)
        for name in sorted(read - set(CHANNELS)):
            yield self._vital(*_EXTRA_CHANNELS.get(name, (name, "")), "other", [name], (), 2)

    def _vital(
        self, title: str, unit: str, kind: str, channels: Sequence[str], usual: tuple[int, ...], grain: int
    ) -> Lane:
        vitals = self._detail.vitals
        values = np.concatenate([usual, *(vitals[name] for name in channels)])
        low = floor(np.nanmin(values) / grain) * grain
        scale = AxisScale(low, max(ceil(np.nanmax(values) / grain) * grain, low + grain))
        paths = {}
        for name in reversed(channels):
            if name == "nibp_sys":
                diastolic = dict(self._readings("nibp_dia"))
                paths["cuff"] = "".join(
                    f"M{self._time.x(at)} {scale.y(value)}V{scale.y(diastolic.get(at, value))}"
                    for at, value in self._readings(name)
                )
            elif not name.startswith("nibp"):
                faint = len(channels) > 1 and name in ("pulse", "art_mean")
                key = "line faint" if faint else "line"
                paths[key] = paths.get(key, "") + _line(self._readings(name), self._time, scale, LINE_GAP)
        levels = [(scale.y(level), f"{level:g}") for level in (scale.low, sum(scale) / 2, scale.high)]
        return Lane(title, unit, f"vital {kind}", levels, paths)

    def _readings(self, channel: str) -> list[tuple[int, float]]:
        values = self._detail.vitals[channel]
        read = ~np.isnan(values)
        return list(
            zip((self._detail.minutes[read] + MINUTE // 2).tolist(), values[read].tolist(), strict=True)
        )

    def _doses(self) -> list[DoseRow]:
        given: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
        for event in self._detail.events:
            if dose := event.dose:
                given[dose.drug, dose.unit].append((event.occurred_at, dose.amount))
            elif fluid := event.fluid:
                given[fluid.kind, "mL"].append((event.occurred_at, fluid.volume_ml))
        return [
            DoseRow(
                display_text.plain(drug),
                _amount(sum(amount for _, amount in doses), unit),
                [Mark(self._time.x(at), at, _amount(amount, unit)) for at, amount in doses],
            )
            for (drug, unit), doses in sorted(given.items(), key=lambda item: item[0][1] == "mL")
        ]


def sparkline(series: ScoreSeries) -> str:
    """A path over the last scores, from 0 to 100%."""
    readings = sorted({point.at: point.probability for point in series.points}.items())
    end = readings[-1][0]
    start = max(min(readings[0][0], end - 30 * MINUTE), end - 2 * HOUR)
    return _line((r for r in readings if r[0] >= start), AxisScale(start, end), AxisScale(0, 1), DAY)


def _line(readings: Iterable[TimedValue], time: AxisScale, scale: AxisScale, gap: int) -> str:
    parts, last = [], None
    for at, value in readings:
        if value is not None:
            point = f"{time.x(at)} {scale.y(value)}"
            # A line of no length still draws its round cap, so a lone reading shows.
            parts.append(f"M{point}h0" if last is None or at - last > gap else f"L{point}")
        last = None if value is None else at
    return "".join(parts)


def _amount(amount: float, unit: str) -> str:
    if unit == "mg" and 0 < amount < 1:
        amount, unit = amount * 1000, "mcg"
    return f"{round(amount, 2):,g} {unit}"
