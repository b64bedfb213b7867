"""The cluster's topics as they are now, each with the id that tells it from an earlier topic of its name.

aiokafka stops at version 5 of Kafka's metadata request, and ids came with version 10 (Kafka 2.8).
"""

from base64 import urlsafe_b64encode
from collections.abc import Collection, Iterable
from struct import pack
from typing import Any, NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import NodeNotReadyError, TopicAuthorizationFailedError, for_code
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import (
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
    TaggedFields,
)

_TEXT = CompactString("utf-8")
_NODES = CompactArray(Int32)
_TAGS = ("tags", TaggedFields)
_ID = ("id_high", Int64), ("id_low", Int64)
_BROKER = ("node", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS
_PARTITION = (
    ("error", Int16), ("index", Int32), ("leader", Int32), ("epoch", Int32),
    ("replicas", _NODES), ("in_sync", _NODES), ("offline", _NODES), _TAGS,
)  # fmt: skip
_TOPIC = (
    ("error", Int16), ("name", _TEXT), *_ID, ("internal", Boolean),
    ("partitions", CompactArray(*_PARTITION)), ("operations", Int32), _TAGS,
)  # fmt: skip


class _Response(Response):  # type: ignore[misc]
    """Version 10 of Kafka's metadata response."""

    API_KEY = 3
    API_VERSION = 10
    SCHEMA = Schema(
        ("throttle", Int32), ("brokers", CompactArray(*_BROKER)), ("cluster", _TEXT), ("controller", Int32),
        ("topics", CompactArray(*_TOPIC)), ("operations", Int32), _TAGS,
    )  # fmt: skip


class _Struct(RequestStruct):  # type: ignore[misc]
    """Version 10 of Kafka's metadata request, as it goes on the wire."""

    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = _Response
    FLEXIBLE_VERSION = True
    SCHEMA = Schema(
        ("topics", CompactArray(*_ID, ("name", _TEXT), _TAGS)),
        ("create", Boolean), ("cluster_operations", Boolean), ("topic_operations", Boolean), _TAGS,
    )  # fmt: skip


class _Request(Request[_Struct]):  # type: ignore[misc]
    """A request for these topics' metadata, which creates none that are missing."""

    API_KEY = 3

    def __init__(self, topics: Collection[str]) -> None:
        self._topics: list[Any] = [(0, 0, name, {}) for name in topics]

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class(self._topics, False, False, False, {})


class TopicLayout(NamedTuple):
    """A topic's id, and how it is partitioned and replicated."""

    id: str
    partitions: int
    replicas: int
    in_sync: int
    """The replicas in sync in its worst partition, or 0 if one has no leader."""

    @property
    def identity(self) -> str:
        """The id and the number of partitions, in words. It is what the pins hold for a topic."""
        noun = "partitions" if self.partitions > 1 else "partition"
        return f"topic id {self.id} with {self.partitions} {noun}"


class ClusterLayout(NamedTuple):
    """A broker's answer about some topics: those that it describes, and those that it refuses to."""

    brokers: int
    topics: dict[str, TopicLayout]
    """Those that exist and that this login may see."""
    forbidden: set[str]


async def partitions_of(consumer: AIOKafkaConsumer, topics: Iterable[str]) -> list[TopicPartition]:
    """The partitions that these topics have now, in order. A topic that does not exist has none."""
    metadata = await consumer._client.fetch_all_metadata()
    return [
        TopicPartition(topic, partition)
        for topic in topics
        for partition in sorted(metadata.partitions_for_topic(topic) or ())
    ]


async def layout_of(consumer: AIOKafkaConsumer, topics: Collection[str]) -> ClusterLayout:
    """Ask a broker for these topics' ids, partitions and replicas."""
    client = consumer._client
    node = client.get_random_node()
    if node is None:
        raise NodeNotReadyError
    response = await client.send(node, _Request(topics))
    layout = ClusterLayout(brokers=len(response.brokers), topics={}, forbidden=set())
    for error, name, id_high, id_low, _, partitions, *_ in response.topics:
        if for_code(error) is TopicAuthorizationFailedError:
            layout.forbidden.add(name)
        elif partitions:
            layout.topics[name] = _topic_layout(id_high, id_low, partitions)
    return layout


def _topic_layout(id_high: int, id_low: int, partitions: Collection[tuple[Any, ...]]) -> TopicLayout:
    """One topic of the response, with its id in the base64 that Kafka's own tools print."""
    replica_counts = []
    in_sync_counts = []
    for _, _, leader, _, replicas, in_sync, *_ in partitions:
        replica_counts.append(len(replicas))
        in_sync_counts.append(len(in_sync) if leader >= 0 else 0)
    return TopicLayout(
        id=urlsafe_b64encode(pack(">qq", id_high, id_low)).decode().rstrip("="),
        partitions=len(partitions),
        replicas=min(replica_counts),
        in_sync=min(in_sync_counts),
    )
