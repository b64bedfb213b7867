"""Sending to Kafka, and knowing that it arrived."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from aiokafka import AIOKafkaProducer
from aiokafka.partitioner import murmur2

from ..schemas import wire
from ..schemas.dead_letters import Headers
from ..schemas.his import HisEvent
from ..schemas.vitals import VitalsSample
from .kafka.cluster import Cluster

MAX_RECORD_BYTES = 16 * 2**20
MESSAGES_PER_TURN = 5_000
FEW = 16

_hashed = lru_cache(maxsize=2**16)(murmur2)  # aiokafka's is pure Python


class Message(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes | None
    partition: int | None = None
    headers: Headers = ()


def input_message(cluster: Cluster, record: VitalsSample | HisEvent) -> Message:
    """Keyed so that one source's records stay in order."""
    if isinstance(record, VitalsSample):
        topic, key = cluster.topics.vitals, record.operation_id or record.location or record.device_id
    else:
        topic, key = cluster.topics.his, record.operation_id or record.event_id
    return Message(topic, key.encode() if key else None, wire.encode(record, cluster.framing))


class Publisher:
    def __init__(self, producer: AIOKafkaProducer) -> None:
        self.producer = producer

    @classmethod
    @asynccontextmanager
    async def open(cls, cluster: Cluster) -> AsyncIterator["Publisher"]:
        await cluster.framing.ready()
        producer = AIOKafkaProducer(
            **cluster.client_options(),
            enable_idempotence=True,
            max_batch_size=500_000,
            max_request_size=MAX_RECORD_BYTES,
        )
        try:
            await producer.start()
            yield cls(producer)
        finally:
            await producer.stop()

    async def deliver(self, messages: Iterable[Message]) -> None:
        """Returns once every in-sync replica has every message; raises if one was refused."""
        receipts, rest = list[Awaitable[object]](), iter(messages)
        while some := list(islice(rest, MESSAGES_PER_TURN)):
            if receipts:
                await asyncio.sleep(0)
            for (topic, partition), group in (await self._by_partition(some)).items():
                receipts += await self._send(topic, partition, group)
        await asyncio.gather(*receipts)

    async def _by_partition(self, messages: list[Message]) -> dict[tuple[str, int | None], list[Message]]:
        """A key goes where Kafka's own producer would put it."""
        counts = {t: len(await self.producer.partitions_for(t)) for t in {m.topic for m in messages}}
        groups = defaultdict(list)
        for message in messages:
            topic, key, _, partition, _ = message
            if partition is None and key is not None:
                partition = (_hashed(key) & 0x7FFFFFFF) % counts[topic]
            groups[topic, partition].append(message)
        return groups

    async def _send(self, topic: str, partition: int | None, group: list[Message]) -> list[Awaitable[object]]:
        """Many messages are cheaper as batches of their own. A few share one with other callers'."""
        producer = self.producer
        if partition is None or len(group) <= FEW:
            return [
                # Some dead letters have neither key nor value, which aiokafka refuses to send.
                await producer.send(
                    topic, value, b"" if key is value is None else key, partition, None, [*headers]
                )
                for _, key, value, _, headers in group
            ]
        receipts, batch = [], producer.create_batch()
        for _, key, value, _, headers in group:
            while not batch.append(timestamp=None, key=key, value=value, headers=[*headers]):
                receipts.append(await producer.send_batch(batch, topic, partition=partition))
                batch = producer.create_batch()
        return [*receipts, await producer.send_batch(batch, topic, partition=partition)]
