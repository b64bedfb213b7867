"""The outcomes that periop predicts. `OUTCOMES` has all that differs from one to another.

Until follow-up is complete an operation has no label: not even a negative one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from .his import HisEvent
from .record import DAY, MINUTE, NEVER
from .timeline import OPEN, Phase, Timeline
from .vitals import PAPER_CHANNELS

RiskTopic = Literal["pain_risk", "surgical_risk"]
"""Names both a field of `Topics` and a table of the archive."""


class LabelRule(Struct, frozen=True, forbid_unknown_fields=True):
    """What is settable about the outcomes. A bundle's is `msgspec.convert(manifest.label, LabelRule)`."""

    pain_score: Annotated[float, Meta(gt=0, le=10)] = 4
    pain_within_min: Annotated[int, Meta(gt=0)] = 30
    icu_over_hours: Annotated[float, Meta(ge=0)] = 0


class History(NamedTuple):
    """What a label is worked out from. The events are standing ones, in the order that they happened."""

    timeline: Timeline
    began_at: int
    own: Sequence[HisEvent]
    since: Sequence[HisEvent]
    """From the operation's start on, the events of all the patient's operations."""
    rule: LabelRule


class Horizon(NamedTuple):
    """The phase at which scoring stops, because what follows would give the outcome away."""

    phase: Phase
    title: str


class AlertDefaults(NamedTuple):
    """An outcome's alert settings, for whatever a policy leaves out."""

    persistence: int
    quiet_s: int
    phases: tuple[Phase, ...]


class NamedInputs(NamedTuple):
    """The variables that a paper chose. A name may hold `*`."""

    facts: tuple[str, ...]
    channels: tuple[str, ...]


WAKING = Horizon(Phase.AWAKE, "waking")
LEAVING_THEATRE = Horizon(Phase.RECOVERY, "the end of the operation")

AT_ONCE = AlertDefaults(persistence=1, quiet_s=0, phases=OPEN)
"""For a risk that may be scored only when a fact changes: a score that was held back, for persistence or for
quiet, might have no successor for days."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One thing that periop predicts: how it is labelled, when its scoring stops and where scores go."""

    name: str
    title: str
    definition: Callable[[LabelRule], str]
    """Exactly what counts, in words."""
    label: Callable[[History], bool | None]
    """Whether it happened, or None while that is unknown."""
    topic: RiskTopic
    horizon: Horizon
    alerts: AlertDefaults
    follow_up_ms: int = 0
    """How long it takes to know that it did not happen, where that is fixed."""
    inputs: NamedInputs | None = None
    """What to train on by default, which must include a monitor. None takes whatever the archive has."""
    mortality: bool = False
    """Published scores of the risk of death can be compared with it."""


_THIRTY_DAYS = 30 * DAY
_DOSEFORMER_FACTS = (
    "sex", "age_years", "height_cm", "weight_kg", "bmi", "asa", "emergency", "classes", "team", "anaesthesia",
    "position", "approach", "incision_grade", "magnitude", "has:*",
)  # fmt: skip


def _died(event: HisEvent) -> bool:
    """Whether the event tells of a death, by itself or as the end of the hospital stay."""
    return bool(event.death or (event.discharge and not event.discharge.alive))


def _pain(history: History) -> bool | None:
    """Whether a pain score soon after waking reached the rule's level.

    A negative label needs at least one score in that window, and the window or the operation to be over.
    """
    woke_at = history.timeline.horizon(WAKING.phase)
    if woke_at == NEVER:
        return None
    end = woke_at + history.rule.pain_within_min * MINUTE
    scores = [event.pain.score for event in history.own if event.pain and woke_at <= event.occurred_at <= end]
    if scores and max(scores) >= history.rule.pain_score:
        return True
    over = history.timeline.phase is Phase.CLOSED or history.own[-1].occurred_at >= end
    return False if scores and over else None


def _death_30d(history: History) -> bool | None:
    """Whether the patient died within 30 days of the start. Unknown until they die or are seen after that."""
    end = history.began_at + _THIRTY_DAYS
    death = next(filter(_died, history.since), None)
    if death:
        return death.occurred_at <= end
    later = (event for event in history.since if event.occurred_at >= end)
    survived = any(event.follow_up or event.discharge or event.milestone or event.pain for event in later)
    return False if survived else None


def _in_hospital_death(history: History) -> bool | None:
    """Whether this hospital stay ended in death. A death in a later stay does not count."""
    own = [event for event in history.own if event.occurred_at >= history.began_at]
    events = own if any(event.discharge for event in own) else history.since
    discharge = next((event for event in events if event.discharge), None)
    left_at = discharge.occurred_at if discharge else NEVER
    death = next((event.death for event in events if event.death and event.occurred_at <= left_at), None)
    if death and death.in_hospital is not None:
        return death.in_hospital
    if discharge is None:
        return None
    return death is not None or _died(discharge)


def _icu_stay(history: History) -> bool | None:
    """Whether the hours of intensive care add up to more than the rule's. Unknown until some are charted."""
    hours = [event.icu_stay.hours for event in history.own if event.icu_stay]
    return sum(hours) > history.rule.icu_over_hours if hours else None


def _pain_definition(rule: LabelRule) -> str:
    return f"Pain of {rule.pain_score:g} or more within {rule.pain_within_min} minutes of waking"


def _icu_stay_definition(rule: LabelRule) -> str:
    if rule.icu_over_hours:
        return f"Intensive care for over {rule.icu_over_hours:g} hours"
    return "Intensive care"


_ROWS = (
    Outcome(
        name="pain",
        title="Pain on waking",
        definition=_pain_definition,
        label=_pain,
        topic="pain_risk",
        horizon=WAKING,
        alerts=AlertDefaults(persistence=2, quiet_s=900, phases=(Phase.INCISION, Phase.CLOSURE, Phase.AWAKE)),
        inputs=NamedInputs(_DOSEFORMER_FACTS, (*PAPER_CHANNELS, "dose:*")),
    ),
    Outcome(
        name="death-30d",
        title="30-day death",
        definition=lambda _: "Death within 30 days",
        label=_death_30d,
        topic="surgical_risk",
        horizon=LEAVING_THEATRE,
        alerts=AT_ONCE,
        follow_up_ms=_THIRTY_DAYS,
        mortality=True,
    ),
    Outcome(
        name="in-hospital-death",
        title="Death in hospital",
        definition=lambda _: "Death in hospital",
        label=_in_hospital_death,
        topic="surgical_risk",
        horizon=LEAVING_THEATRE,
        alerts=AT_ONCE,
        mortality=True,
    ),
    Outcome(
        name="icu-stay",
        title="ICU stay",
        definition=_icu_stay_definition,
        label=_icu_stay,
        topic="surgical_risk",
        horizon=LEAVING_THEATRE,
        alerts=AT_ONCE,
    ),
)
OUTCOMES = {outcome.name: outcome for outcome in _ROWS}
"""By name, in the order that they are shown."""

if TYPE_CHECKING:
    OutcomeName = str
else:
    OutcomeName = Literal[*OUTCOMES]  # so that settings, manifests and flags refuse any other name


def topic_of(name: str) -> RiskTopic:
    """Where an outcome's live scores go. One that only a later periop knows counts as a surgical risk."""
    return OUTCOMES[name].topic if name in OUTCOMES else "surgical_risk"
