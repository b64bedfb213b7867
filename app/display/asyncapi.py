"""The public topics as an AsyncAPI 3 document, from the Avro contracts and the cluster's topic names."""

import json
from importlib.metadata import version
from typing import Any, NamedTuple

from ...schemas.avsc import CONTRACTS, current_file
from ...schemas.dead_letters import DeadLetter
from ...schemas.his import HisEvent
from ...schemas.outputs import AlertEvent, RiskEvent
from ...schemas.record import Record
from ...schemas.vitals import VitalsSample
from ...streams.kafka.cluster import Cluster
from .display_text import NOTICE

AsyncApiNode = dict[str, Any]

_FRAMING = (
    "Values are Avro. By default each has Avro's single-object header: C3 01, then the schema's CRC-64-AVRO "
    "fingerprint. With a schema registry, each has Confluent's header instead. Delivery is at least once: a "
    "repeated event has the same event_id and content."
)
_BY_OPERATION = "The operation's id."


class _Channel(NamedTuple):
    action: str
    """What periop does."""
    kind: type[Record] | None
    key: str
    description: str


_CHANNELS = {
    "vitals": _Channel(
        "receive",
        VitalsSample,
        "The operation, location or device.",
        "Monitor samples, in order for each key.",
    ),
    "his": _Channel("receive", HisEvent, _BY_OPERATION, "Facts from the hospital information system."),
    "pain_risk": _Channel("send", RiskEvent, _BY_OPERATION, "The risk of pain on waking."),
    "surgical_risk": _Channel("send", RiskEvent, _BY_OPERATION, "The risks of death and of an ICU stay."),
    "alerts": _Channel(
        "send", AlertEvent, _BY_OPERATION, "Alerts, as each is raised, escalated and cleared."
    ),
    "dead_letters": _Channel("send", None, "The input's own.", "Refused inputs. They may hold patient ids."),
}
"""By field of `Topics`. The other topics are periop's own, and no contract."""


def document(cluster: Cluster) -> AsyncApiNode:
    protocol = "kafka-secure" if cluster.tls or cluster.login else "kafka"
    channels, operations = {}, {}
    for role, (action, kind, key, description) in _CHANNELS.items():
        name = kind.__name__ if kind else DeadLetter.__name__
        bindings = {"kafka": {"key": {"type": "string", "description": key}, "bindingVersion": "0.5.0"}}
        channels[role] = {
            "address": getattr(cluster.topics, role),
            "description": description,
            "messages": {name: {"name": name, **_message(kind), "bindings": bindings}},
        }
        operations[f"{action}_{role}"] = {"action": action, "channel": {"$ref": f"#/channels/{role}"}}
    kinds = dict.fromkeys(channel.kind for channel in _CHANNELS.values() if channel.kind)
    return {
        "asyncapi": "3.0.0",
        "id": "urn:periop",
        "info": {
            "title": "periop",
            "version": version("periop"),
            "description": f"Pain and surgical risk for operating theatres. {NOTICE}\n\n{_FRAMING}",
        },
        "defaultContentType": "application/vnd.apache.avro",
        "servers": {
            f"broker{number}": {"host": host, "protocol": protocol}
            for number, host in enumerate(cluster.broker.split(","), 1)
        },
        "channels": channels,
        "operations": operations,
        "components": {
            "schemas": {
                kind.__name__: {
                    "schemaFormat": "application/vnd.apache.avro+json;version=1.9.0",
                    "schema": json.loads(current_file(kind).read_text()),
                }
                for kind in kinds
            }
        },
    }


def _message(kind: type[Record] | None) -> AsyncApiNode:
    if kind:
        return {
            "title": f"{kind.__name__}, version {CONTRACTS[kind]}",
            "payload": {"$ref": f"#/components/schemas/{kind.__name__}"},
        }
    names = (name for name, _ in DeadLetter("", 0, 0, 0, "", "", None, None).headers())
    return {
        "title": "The input's bytes, with the cause in Kafka Connect's error headers",
        "contentType": "application/octet-stream",
        "headers": {"type": "object", "properties": {name: {"type": "string"} for name in names}},
        "payload": {"type": "string", "format": "binary"},
    }
