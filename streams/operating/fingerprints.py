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
    """The pins as they would be made now: for the key, and the topics whose offsets are kept outside them."""
    names = {field: getattr(cluster.topics, field) for field in (*CHANGELOG_OF.values(), "graph")}
    topics = {
        f"{field} topic": layout.topics[name].identity
        for field, name in names.items()
        if name in layout.topics
    }
    return {**topics, **(key_pin(key) if key else {})}


async def check_pins(cluster: Cluster, present: Pins) -> Pins:
    """The pins that Kafka holds. Raises if any of `present` differs from them."""
    pinned: dict[str, str] = {}
    async for record in read_to_end(cluster, cluster.topics.pins):
        pinned.setdefault(record.key.decode(), record.value.decode())
    refuse_changes(pinned, present, f"the state in {cluster.prefix}.*")
    if not pinned:
        await _refuse_orphaned_state(cluster)
    return pinned


async def pin(cluster: Cluster, present: Pins) -> Pins:
    """Write those of `present` that Kafka lacks, and return all that it then holds. Raises on a change."""
    pinned = await check_pins(cluster, present)
    unpinned = present.keys() - pinned.keys()
    if unpinned:
        async with Publisher.open(cluster) as publisher:
            await publisher.deliver(
                Message(cluster.topics.pins, name.encode(), present[name].encode(), partition=0)
                for name in unpinned
            )
        pinned = await check_pins(cluster, present)
    return pinned


async def _refuse_orphaned_state(cluster: Cluster) -> None:
    """Raise if the changelog holds state while the journal is empty, judging by partition 0 of each."""
    names = cluster.topics
    async with reader(cluster) as consumer:
        changelog = TopicPartition(names.changelog, 0)
        journal = TopicPartition(names.journal, 0)
        ends = await consumer.end_offsets([changelog, journal])
    holds_state = ends[changelog] > 1  # its first record is only the stamp
    if holds_state and not ends[journal]:
        raise InvalidInput(
            "topic-changed", f"{names.changelog} holds the state of a journal that is gone: delete it too"
        )
