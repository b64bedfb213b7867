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
"""How long after its newest data an operation is shown, if it has no alert and nobody closes it."""
OVERDUE_AFTER = 15 * MINUTE
"""A score that follows the monitor is no longer shown as current after this, or after two wider bins."""
LATE_AFTER = 6 * MINUTE
"""Older data is marked as late. It is over a bin, because without the archive only scores tell the age."""
TREND_OVER = 15 * MINUTE
TREND_ODDS = 1.25
"""A smaller change in the odds is called steady."""
_KEPT_POINTS = 48

IN_THEATRE = MONITORED | {Phase.AWAKE}


class Trend(StrEnum):
    """Which way a risk has moved lately. The values name the board's icons."""

    RISING = "rising"
    FALLING = "falling"
    STEADY = "steady"


class Point(NamedTuple):
    """What is kept of a past score, for the trend and the sparkline."""

    sequence: int
    at: int
    probability: float | None
    bundle: str


@dataclass(slots=True)
class ScoreSeries:
    """One operation's recent scores for one outcome, in the order that they were made."""

    newest: RiskEvent
    points: list[Point] = field(default_factory=list)
    bin_closed_at: int | None = None
    """None for a bundle that does not follow the monitor."""
    bin_ms: int | None = None
    """The shortest step seen from one closed bin to another."""

    def add(self, score: RiskEvent) -> None:
        """Take in a score, which may be a repeat or out of order."""
        point = Point(score.sequence, score.event_time, score.probability, score.bundle)
        if all(point.sequence != held.sequence for held in self.points):
            insort(self.points, point)
            del self.points[:-_KEPT_POINTS]
        if score.sequence >= self.newest.sequence:
            self.newest = score
        if score.trigger is Trigger.BIN_CLOSED:
            step = abs(score.event_time - (self.bin_closed_at or score.event_time))
            if step:
                self.bin_ms = min(step, self.bin_ms or step)
            self.bin_closed_at = score.event_time

    @property
    def trend(self) -> Trend | None:
        """Which way the odds have moved, or None without two probabilities to compare.

        The newest is set against the same bundle's score of a quarter of an hour before, or its first if
        there is none.
        """
        *earlier, last = self.points
        comparable = [
            (point.at, point.probability)
            for point in earlier
            if point.probability is not None and point.bundle == last.bundle
        ]
        if last.probability is None or not comparable:
            return None
        old_enough = (probability for at, probability in reversed(comparable) if at <= last.at - TREND_OVER)
        baseline = next(old_enough, comparable[0][1])
        # The two odds are cross-multiplied, so that a probability of 1 divides nothing by zero.
        odds_now = last.probability * (1 - baseline)
        odds_then = baseline * (1 - last.probability)
        if odds_now > TREND_ODDS * odds_then:
            return Trend.RISING
        if odds_then > TREND_ODDS * odds_now:
            return Trend.FALLING
        return Trend.STEADY


