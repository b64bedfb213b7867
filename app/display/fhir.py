"""A score as a FHIR R4 RiskAssessment."""

from typing import Any

from ...schemas.outputs import Provenance, RiskEvent, Trigger
from ...schemas.record import as_datetime
from ...schemas.timeline import Phase
from . import display_text

FhirNode = dict[str, Any]

_TEST_DATA = {
    "system": "http://terminology.hl7.org/CodeSystem/v3-ActReason",
    "code": "HTEST",
    "display": "test health data",
}
_STATUSES = {Trigger.CLOSED: "final", Trigger.CORRECTION: "corrected"}


def risk_assessment(score: RiskEvent) -> FhirNode:
    """The score as a resource, ready to be written as JSON. Without a probability it has no prediction."""
    meta: FhirNode = {"tag": [_coding("provenance", score.provenance.lower())]}
    if score.provenance is Provenance.SIMULATED:
        meta["security"] = [_TEST_DATA]
    operation = {"system": "urn:periop:operation", "value": score.operation_id}
    outcome = {"coding": [_coding("outcome", score.outcome)], "text": display_text.outcome(score.outcome)}
    notes = [{"text": f"{display_text.NOTICE} The model was trained on {score.provenance.lower()} data."}]
    status = "cancelled" if score.phase is Phase.CANCELLED else _STATUSES.get(score.trigger, "preliminary")
    resource: FhirNode = {
        "resourceType": "RiskAssessment",
        "id": score.event_id,
        "meta": meta,
        "identifier": [{"system": "urn:periop:event", "value": score.event_id}],
        "status": status,
        "code": outcome,
        "method": {"coding": [_coding("method", score.method), _coding("bundle", score.bundle)]},
        # No event names a patient. The receiver finds them through the operation's id.
        "subject": {"type": "Patient", "display": f"The patient of operation {score.operation_id}"},
        "encounter": {"type": "Encounter", "identifier": operation},
        "occurrenceDateTime": as_datetime(score.event_time).isoformat(timespec="milliseconds"),
        "note": notes,
    }
    if score.probability is None:  # validators refuse a prediction without a number, under rule ras-2
        reason = display_text.reason(score.reason)
        notes.insert(0, {"text": f"No score: {reason}. This does not mean low risk."})
        return resource
    # R4 defines this decimal as a percentage.
    prediction: FhirNode = {"outcome": outcome, "probabilityDecimal": round(score.probability * 100, 4)}
    factors = [
        f"{display_text.factor(part.factor)} {display_text.contribution(part)} ({part.log_odds:+.2f})"
        for part in score.factors
    ]
    if factors:
        prediction["rationale"] = f"Leading factors, in log-odds: {'; '.join(factors)}."
    return resource | {"prediction": [prediction]}


def _coding(system: str, code: str) -> FhirNode:
    """A FHIR Coding in one of periop's own code systems."""
    return {"system": f"urn:periop:{system}", "code": code}
