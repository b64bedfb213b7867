"""The theatre suite as it stands: open operations with their scores and alerts, from events in any order."""

import re
from bisect import insort
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from ...schemas.outcomes import topic_of
from ...schemas.outputs import (
    SEQUENCE_STRIDE,
    AlertCause,
    AlertEvent,
    AlertState,
    Provenance,
    RiskEvent,
    Trigger,
)
from ...schemas.record import HOUR, MINUTE
from ...schemas.timeline import ENDED, MONITORED, Phase
from ...streams.client import Event
from . import display_text

SHOWN_FOR = 12 * HOUR
"""After its newest data, for an operation with no alert that nobody closes."""
OVERDUE_AFTER = 15 * MINUTE
"""A score that follows the monitor is no longer shown as current after this, or after two wider bins."""
LATE_AFTER = 6 * MINUTE
"""More than a bin, because without the archive only scores tell the data's age."""
TREND_OVER = 15 * MINUTE
TREND_ODDS = 1.25
"""A smaller change in the odds is called steady."""
_POINTS = 48

IN_THEATRE = MONITORED | {Phase.AWAKE}


class Trend(StrEnum):
    RISING = "rising"
    FALLING = "falling"
    STEADY = "steady"


class Point(NamedTuple):
    sequence: int
    at: int
    probability: float | None
    bundle: str


@dataclass(slots=True)
class ScoreSeries:
    """One outcome's scores."""

    newest: RiskEvent
    points: list[Point] = field(default_factory=list)
    bin_closed_at: int | None = None
    """None for a bundle that does not follow the monitor."""
    bin_ms: int | None = None
    """The shortest step seen from one closed bin to another."""

    def add(self, score: RiskEvent) -> None:
        point = Point(score.sequence, score.event_time, score.probability, score.bundle)
        if all(point.sequence != held.sequence for held in self.points):
            insort(self.points, point)
            del self.points[:-_POINTS]
        if score.sequence >= self.newest.sequence:
            self.newest = score
        if score.trigger is Trigger.BIN_CLOSED:
            if step := abs(score.event_time - (self.bin_closed_at or score.event_time)):
                self.bin_ms = min(step, self.bin_ms or step)
            self.bin_closed_at = score.event_time

    @property
    def trend(self) -> Trend | None:
        """Against the same bundle's score of a quarter of an hour before, or its first if there is none."""
        *earlier, last = self.points
        known = [
            (p.at, p.probability) for p in earlier if p.probability is not None and p.bundle == last.bundle
        ]
        if last.probability is None or not known:
            return None
        then = next((risk for at, risk in reversed(known) if at <= last.at - TREND_OVER), known[0][1])
        up, down = last.probability * (1 - then), then * (1 - last.probability)
        if up > TREND_ODDS * down:
            return Trend.RISING
        return Trend.FALLING if down > TREND_ODDS * up else Trend.STEADY


@dataclass(slots=True)
class OperationStatus:
    operation_id: str
    phase: Phase = Phase.BOOKED
    location: str | None = None
    procedure: str | None = None
    data_at: int = 0
    """The time of its newest data."""
    placed_by: int = -1
    """The sequence number that the phase and location come from."""
    freed_at: int = -1
    """The journal offset at which the engine let go of it."""
    series: dict[str, ScoreSeries] = field(default_factory=dict)
    changes: dict[str, AlertEvent] = field(default_factory=dict)
    """Each subject's newest."""

    def update(self, event: Event) -> None:
        self.place(event.sequence, event.phase, event.location)
        if isinstance(event, RiskEvent):
            self.series.setdefault(event.outcome, ScoreSeries(event)).add(event)
            if event.trigger is Trigger.CLOSED:
                self.freed_at = max(self.freed_at, event.journal_offset)
            silence = event.trigger is Trigger.SILENCE
        else:
            if event.sequence >= self.changes.get(event.subject, event).sequence:
                self.changes[event.subject] = event
            silence = event.cause is AlertCause.MONITOR_SILENT
        if not silence:  # which is timed by the clock, not by any data
            self.data_at = max(self.data_at, event.event_time)

    def place(self, sequence: int, phase: Phase, location: str | None) -> None:
        if sequence >= self.placed_by:
            self.placed_by, self.phase, self.location = sequence, phase, location or self.location

    @property
    def alerts(self) -> list[AlertEvent]:
        """Those that stand, the gravest first."""
        standing = (event for event in self.changes.values() if event.state is not AlertState.CLEARED)
        return sorted(
            standing, key=lambda e: (e.state is not AlertState.ESCALATED, not is_pain(e.subject), e.subject)
        )

    @property
    def pain(self) -> ScoreSeries | None:
        """The scores for the tile's pain lane."""
        names = sorted(filter(is_pain, self.series), key=display_text.outcome_order)
        return self.series[names[0]] if names else None

    @property
    def surgical(self) -> list[ScoreSeries]:
        """Those with an alert first."""
        alerting = {event.subject for event in self.alerts}
        pain = self.pain
        names = [name for name, series in self.series.items() if series is not pain]
        names.sort(key=lambda n: (n not in alerting, display_text.outcome_order(n)))
        return [self.series[name] for name in names]

    @property
    def simulated(self) -> bool:
        return any(series.newest.provenance is Provenance.SIMULATED for series in self.series.values())

    @property
    def ended(self) -> bool:
        """Whether it is over. A cancelled operation that is rebooked after being freed is not."""
        freed = self.freed_at >= max(self.placed_by // SEQUENCE_STRIDE, 0)
        return freed or self.phase in ENDED

    def data_late(self, now: int) -> bool:
        return self.phase in MONITORED and now - self.data_at > LATE_AFTER

    def overdue(self, series: ScoreSeries, now: int) -> bool:
        """The next score should have come by now, so this one must not pass for current."""
        expected = series.bin_closed_at is not None and self.phase in MONITORED
        return expected and now - series.newest.event_time > max(OVERDUE_AFTER, 2 * (series.bin_ms or 0))


class SuiteStatus:
    def __init__(self) -> None:
        self.cases: dict[str, OperationStatus] = {}

    def case(self, operation_id: str) -> OperationStatus:
        if operation_id not in self.cases:
            self.cases[operation_id] = OperationStatus(operation_id)
        return self.cases[operation_id]

    def update(self, event: Event) -> None:
        self.case(event.operation_id).update(event)

    def open_cases(self, now: int) -> list[OperationStatus]:
        """By location. This also forgets those that have long been quiet."""
        for case in list(self.cases.values()):
            if now - case.data_at > SHOWN_FOR and (case.ended or not case.alerts):
                del self.cases[case.operation_id]
        cases = (case for case in self.cases.values() if not case.ended)
        return sorted(cases, key=lambda case: (natural_order(case.location), case.operation_id))


def is_pain(outcome: str) -> bool:
    """Whether it is shown as pain, on a scale to 100%, and not as a surgical risk."""
    return topic_of(outcome) == "pain_risk"


def natural_order(name: str | None) -> tuple[bool, str]:
    """Theatre 2 before Theatre 10, and no name last."""
    return name is None, re.sub(r"\d+", lambda digits: digits[0].zfill(12), (name or "").casefold())
