"""How events read to a person, the same in the terminal, on the board and in FHIR."""

from ...schemas.outcomes import OUTCOMES
from ...schemas.outputs import MONITOR, AlertCause, AlertEvent, AlertState, Contribution, NoScore
from ...schemas.record import DAY, HOUR, MINUTE, SECOND
from ...schemas.timeline import Phase

NOTICE = "Research software, not a medical device. It recommends no dose."

_FACTORS = {
    "age_years": "Age", "asa": "ASA", "bmi": "BMI", "classes": "Class", "elapsed_min": "Minutes in theatre",
    "height_cm": "Height, cm", "weight_kg": "Weight, kg", "spo2": "SpO₂", "inr": "INR", "rcri": "RCRI",
    "art_sys": "Arterial systolic", "art_dia": "Arterial diastolic", "art_mean": "Arterial mean",
    "nibp_sys": "Cuff systolic", "nibp_dia": "Cuff diastolic", "nibp_mean": "Cuff mean", "copd": "COPD",
    "egfr": "eGFR",
}  # fmt: skip
_REASONS = {
    NoScore.TOO_FEW_FACTS: "too few facts",
    NoScore.TOO_FEW_VITALS: "too few vitals",
    NoScore.STALE_VITALS: "vitals are stale",
    NoScore.MONITOR_SILENT: "monitor silent",
    NoScore.CANCELLED: "cancelled",
}


def printable(text: str) -> str:
    """The text with its control codes escaped, so that what a sender wrote reaches a terminal as one line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def plain(symbol: str) -> str:
    """A symbol as words: `OUT_OF_ROOM` gives "Out of room"."""
    return symbol.replace("_", " ").capitalize()


def outcome(name: str) -> str:
    """An outcome's title, or its bare name if this version of periop does not know it."""
    return OUTCOMES[name].title if name in OUTCOMES else name


def outcome_order(name: str) -> int:
    """The sort key that puts outcomes in the order of `OUTCOMES`, and unknown ones last."""
    return [*OUTCOMES, name].index(name)


def phase(value: Phase) -> str:
    """A phase as the board names it."""
    return "In recovery" if value is Phase.RECOVERY else plain(value)


def reason(value: NoScore | None) -> str:
    """Why an event has no probability, in words that can follow "No score"."""
    return _REASONS.get(value or NoScore.UNKNOWN, "reason unknown")


def factor(name: str) -> str:
    """The label for a model's input, from a name such as `lab:albumin` or `classes=thoracic`."""
    fact, _, level = name.partition("=")
    kind, _, bare = fact.rpartition(":")
    text = _FACTORS.get(bare)
    if text is None:
        text = f"{plain(bare)} dose" if kind == "dose" else plain(bare)
    return f"{text}: {level.replace('_', ' ')}" if level else text


def contribution(part: Contribution) -> str:
    """The value that the model saw for a factor, as yes or no where the factor is a flag."""
    if part.value is None:
        return "not known"
    yes_or_no = part.factor.startswith(("has:", "emergency")) or "=" in part.factor
    return {"0": "no", "1": "yes"}.get(part.value, part.value) if yes_or_no else part.value


def percent(probability: float) -> str:
    """A probability as a percentage, with a decimal below 10%. Never 0% or 100%: no model is that sure."""
    if probability < 0.001:
        return "<0.1%"
    if probability > 0.99:
        return ">99%"
    return f"{probability:.1%}" if probability < 0.0995 else f"{probability:.0%}"


def duration(ms: int) -> str:
    """A length of time in one unit, rounded down. Hours and days are used only from two up."""
    if ms >= 2 * DAY:
        return f"{ms // DAY} d"
    if ms >= 2 * HOUR:
        return f"{ms // HOUR} h"
    if ms >= MINUTE:
        return f"{ms // MINUTE} min"
    return f"{max(ms, 0) // SECOND} s"


def alert(event: AlertEvent) -> str:
    """An alert's subject and state, such as "Pain on waking: high risk"."""
    if event.state is AlertState.CLEARED:
        subject = "Monitor" if event.subject == MONITOR else outcome(event.subject)
        return f"{subject}: cleared, {plain(event.cause).lower()}"
    if event.cause is AlertCause.MONITOR_SILENT:
        return "Monitor silent"
    state = "escalated" if event.state is AlertState.ESCALATED else "high risk"
    return f"{outcome(event.subject)}: {state}"
