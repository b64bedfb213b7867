"""When a run of scores becomes an alert."""

from typing import Annotated

from msgspec import Meta, Struct

from ...schemas.outcomes import OUTCOMES, OutcomeName
from ...schemas.record import InvalidInput
from ...schemas.timeline import OPEN, Phase

Probability = Annotated[float, Meta(gt=0, le=1)]

ESCALATE_ODDS = 4
CLEAR_ODDS = 2 / 3
"""Default levels scale the threshold's odds, so that they suit a threshold of 3% as well as one of 60%."""


class AlertRule(Struct, frozen=True, forbid_unknown_fields=True):
    """One outcome's rule, as written. What is left out takes the default that `AlertPolicy.levels` gives."""

    threshold: Probability | None = None
    escalate_at: Probability | None = None
    clear_below: Probability | None = None
    persistence: Annotated[int, Meta(ge=1)] | None = None
    quiet_s: Annotated[int, Meta(ge=0)] | None = None
    phases: tuple[str, ...] | None = None
    """Their names, in either case."""
    wait_for: tuple[str, ...] = ("asa",)
    """Inputs without which a booking raises nothing: until the assessment, its score rests on little."""

    def __post_init__(self) -> None:
        for name in self.phases or ():
            if name.upper() not in OPEN:
                raise ValueError(f"{name!r} is not one of the phases {', '.join(OPEN).lower()}")


class Levels(Struct, frozen=True):
    """A rule with its defaults filled in."""

    threshold: float
    escalate_at: float
    clear_below: float
    persistence: int
    """How many scores in a row must pass a level before the alert moves."""
    quiet_s: int
    """How long after the risk has fallen the alert cannot be raised again."""
    phases: tuple[Phase, ...]
    """Those in which the alert applies."""
    wait_for: frozenset[str]


class AlertPolicy(Struct, frozen=True, forbid_unknown_fields=True):
    """A site's alert rules. An outcome that has none takes the defaults."""

    outcomes: dict[OutcomeName, AlertRule] = {}

    def levels(self, outcome: OutcomeName, bundle_threshold: float) -> Levels:
        """The outcome's rule, with defaults from the outcome and from its bundle's threshold."""
        rule = self.outcomes.get(outcome, AlertRule())
        threshold = rule.threshold or bundle_threshold
        defaults = OUTCOMES[outcome].alerts
        phases = defaults.phases
        if rule.phases is not None:
            phases = tuple(Phase(name.upper()) for name in rule.phases)
        levels = Levels(
            threshold=threshold,
            escalate_at=rule.escalate_at or max(_times_odds(threshold, ESCALATE_ODDS), threshold),
            clear_below=rule.clear_below or min(_times_odds(threshold, CLEAR_ODDS), threshold),
            persistence=rule.persistence or defaults.persistence,
            quiet_s=defaults.quiet_s if rule.quiet_s is None else rule.quiet_s,
            phases=phases,
            wait_for=frozenset(rule.wait_for),
        )
        if not levels.clear_below <= threshold <= levels.escalate_at:
            raise InvalidInput(
                "bad-setting",
                f"the alert rule for {outcome} needs clear_below <= threshold <= escalate_at, "
                f"but has {levels.clear_below:g}, {threshold:g} and {levels.escalate_at:g}",
            )
        return levels


def _times_odds(probability: float, ratio: float) -> float:
    """The probability whose odds are `ratio` times this one's."""
    return round(ratio * probability / (1 - probability + ratio * probability), 9)
