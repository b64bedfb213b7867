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
    upstream = dict(takewhile(lambda role: role[0] != "scorer", cluster.topics.read_by().items()))

    def due(at: int, names: Iterable[str]) -> list[str]:
        return [name for name in names if engine.clock_due_at(engine.operations[name]) <= at]

    async with AsyncExitStack() as stack:
        readers = {
            role: await stack.enter_async_context(reader(cluster, cluster.group(role))) for role in upstream
        }
        for part in cycle(range(_PARTS)):  # a look at every operation at once would hold up scores
            await asyncio.sleep(LOOK_EVERY_S / _PARTS)
            if not due(at := now(), islice(engine.operations, part, None, _PARTS)):
                continue
            for role, consumer in readers.items():
                await _committed_all_so_far(consumer, upstream[role])
            ends = await _ends(consumer, [cluster.topics.journal])
            while not (scorer.ready and all(ends[tp] <= done for tp, done in scorer.positions.items())):
                await asyncio.sleep(_RETRY_S)
            await publisher.deliver(
                [
                    Message(cluster.topics.journal, n.encode(), internal.encode(JournalEntry(n, at)))
                    for n in due(at, engine.operations)
                ]
            )


async def _ends(consumer: AIOKafkaConsumer, topics: Collection[str]) -> dict[TopicPartition, int]:
    async def ask() -> dict[TopicPartition, int]:
        return dict(await consumer.end_offsets(await partitions_of(consumer, topics)))

    return await retry_transient(ask)


async def _committed_all_so_far(consumer: AIOKafkaConsumer, topics: Collection[str]) -> None:
    for tp, end in (await _ends(consumer, topics)).items():
        while (await retry_transient(partial(consumer.committed, tp)) or 0) < end:
            await asyncio.sleep(_RETRY_S)
