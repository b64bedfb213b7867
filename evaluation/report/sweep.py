"""One operation's scores, put through the engine's alert logic at many thresholds."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...models.model import Identity
from ...schemas.outputs import AlertState, RiskEvent
from ...schemas.record import MINUTE
from ...streams.engine import AlertPolicy, AlertRule
from ...streams.engine.alerts import AlertBook, Moment
from ...streams.engine.policy import Levels

THRESHOLDS = (
    *(step / scale for scale in (10_000, 1_000) for step in (10, 15, 20, 25, 30, 40, 50, 60, 70, 80, 90)),
    *(step / 1_000 for step in range(100, 1_000, 25)),
)


class AlertStep(NamedTuple):
    """One thing that the alert logic hears of an operation: a score, or a change."""

    now: Moment
    clock: int
    """The latest time that the operation had spoken of, which is when anyone would have been told."""
    score: RiskEvent | None
    """None for a change of phase or of the monitor's silence."""


class Swept(NamedTuple):
    """One operation's count of alerts and lead time, for each of a bundle's `sweep_levels`."""

    alerts: NDArray[np.uint16]
    lead_min: NDArray[np.float32]
    """From the first alert to the moment of the last score. NaN without an alert."""


def sweep_levels(bundle: Identity, policy: AlertPolicy) -> list[Levels]:
    """The alert levels to try: the policy as written, and then at each of `THRESHOLDS`.

    The levels for escalating and clearing follow each threshold.
    """
    rule = policy.outcomes.get(bundle.outcome, AlertRule())
    loose = msgspec.structs.replace(rule, threshold=None, escalate_at=None, clear_below=None)
    moved = (AlertPolicy({bundle.outcome: loose}).levels(bundle.outcome, at) for at in THRESHOLDS)
    return [policy.levels(bundle.outcome, bundle.threshold), *moved]


def sweep(steps: Sequence[AlertStep], outcome: str, every: Sequence[Levels]) -> Swept:
    """Replay one operation's steps at each of the levels, and count the alerts raised for `outcome`."""
    swept = Swept(np.zeros(len(every), np.uint16), np.full(len(every), np.nan, np.float32))
    risks = [
        (score.probability, score.event_time)
        for _, _, score in steps
        if score and score.probability is not None
    ]
    highest = max((risk for risk, _ in risks), default=0)
    for index, levels in enumerate(every):
        if highest < levels.threshold:
            continue
        book = AlertBook()
        rules = {outcome: levels}
        raised = [
            clock
            for now, clock, score in steps
            for alert in (book.on_score(now, score, levels) if score else book.on_change(now, rules))
            if alert.state is AlertState.RAISED and alert.subject == outcome
        ]
        if raised:
            _, last_score_at = risks[-1]
            swept.alerts[index] = len(raised)
            swept.lead_min[index] = max(last_score_at - raised[0], 0) / MINUTE
    return swept
