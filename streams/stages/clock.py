"""The only way that wall-clock time reaches a score: a journal entry saying that nothing more had come.

That is only true once everything sent before then has been journalled and scored, so a backlog or a stopped
sequencer never looks like a silent monitor or an abandoned operation.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable
from contextlib import AsyncExitStack
from functools import partial
from itertools import cycle, islice, takewhile

from aiokafka import AIOKafkaConsumer, TopicPartition

from ...schemas import internal
from ...schemas.journal import JournalEntry
from ..engine import Engine
from ..kafka.admin import reader, retry_transient
from ..kafka.agent import Agent
from ..kafka.cluster import Cluster
from ..kafka.hooks.metadata import partitions_of
from ..publisher import Message, Publisher

LOOK_EVERY_S = 1.0
_PARTS = 10
_RETRY_S = 0.1


async def keep_time(
    cluster: Cluster,
    publisher: Publisher,
    scorer: Agent,
    engine: Engine,
    now: Callable[[], int],
) -> None:
    """Write a clock entry for each of the engine's operations that falls due, until cancelled.

    Each entry waits until the sequencer, the matcher and then this scorer have dealt with all that came
    before its time.
    """
    topics_by_role = cluster.topics.read_by()
    upstream_roles = list(takewhile(lambda role: role != "scorer", topics_by_role))
    journal = cluster.topics.journal

    def due(at: int, operation_ids: Iterable[str]) -> list[str]:
        return [
            operation_id
            for operation_id in operation_ids
            if engine.clock_due_at(engine.operations[operation_id]) <= at
        ]

    async with AsyncExitStack() as stack:
        readers = {
            role: await stack.enter_async_context(reader(cluster, cluster.group(role)))
            for role in upstream_roles
        }
        for part in cycle(range(_PARTS)):  # a look at every operation at once would hold up scores
            await asyncio.sleep(LOOK_EVERY_S / _PARTS)
            at = now()
            if not due(at, islice(engine.operations, part, None, _PARTS)):
                continue
            for role, consumer in readers.items():
                await _wait_until_committed(consumer, topics_by_role[role])
            journal_ends = await _end_offsets(consumer, [journal])
            await _wait_until_scored(scorer, journal_ends)
            clock_entries = [
                Message(journal, operation_id.encode(), internal.encode(JournalEntry(operation_id, at)))
                for operation_id in due(at, engine.operations)
            ]
            await publisher.deliver(clock_entries)


async def _end_offsets(consumer: AIOKafkaConsumer, topics: Collection[str]) -> dict[TopicPartition, int]:
    """Where each partition of these topics ends now. It waits out an outage."""

    async def ask() -> dict[TopicPartition, int]:
        partitions = await partitions_of(consumer, topics)
        return dict(await consumer.end_offsets(partitions))

    return await retry_transient(ask)


async def _wait_until_committed(consumer: AIOKafkaConsumer, topics: Collection[str]) -> None:
    """Wait until the consumer's group has committed all that these topics hold now."""
    ends = await _end_offsets(consumer, topics)
    for tp, end in ends.items():
        while (await retry_transient(partial(consumer.committed, tp)) or 0) < end:
            await asyncio.sleep(_RETRY_S)


async def _wait_until_scored(scorer: Agent, ends: dict[TopicPartition, int]) -> None:
    """Wait until the scorer is ready, and has reached these offsets in every partition that it has."""
    while not (scorer.ready and all(ends[tp] <= position for tp, position in scorer.positions.items())):
        await asyncio.sleep(_RETRY_S)
