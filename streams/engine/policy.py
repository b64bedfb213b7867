"""When a run of scores becomes an alert."""

from typing import Annotated

from msgspec import Meta, Struct

from ...schemas.outputs import Outcome
from ...schemas.phases import Phase

Probability = Annotated[float, Meta(gt=0, le=1)]

_PAIN_PHASES = (Phase.INCISION, Phase.CLOSURE, Phase.AWAKE)
_SURGICAL_PHASES = (Phase.BOOKED, Phase.IN_ROOM, *_PAIN_PHASES, Phase.RECOVERY)


class AlertRule(Struct, frozen=True, forbid_unknown_fields=True):
    """One outcome's rule, as written. What is left out takes the default that `AlertPolicy.levels` gives."""

    threshold: Probability | None = None
    escalate_at: Probability | None = None
    clear_below: Probability | None = None
    persistence: Annotated[int, Meta(ge=1)] | None = None
    quiet_s: Annotated[int, Meta(ge=0)] = 900
    phases: tuple[Phase, ...] | None = None


class Levels(Struct, frozen=True):
    """A rule with its defaults filled in."""

    threshold: float
    escalate_at: float
    clear_below: float
    persistence: int
    quiet_s: int
    phases: tuple[Phase, ...]


class AlertPolicy(Struct, frozen=True, forbid_unknown_fields=True):
    outcomes: dict[Outcome, AlertRule] = {}

    def levels(self, outcome: Outcome, bundle_threshold: float) -> Levels:
        rule = self.outcomes.get(outcome, AlertRule())
        threshold = rule.threshold or bundle_threshold
        levels = Levels(
            threshold,
            escalate_at=rule.escalate_at or _times_odds(threshold, 4),
            clear_below=rule.clear_below or _times_odds(threshold, 2 / 3),
            # Surgical risk may be scored only once before the operation, so it cannot wait for another.
            persistence=rule.persistence or (2 if outcome == "pain" else 1),
            quiet_s=rule.quiet_s,
            phases=(_PAIN_PHASES if outcome == "pain" else _SURGICAL_PHASES)
            if rule.phases is None
            else rule.phases,
        )
        if not levels.clear_below <= threshold <= levels.escalate_at:
            raise ValueError(
                f"the alert rule for {outcome} needs clear_below <= threshold <= escalate_at, "
                f"but has {levels.clear_below:g}, {threshold:g} and {levels.escalate_at:g}"
            )
        return levels


def _times_odds(probability: float, ratio: float) -> float:
    return round(ratio * probability / (1 - probability + ratio * probability), 9)
