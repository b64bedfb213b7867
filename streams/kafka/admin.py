"""Creating periop's topics, and looking at them from outside a consumer group."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import TypeVar

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import (
    KafkaError,
    KafkaTimeoutError,
    NoError,
    OutOfOrderSequenceNumber,
    TopicAlreadyExistsError,
    UnknownProducerId,
    for_code,
)

from ...schemas.record import DAY, HOUR, MINUTE
from ..publisher import MAX_RECORD_BYTES
from .cluster import Cluster, Topics
from .hooks.metadata import partitions_of

T = TypeVar("T")

DEFAULT_PARTITIONS = 6

# How aiokafka says that no broker answered, or that a producer has given up on a batch and needs replacing.
_AFTER_AN_OUTAGE = KafkaError, KafkaTimeoutError, OutOfOrderSequenceNumber, UnknownProducerId

_KEPT = {"cleanup.policy": "delete", "retention.ms": 7 * DAY, "segment.ms": DAY}
_COMPACTED = {"cleanup.policy": "compact", "max.compaction.lag.ms": DAY}
# Recovery reads all that compaction has yet to remove, and compaction never touches the open segment.
_STATE = _COMPACTED | {
    "segment.ms": 10 * MINUTE,
    "segment.bytes": 2 * MAX_RECORD_BYTES,
    "delete.retention.ms": HOUR,
    "max.message.bytes": MAX_RECORD_BYTES,
}
_UNUSUAL: dict[str, Mapping[str, object]] = {
    "changelog": _STATE,
    "matching": _STATE,
    "graph": _COMPACTED,
    "pins": {"cleanup.policy": "delete", "retention.ms": -1},
    "audit": _KEPT | {"max.message.bytes": MAX_RECORD_BYTES},
    # A dead letter is larger than the input that it holds.
    "dead_letters": _KEPT | {"retention.ms": 30 * DAY, "max.message.bytes": MAX_RECORD_BYTES},
}
TOPIC_CONFIGS = {field: _UNUSUAL.get(field, _KEPT) for field in Topics.__dataclass_fields__}
"""Each topic's settings. Like the two tables below, it names a topic by its field in `Topics`."""
SINGLE_PARTITION = {"graph", "unmatched", "matching", "pins"}
CHANGELOG_OF = {"changelog": "journal", "matching": "unmatched"}


@asynccontextmanager
async def admin_client(cluster: Cluster) -> AsyncIterator[AIOKafkaAdminClient]:
    """A started admin client, which is closed at the end of the block."""
    admin = AIOKafkaAdminClient(**cluster.client_options())
    try:
        await admin.start()
        yield admin
    finally:
        await admin.close()


@asynccontextmanager
async def reader(cluster: Cluster, group: str | None = None) -> AsyncIterator[AIOKafkaConsumer]:
    """A started consumer that joins no group and commits nothing unless it is told to.

    With `group`, it can see that group's offsets.
    """
    consumer = AIOKafkaConsumer(
        **cluster.client_options(),
        group_id=group,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        fetch_max_wait_ms=50,
    )
    try:
        await consumer.start()
        await asyncio.sleep(0)  # aiokafka's stop raises CancelledError if its tasks have yet to begin
        yield consumer
    finally:
        await consumer.stop()


async def create_topics(cluster: Cluster, partitions: int = DEFAULT_PARTITIONS) -> list[str]:
    """Create those of periop's topics that are missing, with up to three replicas. Returns their names."""
    async with admin_client(cluster) as admin:
        description = await admin.describe_cluster()
        replicas = min(len(description["brokers"]), 3)
        response = await admin.create_topics(_new_topics(cluster, partitions, replicas))
        created = []
        for name, code, *detail in response.topic_errors:
            error = for_code(code)
            if error is NoError:
                created.append(name)
            elif error is not TopicAlreadyExistsError:
                raise error(f"could not create {name}: {detail[0] if detail else ''}")
        async with asyncio.timeout(30):
            while not set(created) <= set(await admin.list_topics()):
                await asyncio.sleep(0.05)
    if created:  # a topic is listed before its leaders take writes, and a producer complains of each refusal
        async with reader(cluster) as consumer:
            new_partitions = await partitions_of(consumer, created)
            await retry_transient(lambda: consumer.end_offsets(new_partitions))
    return created


def _new_topics(cluster: Cluster, partitions: int, replicas: int) -> list[NewTopic]:
    """Every one of periop's topics, as it should be created."""
    # A write needs two copies where one broker can still be lost; with two brokers it could not.
    durability = {"min.insync.replicas": max(replicas - 1, 1), "unclean.leader.election.enable": "false"}
    topics = []
    for field, name in asdict(cluster.topics).items():
        config = {**TOPIC_CONFIGS[field], **durability}
        topics.append(
            NewTopic(
                name,
                num_partitions=1 if field in SINGLE_PARTITION else partitions,
                replication_factor=replicas,
                topic_configs={setting: str(value) for setting, value in config.items()},
            )
        )
    return topics


async def read_to_end(
    cluster: Cluster, topic: str, partitions: Collection[int] | None = None
) -> AsyncIterator[ConsumerRecord]:
    """A topic's records from its start, until the reader has caught up."""
    async with reader(cluster) as consumer:
        if partitions is None:
            partitions = [tp.partition for tp in await partitions_of(consumer, [topic])]
        unread = [TopicPartition(topic, partition) for partition in partitions]
        consumer.assign(unread)
        ends = await retry_transient(lambda: consumer.end_offsets(unread))
        while True:
            unread = [tp for tp in unread if await consumer.position(tp) < ends[tp]]
            if not unread:
                return
            fetched = await consumer.getmany(*unread, timeout_ms=200)
            for tp, records in fetched.items():
                # Compaction may by now have removed a record in favour of one past the end that we knew.
                ends[tp] = max(ends[tp], consumer.last_stable_offset(tp) or 0)
                for record in records:
                    yield record


def is_transient(error: BaseException) -> bool:
    """Whether this is a failure of the cluster's that waiting can cure."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_transient, error.exceptions))
    return isinstance(error, KafkaError) and (error.retriable or type(error) in _AFTER_AN_OUTAGE)


async def retry_transient(ask: Callable[[], Awaitable[T]]) -> T:
    """The cluster's answer to `ask`, which is tried again for as long as its failures are transient."""
    while True:
        try:
            return await ask()
        except KafkaError as error:
            if not is_transient(error):
                raise
            await asyncio.sleep(0.5)
