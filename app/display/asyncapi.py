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
    """A topic that others may read or write."""

    action: str
    """What periop does with it: send or receive."""
    kind: type[Record] | None
    """None for dead letters, which hold the input's own bytes."""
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
    """The whole document for one installation, ready to be written as JSON."""
    protocol = "kafka-secure" if cluster.tls or cluster.login else "kafka"
    channels = {}
    operations = {}
    for role, channel in _CHANNELS.items():
        channels[role] = _channel(channel, topic=getattr(cluster.topics, role))
        operations[f"{channel.action}_{role}"] = {
            "action": channel.action,
            "channel": {"$ref": f"#/channels/{role}"},
        }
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
        "components": {"schemas": {kind.__name__: _schema(kind) for kind in kinds}},
    }


def _channel(channel: _Channel, topic: str) -> AsyncApiNode:
    """A topic's entry under `channels`, with its one kind of message."""
    name = (channel.kind or DeadLetter).__name__
    bindings = {"kafka": {"key": {"type": "string", "description": channel.key}, "bindingVersion": "0.5.0"}}
    return {
        "address": topic,
        "description": channel.description,
        "messages": {name: {"name": name, **_message(channel.kind), "bindings": bindings}},
    }


def _schema(kind: type[Record]) -> AsyncApiNode:
    """A record's current Avro contract, as an entry under `components`."""
    return {
        "schemaFormat": "application/vnd.apache.avro+json;version=1.9.0",
        "schema": json.loads(current_file(kind).read_text()),
    }


def _message(kind: type[Record] | None) -> AsyncApiNode:
    """The title and payload of a message that holds this record or, for None, a dead letter."""
    if kind:
        return {
            "title": f"{kind.__name__}, version {CONTRACTS[kind]}",
            "payload": {"$ref": f"#/components/schemas/{kind.__name__}"},
        }
    blank = DeadLetter(
        topic="", partition=0, source_offset=0, failed_at=0, reason="", message="", key=None, value=None
    )
    names = (name for name, _ in blank.headers())
    return {
        "title": "The input's bytes, with the cause in Kafka Connect's error headers",
        "contentType": "application/octet-stream",
        "headers": {"type": "object", "properties": {name: {"type": "string"} for name in names}},
        "payload": {"type": "string", "format": "binary"},
    }
