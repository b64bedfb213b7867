"""Creating periop's topics, and looking at them from outside a consumer group."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import TypeVar

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import KafkaError, KafkaTimeoutError, NoError, TopicAlreadyExistsError, for_code

from ..schemas.record import DAY, HOUR
from .cluster import Cluster
from .publisher import MAX_RECORD_BYTES

T = TypeVar("T")

DEFAULT_PARTITIONS = 6

_KEPT = {"cleanup.policy": "delete", "retention.ms": 7 * DAY}
TOPIC_CONFIGS: dict[str, dict[str, object]] = {
    "changelog": {"cleanup.policy": "compact", "segment.ms": HOUR, "max.message.bytes": MAX_RECORD_BYTES},
    "graph": {"cleanup.policy": "compact", "segment.ms": DAY},
    "audit": _KEPT | {"max.message.bytes": MAX_RECORD_BYTES},
    # A dead letter is larger than the input that it holds.
    "dead_letters": _KEPT | {"retention.ms": 30 * DAY, "max.message.bytes": MAX_RECORD_BYTES},
}
"""By field of `Topics`. Any other topic keeps its records for a week."""
SINGLE_PARTITION = {"graph", "unmatched"}


@asynccontextmanager
async def admin_client(cluster: Cluster) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(**cluster.client_options())
    try:
        await admin.start()
        yield admin
    finally:
        await admin.close()


@asynccontextmanager
async def reader(cluster: Cluster, group: str | None = None) -> AsyncIterator[AIOKafkaConsumer]:
    """A consumer that joins no group and commits nothing. With `group`, it can see that group's offsets."""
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
        yield consumer
    finally:
        await consumer.stop()


async def create_topics(cluster: Cluster, partitions: int = DEFAULT_PARTITIONS) -> list[str]:
    """Create those that are missing, with up to three replicas. Returns their names."""
    names = asdict(cluster.topics)
    async with admin_client(cluster) as admin:
        replicas = min(len((await admin.describe_cluster())["brokers"]), 3)
        wanted = []
        for role, name in names.items():
            config = TOPIC_CONFIGS.get(role, _KEPT) | {"min.insync.replicas": min(replicas, 2)}
            wanted.append(
                NewTopic(
                    name,
                    1 if role in SINGLE_PARTITION else partitions,
                    replicas,
                    topic_configs={k: str(v) for k, v in config.items()},
                )
            )
        created = []
        for name, code, *detail in (await admin.create_topics(wanted)).topic_errors:
            error = for_code(code)
            if error is NoError:
                created.append(name)
            elif error is not TopicAlreadyExistsError:
                raise error(f"could not create {name}: {detail[0] if detail else ''}")
        async with asyncio.timeout(30):
            while not set(created) <= set(await admin.list_topics()):
                await asyncio.sleep(0.05)
    return created


async def partitions_of(consumer: AIOKafkaConsumer, topics: Iterable[str]) -> list[TopicPartition]:
    """None for a topic that does not exist."""
    metadata = await consumer._client.fetch_all_metadata()
    return [TopicPartition(t, p) for t in topics for p in sorted(metadata.partitions_for_topic(t) or ())]


async def lag(consumer: AIOKafkaConsumer, topics: Iterable[str]) -> int:
    """How many records of these topics the reader's group has yet to commit."""
    partitions = await partitions_of(consumer, topics)
    ends = await consumer.end_offsets(partitions)
    return sum([ends[tp] - (await consumer.committed(tp) or 0) for tp in partitions])


async def patiently(ask: Callable[[], Awaitable[T]]) -> T:
    """Ask the cluster again for as long as its failures are ones that pass."""
    while True:
        try:
            return await ask()
        except KafkaError as error:
            if not (error.retriable or isinstance(error, KafkaTimeoutError) or type(error) is KafkaError):
                raise
            await asyncio.sleep(0.5)
