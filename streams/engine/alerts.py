"""An operation's alerts. Each is raised once, escalated at most once, and cleared once."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from ...schemas.outputs import (
    MONITOR,
    AlertCause,
    AlertEvent,
    AlertState,
    NoScore,
    Provenance,
    RiskEvent,
    Trigger,
    event_id,
)
from ...schemas.record import MINUTE, SECOND
from ...schemas.timeline import MONITORED, Phase
from .policy import Levels

_ENDINGS = {Phase.CLOSED: AlertCause.OPERATION_CLOSED, Phase.CANCELLED: AlertCause.OPERATION_CANCELLED}
_TOO_LITTLE = (NoScore.TOO_FEW_FACTS, NoScore.TOO_FEW_VITALS)


class Moment(NamedTuple):
    """Where an operation stood at one step of one journal entry."""

    operation_id: str
    sequence: int
    at: int
    """Event time, where `received_at` is the entry's wall-clock time."""
    received_at: int
    phase: Phase
    location: str | None
    silent: bool


class Alert(Struct, array_like=True):
    """Whether one subject's alert is raised, and the run of scores that may move it next."""

    alert_id: str | None = None
    """Set while it is raised."""
    escalated: bool = False
    high_scores: int = 0
    """In a row, at or above the next level up."""
    low_scores: int = 0
    """In a row, below the level that clears it."""
    fell_at: int | None = None
    """When it last cleared because the risk fell. No other end starts a quiet period."""
    counted_minute: int | None = None
    bundle: str | None = None
    provenance: Provenance = Provenance.UNKNOWN

    def count(self, score: RiskEvent, high: bool, low: bool) -> None:
        """Extend or end the runs of high and of low scores.

        A run is one bundle's scores of different minutes: a burst of charting must not make one.
        """
        if score.bundle != self.bundle:
            self.high_scores = self.low_scores = 0
        minute = score.event_time // MINUTE
        increase = 0 if minute == self.counted_minute else 1
        self.high_scores = max(self.high_scores + increase, 1) if high else 0
        self.low_scores = max(self.low_scores + increase, 1) if low else 0
        self.counted_minute = minute
        self.bundle = score.bundle
        self.provenance = score.provenance

    def quiet(self, at: int, levels: Levels) -> bool:
        """Whether the risk fell too recently for the alert to be raised again."""
        # Measured both ways, because event time can step back. If a mistyped time far ahead cleared the
        # alert, waiting for that time to come would silence it for the rest of the operation.
        return self.fell_at is not None and abs(at - self.fell_at) < levels.quiet_s * SECOND


class AlertBook(Struct, array_like=True):
    """One operation's alerts, by subject: an outcome, or `MONITOR` for the technical alert."""

    alerts: dict[str, Alert] = {}

    def on_score(self, now: Moment, score: RiskEvent, levels: Levels) -> Iterator[AlertEvent]:
        """Count a live score, and raise, escalate or clear its outcome's alert if that is now due."""
        alert = self.alerts.setdefault(score.outcome, Alert())
        risk = score.probability
        applies = now.phase in levels.phases
        next_level = levels.escalate_at if alert.alert_id else levels.threshold
        if risk is None or not applies:
            alert.count(score, high=False, low=False)
        else:
            premature = now.phase is Phase.BOOKED and not levels.wait_for.isdisjoint(score.missing)
            alert.count(score, high=risk >= next_level and not premature, low=risk < levels.clear_below)
        persists = alert.high_scores >= levels.persistence
        # No data never reads as low risk, so a score with no probability ends an alert only when the data
        # that raised it has been taken back.
        groundless = (score.reason in _TOO_LITTLE) if risk is None else (risk < levels.threshold)

        def move(state: AlertState, cause: AlertCause, level: float | None = None) -> AlertEvent:
            return self._move(now, score.outcome, state, cause, score, level)

        if alert.alert_id is None:
            if persists and not alert.quiet(now.at, levels):
                yield move(AlertState.RAISED, AlertCause.RISK_HIGH, next_level)
        elif applies and groundless and score.trigger is Trigger.CORRECTION:
            yield move(AlertState.CLEARED, AlertCause.CORRECTED)
        elif alert.low_scores >= levels.persistence:
            yield move(AlertState.CLEARED, AlertCause.RISK_FELL, levels.clear_below)
        elif persists and not alert.escalated:
            yield move(AlertState.ESCALATED, AlertCause.RISK_HIGH, next_level)

    def on_change(self, now: Moment, rules: Mapping[str, Levels]) -> Iterator[AlertEvent]:
        """Clear the alerts that no longer apply, and raise the technical one if the monitor is silent.

        Call it when the phase, the monitor's silence or the set of bundles has changed.
        """
        raised = [subject for subject, alert in self.alerts.items() if alert.alert_id]
        for subject in raised:
            cause = _cause_to_clear(now, subject, rules)
            if cause:
                yield self._move(now, subject, AlertState.CLEARED, cause)
        if now.silent and MONITOR not in raised:
            self.alerts.setdefault(MONITOR, Alert())
            yield self._move(now, MONITOR, AlertState.RAISED, AlertCause.MONITOR_SILENT)

    def _move(
        self,
        now: Moment,
        subject: str,
        state: AlertState,
        cause: AlertCause,
        score: RiskEvent | None = None,
        level: float | None = None,
    ) -> AlertEvent:
        """Put the subject's alert in a new state, and return the event that says so."""
        alert = self.alerts[subject]
        alert_id = alert.alert_id or event_id("alert", now.operation_id, subject, now.sequence)
        alert.alert_id = None if state is AlertState.CLEARED else alert_id
        alert.escalated = state is AlertState.ESCALATED
        alert.fell_at = now.at if cause is AlertCause.RISK_FELL else None
        alert.high_scores = alert.low_scores = 0
        return AlertEvent(
            event_id=event_id(alert_id, state, now.sequence),
            alert_id=alert_id,
            operation_id=now.operation_id,
            sequence=now.sequence,
            event_time=now.at,
            subject=subject,
            state=state,
            cause=cause,
            phase=now.phase,
            data_age_s=max(now.received_at - now.at, 0) / SECOND,
            location=now.location,
            risk_event_id=score.event_id if score else None,
            probability=score.probability if score else None,
            threshold=level,
            bundle=alert.bundle,
            provenance=alert.provenance,
        )


def _cause_to_clear(now: Moment, subject: str, rules: Mapping[str, Levels]) -> AlertCause | None:
    """Why a raised alert no longer applies, or None if it still does."""
    if now.phase in _ENDINGS:
        return _ENDINGS[now.phase]
    if subject == MONITOR:
        if now.silent:
            return None
        return AlertCause.MONITOR_RESUMED if now.phase in MONITORED else AlertCause.PHASE_ENDED
    if subject not in rules:
        return AlertCause.NO_LONGER_SCORED
    return None if now.phase in rules[subject].phases else AlertCause.PHASE_ENDED
