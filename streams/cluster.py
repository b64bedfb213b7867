"""Where the Kafka cluster is, how to log in to it, and what periop's topics are called."""

from dataclasses import dataclass, field
from typing import Any

from ..schemas.outputs import AlertEvent, GraphNode, Output, RiskEvent
from ..schemas.wire import SINGLE_OBJECT, Framing


@dataclass(frozen=True)
class Topics:
    vitals: str
    his: str
    journal: str
    changelog: str
    pain_risk: str
    surgical_risk: str
    alerts: str
    audit: str
    """Notices, setups, bundles and shadow scores: archived, but not for consumers."""
    graph: str
    """One partition, so that an offset is a version."""
    unmatched: str
    """Checked inputs that name no operation, on their way to one. One partition."""
    matching: str
    """The matcher's checkpoints. One partition, compacted."""
    pins: str
    """What must never change under the stored state: the journal's identity, the key's fingerprint."""
    dead_letters: str

    @classmethod
    def named(cls, prefix: str = "periop", **names: str) -> "Topics":
        defaults = {name: f"{prefix}.{name.replace('_', '-')}" for name in cls.__dataclass_fields__}
        return cls(**defaults | names)

    def read_by(self) -> dict[str, tuple[str, ...]]:
        """What each stage consumes, in the order that records flow."""
        outputs = self.pain_risk, self.surgical_risk, self.alerts, self.audit, self.graph, self.dead_letters
        return {
            "sequencer": (self.vitals, self.his),
            "matcher": (self.unmatched,),
            "scorer": (self.journal,),
            "sink": (self.journal, *outputs),
        }

    def of(self, event: Output) -> str:
        if isinstance(event, RiskEvent) and not event.shadow:
            return self.pain_risk if event.outcome == "pain" else self.surgical_risk
        if isinstance(event, GraphNode):
            return self.graph
        return self.alerts if isinstance(event, AlertEvent) else self.audit


@dataclass(frozen=True)
class Cluster:
    broker: str
    """host:port, or several with commas between."""
    prefix: str = "periop"
    """Of topics and consumer groups."""
    topic_names: dict[str, str] = field(default_factory=dict)
    framing: Framing = SINGLE_OBJECT
    """For inputs, risks and alerts. Internal topics and the archive are always single-object."""

    @property
    def topics(self) -> Topics:
        return Topics.named(self.prefix, **self.topic_names)

    def group(self, role: str) -> str:
        return f"{self.prefix}.{role}"

    def client_options(self) -> dict[str, Any]:
        """Keyword arguments for every aiokafka client."""
        return {"bootstrap_servers": self.broker.split(","), "client_id": "periop"}
