"""An operation's alerts. Each is raised once, escalated at most once, and cleared once."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from ...schemas.outputs import (
    MONITOR,
    AlertCause,
    AlertEvent,
    AlertState,
    Provenance,
    RiskEvent,
    Trigger,
    event_id,
)
from ...schemas.phases import MONITORED, Phase
from ...schemas.record import SECOND
from .policy import Levels

_ENDINGS = {Phase.CLOSED: AlertCause.OPERATION_CLOSED, Phase.CANCELLED: AlertCause.OPERATION_CANCELLED}


class Moment(NamedTuple):
    """Where an operation stood at one step of one journal entry."""

    operation_id: str
    sequence: int
    at: int
    received_at: int
    phase: Phase
    location: str | None
    silent: bool


class Alert(Struct, array_like=True):
    alert_id: str | None = None
    """Set while it is raised."""
    escalated: bool = False
    high_scores: int = 0
    """In a row, at or above the next level up."""
    low_scores: int = 0
    cleared_at: int | None = None


class AlertBook(Struct, array_like=True):
    alerts: dict[str, Alert] = {}

    def on_score(self, now: Moment, score: RiskEvent, levels: Levels) -> Iterator[AlertEvent]:
        alert = self.alerts.setdefault(score.outcome, Alert())
        risk = score.probability
        if risk is None or now.phase not in levels.phases or now.phase in _ENDINGS:
            # No data never reads as low risk: a raised alert stays raised, unless its grounds were withdrawn.
            alert.high_scores = alert.low_scores = 0
            if risk is None and alert.alert_id and score.trigger is Trigger.CORRECTION and not score.stale:
                yield from self._withdrawn(now, score)
            return
        next_level = levels.escalate_at if alert.alert_id else levels.threshold
        alert.high_scores = alert.high_scores + 1 if risk >= next_level else 0
        alert.low_scores = alert.low_scores + 1 if risk < levels.clear_below else 0
        persists = alert.high_scores >= levels.persistence
        if alert.alert_id is None:
            quiet = alert.cleared_at is not None and now.at < alert.cleared_at + levels.quiet_s * SECOND
            if persists and not quiet:
                yield self._move(
                    now, score.outcome, AlertState.RAISED, AlertCause.RISK_HIGH, score, next_level
                )
        elif score.trigger is Trigger.CORRECTION and risk < levels.threshold:
            yield from self._withdrawn(now, score)
        elif alert.low_scores >= levels.persistence:
            cause, level = AlertCause.RISK_FELL, levels.clear_below
            yield self._move(now, score.outcome, AlertState.CLEARED, cause, score, level)
        elif persists and not alert.escalated:
            yield self._move(
                now, score.outcome, AlertState.ESCALATED, AlertCause.RISK_HIGH, score, next_level
            )

    def on_change(self, now: Moment, rules: Mapping[str, Levels]) -> Iterator[AlertEvent]:
        """The phase, the monitor's silence or the set of bundles has changed."""
        raised = [subject for subject, alert in self.alerts.items() if alert.alert_id]
        for subject in raised:
            if cause := _cause_to_clear(now, subject, rules):
                yield self._move(now, subject, AlertState.CLEARED, cause)
        if now.silent and MONITOR not in raised:
            self.alerts.setdefault(MONITOR, Alert())
            yield self._move(now, MONITOR, AlertState.RAISED, AlertCause.MONITOR_SILENT)

    def _withdrawn(self, now: Moment, score: RiskEvent) -> Iterator[AlertEvent]:
        if now.phase not in _ENDINGS:
            yield self._move(now, score.outcome, AlertState.CLEARED, AlertCause.CORRECTED, score)

    def _move(
        self,
        now: Moment,
        subject: str,
        state: AlertState,
        cause: AlertCause,
        score: RiskEvent | None = None,
        level: float | None = None,
    ) -> AlertEvent:
        alert_id = self.alerts[subject].alert_id or event_id("alert", now.operation_id, subject, now.sequence)
        self.alerts[subject] = (
            Alert(cleared_at=now.at)
            if state is AlertState.CLEARED
            else Alert(alert_id, escalated=state is AlertState.ESCALATED)
        )
        return AlertEvent(
            event_id(alert_id, state, now.sequence),
            alert_id,
            now.operation_id,
            now.sequence,
            now.at,
            subject,
            state,
            cause,
            now.phase,
            data_age_s=max(now.received_at - now.at, 0) / SECOND,
            location=now.location,
            risk_event_id=score.event_id if score else None,
            probability=score.probability if score else None,
            threshold=level,
            bundle=score.bundle if score else None,
            provenance=score.provenance if score else Provenance.UNKNOWN,
        )


def _cause_to_clear(now: Moment, subject: str, rules: Mapping[str, Levels]) -> AlertCause | None:
    if now.phase in _ENDINGS:
        return _ENDINGS[now.phase]
    if subject == MONITOR:
        if now.silent:
            return None
        return AlertCause.MONITOR_RESUMED if now.phase in MONITORED else AlertCause.PHASE_ENDED
    if subject not in rules:
        return AlertCause.NO_LONGER_SCORED
    return None if now.phase in rules[subject].phases else AlertCause.PHASE_ENDED
