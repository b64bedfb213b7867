"""The pins as Kafka holds them, for workers that have no archive or cannot reach it.

The first record for a name stands, so of two workers that start together with different keys only one runs.
"""

from aiokafka import TopicPartition

from ...schemas.record import InvalidInput
from ...storage.pins import Pins, key_pin, refuse_changes
from ..kafka.admin import CHANGELOG_OF, read_to_end, reader
from ..kafka.cluster import Cluster
from ..kafka.hooks.metadata import ClusterLayout
from ..publisher import Message, Publisher


def present_pins(cluster: Cluster, layout: ClusterLayout, key: bytes | None) -> Pins:
    """The key, and the topics whose offsets are kept outside them."""
    names = {field: getattr(cluster.topics, field) for field in (*CHANGELOG_OF.values(), "graph")}
    topics = {
        f"{field} topic": layout.topics[name].identity
        for field, name in names.items()
        if name in layout.topics
    }
    return {**topics, **(key_pin(key) if key else {})}


async def check_pins(cluster: Cluster, present: Pins) -> Pins:
    """Returns what is pinned, unless anything has changed."""
    pinned: dict[str, str] = {}
    async for record in read_to_end(cluster, cluster.topics.pins):
        pinned.setdefault(record.key.decode(), record.value.decode())
    refuse_changes(pinned, present, f"the state in {cluster.prefix}.*")
    if not pinned:
        await _refuse_orphaned_state(cluster)
    return pinned


async def pin(cluster: Cluster, present: Pins) -> Pins:
    pinned = await check_pins(cluster, present)
    if new := present.keys() - pinned.keys():
        async with Publisher.open(cluster) as publisher:
            await publisher.deliver(
                Message(cluster.topics.pins, n.encode(), present[n].encode(), 0) for n in new
            )
        pinned = await check_pins(cluster, present)
    return pinned


async def _refuse_orphaned_state(cluster: Cluster) -> None:
    names = cluster.topics
    async with reader(cluster) as consumer:
        state, journal = (TopicPartition(topic, 0) for topic in (names.changelog, names.journal))
        ends = await consumer.end_offsets([state, journal])
    if ends[state] > 1 and not ends[journal]:  # its first record is only the stamp
        raise InvalidInput(
            "topic-changed", f"{names.changelog} holds the state of a journal that is gone: delete it too"
        )