@dataclass(slots=True)
class OperationStatus:
    """How one operation stands: where it is, its scores and its alerts."""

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
    """By outcome."""
    newest_alerts: dict[str, AlertEvent] = field(default_factory=dict)
    """Each subject's newest alert event, even if that cleared it."""

    def update(self, event: Event) -> None:
        """Take in one of its scores or alerts, which may be a repeat or out of order."""
        self.place(event.sequence, event.phase, event.location)
        if isinstance(event, RiskEvent):
            self.series.setdefault(event.outcome, ScoreSeries(event)).add(event)
            if event.trigger is Trigger.CLOSED:
                self.freed_at = max(self.freed_at, event.journal_offset)
            silence = event.trigger is Trigger.SILENCE
        else:
            if event.sequence >= self.newest_alerts.get(event.subject, event).sequence:
                self.newest_alerts[event.subject] = event
            silence = event.cause is AlertCause.MONITOR_SILENT
        if not silence:  # which is timed by the clock, not by any data
            self.data_at = max(self.data_at, event.event_time)

    def place(self, sequence: int, phase: Phase, location: str | None) -> None:
        """Set the phase and location, unless those held come from a later sequence number."""
        if sequence >= self.placed_by:
            self.placed_by = sequence
            self.phase = phase
            self.location = location or self.location

    @property
    def alerts(self) -> list[AlertEvent]:
        """The alerts that stand, the gravest first."""
        standing = (event for event in self.newest_alerts.values() if event.state is not AlertState.CLEARED)
        return sorted(standing, key=_gravest_first)

    @property
    def pain(self) -> ScoreSeries | None:
        """The scores for the tile's pain lane."""
        names = sorted(filter(is_pain, self.series), key=display_text.outcome_order)
        return self.series[names[0]] if names else None

    @property
    def surgical(self) -> list[ScoreSeries]:
        """The scores for every outcome but the one in the pain lane. Those with an alert come first."""
        alerting = {event.subject for event in self.alerts}
        pain = self.pain
        names = [name for name, series in self.series.items() if series is not pain]
        names.sort(key=lambda name: (name not in alerting, display_text.outcome_order(name)))
        return [self.series[name] for name in names]

    @property
    def simulated(self) -> bool:
        """Whether any outcome's newest score is from a model that was trained on simulated data."""
        return any(series.newest.provenance is Provenance.SIMULATED for series in self.series.values())

    @property
    def ended(self) -> bool:
        """Whether it is over. A cancelled operation that is rebooked after being freed is not."""
        freed = self.freed_at >= max(self.placed_by // SEQUENCE_STRIDE, 0)
        return freed or self.phase in ENDED

    def data_late(self, now: int) -> bool:
        """Whether the patient should be on a monitor, but no data has come for longer than `LATE_AFTER`."""
        return self.phase in MONITORED and now - self.data_at > LATE_AFTER

    def overdue(self, series: ScoreSeries, now: int) -> bool:
        """Whether the next score should have come by now, so that the newest must not pass for current."""
        expected = series.bin_closed_at is not None and self.phase in MONITORED
        return expected and now - series.newest.event_time > max(OVERDUE_AFTER, 2 * (series.bin_ms or 0))


class SuiteStatus:
    """How every recent operation stands, by its id."""

    def __init__(self) -> None:
        self.cases: dict[str, OperationStatus] = {}

    def status_of(self, operation_id: str) -> OperationStatus:
        """The operation's status. One that is new to the suite is added, as booked."""
        if operation_id not in self.cases:
            self.cases[operation_id] = OperationStatus(operation_id)
        return self.cases[operation_id]

    def update(self, event: Event) -> None:
        """Take in a score or an alert of any operation."""
        self.status_of(event.operation_id).update(event)

    def open_operations(self, now: int) -> list[OperationStatus]:
        """The operations that are not over, by location. This also forgets those long quiet."""
        for status in list(self.cases.values()):
            long_quiet = now - status.data_at > SHOWN_FOR
            if long_quiet and (status.ended or not status.alerts):
                del self.cases[status.operation_id]
        still_open = (status for status in self.cases.values() if not status.ended)
        return sorted(still_open, key=lambda status: (natural_order(status.location), status.operation_id))


def _gravest_first(alert: AlertEvent) -> tuple[bool, bool, str]:
    """The sort key that puts escalated alerts first, and then those for pain."""
    return alert.state is not AlertState.ESCALATED, not is_pain(alert.subject), alert.subject


def is_pain(outcome: str) -> bool:
    """Whether the outcome is shown as pain, on a scale to 100%, and not as a surgical risk."""
    return topic_of(outcome) == "pain_risk"


def natural_order(name: str | None) -> tuple[bool, str]:
    """The sort key that puts Theatre 2 before Theatre 10, and no name last."""
    return name is None, re.sub(r"\d+", lambda digits: digits[0].zfill(12), (name or "").casefold())
