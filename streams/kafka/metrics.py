"""What workers tell Prometheus. No label ever holds a patient, an operation or a sender's text."""

from collections.abc import Iterable
from contextlib import suppress

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from ...schemas.dead_letters import DeadLetter
from ...schemas.record import InvalidInput
from ..publisher import Message, Publisher

disable_created_metrics()  # type: ignore[no-untyped-call]

READY = Gauge("periop_ready", "1 unless recovering, stalled, or cut off from Kafka or the archive.", ["role"])
LAG = Gauge("periop_lag_records", "Records in this worker's partitions not yet handled.", ["role", "topic"])
RECORDS = Counter("periop_records", "Records handled, repeats included.", ["role", "topic"])
LAST_RECORD = Gauge(
    "periop_last_record_timestamp_seconds", "Kafka's timestamp on the last record handled.", ["role", "topic"]
)
RECOVERY = Gauge("periop_recovery_seconds", "How long the last recovery of state took.", ["role"])
INPUT_TO_RISK = Histogram(
    "periop_input_to_risk_seconds",
    "From an input's own time until Kafka has the risk event that it caused.",
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1_800),
)
OPEN_OPERATIONS = Gauge("periop_open_operations", "Operations whose state this worker holds.")
UNMATCHED = Gauge(
    "periop_unmatched_samples", "Samples held until an operation is found for them.", ["reason"]
)
REJECTS = Counter("periop_rejects", "Dead letters written.", ["reason"])
UNUSED = Counter("periop_unused_inputs", "Journalled inputs that no score used.", ["reason"])
ALERTS = Counter("periop_alerts", "Alert events published.", ["subject", "state"])


class MeteredPublisher(Publisher):
    """A publisher that counts the dead letters of every stage as it sends them."""

    async def deliver(self, messages: Iterable[Message]) -> None:
        await super().deliver(map(_counted, messages))


def _counted(message: Message) -> Message:
    """The same message, counted under its reason if it is a dead letter."""
    if message.headers:
        with suppress(InvalidInput):  # the headers are not a dead letter's
            REJECTS.labels(DeadLetter.read(None, None, message.headers, 0).reason).inc()
    return message
