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
    """A sender's text must reach the terminal as one line, with no control codes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain(symbol: str) -> str:
    return symbol.replace("_", " ").capitalize()


def outcome(name: str) -> str:
    return OUTCOMES[name].title if name in OUTCOMES else name


def outcome_order(name: str) -> int:
    return [*OUTCOMES, name].index(name)


def phase(value: Phase) -> str:
    return "In recovery" if value is Phase.RECOVERY else plain(value)


def reason(value: NoScore | None) -> str:
    return _REASONS.get(value or NoScore.UNKNOWN, "reason unknown")


def factor(name: str) -> str:
    """An input's name, such as `lab:albumin` or `classes=thoracic`."""
    fact, _, level = name.partition("=")
    kind, _, bare = fact.rpartition(":")
    text = _FACTORS.get(bare) or plain(bare) + (" dose" if kind == "dose" else "")
    return f"{text}: {level.replace('_', ' ')}" if level else text


def contribution(part: Contribution) -> str:
    """What the model saw of a factor."""
    if part.value is None:
        return "not known"
    yes_or_no = part.factor.startswith(("has:", "emergency")) or "=" in part.factor
    return {"0": "no", "1": "yes"}.get(part.value, part.value) if yes_or_no else part.value


def percent(probability: float) -> str:
    """Never 0% or 100%: no model is that sure."""
    if probability < 0.001:
        return "<0.1%"
    if probability > 0.99:
        return ">99%"
    return f"{probability:.1%}" if probability < 0.0995 else f"{probability:.0%}"


def duration(ms: int) -> str:
    for unit, name in ((DAY, "d"), (HOUR, "h"), (MINUTE, "min")):
        if ms >= (unit if unit == MINUTE else 2 * unit):
            return f"{ms // unit} {name}"
    return f"{max(ms, 0) // SECOND} s"


def alert(event: AlertEvent) -> str:
    if event.state is AlertState.CLEARED:
        subject = "Monitor" if event.subject == MONITOR else outcome(event.subject)
        return f"{subject}: cleared, {plain(event.cause).lower()}"
    if event.cause is AlertCause.MONITOR_SILENT:
        return "Monitor silent"
    return f"{outcome(event.subject)}: {'escalated' if event.state is AlertState.ESCALATED else 'high risk'}"
