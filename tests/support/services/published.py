"""Made-up risks and alerts, put on the topics as a scorer would."""

from msgspec.structs import replace

from periop.schemas import wire
from periop.schemas.outputs import (
    SEQUENCE_STRIDE,
    AlertCause,
    AlertEvent,
    AlertState,
    Provenance,
    RiskEvent,
    Trigger,
    event_id,
)
from periop.schemas.timeline import Phase
from periop.streams.kafka.wall_clock import wall_clock
from periop.streams.publisher import Message

from .workers import publish


def score(offset, probability=0.3, operation="op", outcome="pain", **changes):
    head = event_id(operation, outcome, offset), operation, offset * SEQUENCE_STRIDE, wall_clock(), outcome
    made_by = "digest", "gbdt", Provenance.SIMULATED
    event = RiskEvent(*head, *made_by, Trigger.BIN_CLOSED, Phase.INCISION, probability, location="OR-1")
    return replace(event, **changes)


def alert(offset, state="RAISED", operation="op", name="first", **changes):
    ids = event_id(operation, name, state), event_id(operation, name), operation
    cause = AlertCause.RISK_FELL if state == "CLEARED" else AlertCause.RISK_HIGH
    what = "pain", AlertState(state), cause, Phase.INCISION
    return replace(AlertEvent(*ids, offset * SEQUENCE_STRIDE, wall_clock(), *what, 0, "OR-1"), **changes)


def message(cluster, event):
    return Message(cluster.topics.of(event), event.operation_id.encode(), wire.encode(event, cluster.framing))


def announce(cluster, *events):
    """Events, or raw `Message`s."""
    publish(cluster, [event if isinstance(event, Message) else message(cluster, event) for event in events])
