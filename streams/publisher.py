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
MAX_SENT_SINGLY = 16
"""Up to this many messages for one partition are sent singly, and more as batches."""

_cached_murmur2 = lru_cache(maxsize=2**16)(murmur2)  # aiokafka's is pure Python


class Message(NamedTuple):
    """A record to send. Unless a partition is given, the key decides it."""

    topic: str
    key: bytes | None
    value: bytes | None
    partition: int | None = None
    headers: Headers = ()


def input_message(cluster: Cluster, record: VitalsSample | HisEvent) -> Message:
    """A sample or HIS event as a message for its input topic.

    It is keyed so that one source's records stay in order.
    """
    if isinstance(record, VitalsSample):
        topic = cluster.topics.vitals
        key = record.operation_id or record.location or record.device_id
    else:
        topic = cluster.topics.his
        key = record.operation_id or record.event_id
    return Message(topic, key.encode() if key else None, wire.encode(record, cluster.framing))


class Publisher:
    """An idempotent producer whose one operation is to deliver messages and wait until Kafka has them."""

    def __init__(self, producer: AIOKafkaProducer) -> None:
        self.producer = producer

    @classmethod
    @asynccontextmanager
    async def open(cls, cluster: Cluster) -> AsyncIterator["Publisher"]:
        """A publisher for the length of the block. It first waits for any schema registry."""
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
        """Send the messages, and return once every in-sync replica has them all. Raises if one is refused."""
        receipts: list[Awaitable[object]] = []
        remaining = iter(messages)
        while chunk := list(islice(remaining, MESSAGES_PER_TURN)):
            if receipts:
                await asyncio.sleep(0)
            groups = await self._by_partition(chunk)
            for (topic, partition), group in groups.items():
                receipts += await self._send(topic, partition, group)
        await asyncio.gather(*receipts)

    async def _by_partition(self, messages: list[Message]) -> dict[tuple[str, int | None], list[Message]]:
        """Group messages by topic and partition. A key goes where Kafka's own producer would put it."""
        topics = {message.topic for message in messages}
        partition_counts = {topic: len(await self.producer.partitions_for(topic)) for topic in topics}
        groups = defaultdict(list)
        for message in messages:
            topic, key, _, partition, _ = message
            if partition is None and key is not None:
                partition = (_cached_murmur2(key) & 0x7FFFFFFF) % partition_counts[topic]
            groups[topic, partition].append(message)
        return groups

    async def _send(self, topic: str, partition: int | None, group: list[Message]) -> list[Awaitable[object]]:
        """Hand one partition's messages to the producer, and return the receipts to wait for.

        Many messages are cheaper as batches of their own. A few share one with other callers'.
        """
        if partition is None or len(group) <= MAX_SENT_SINGLY:
            return await self._send_singly(topic, partition, group)
        return await self._send_batches(topic, partition, group)

    async def _send_singly(
        self, topic: str, partition: int | None, group: list[Message]
    ) -> list[Awaitable[object]]:
        receipts: list[Awaitable[object]] = []
        for _, key, value, _, headers in group:
            if key is None and value is None:  # as in some dead letters, which aiokafka would refuse to send
                key = b""
            receipts.append(await self.producer.send(topic, value, key, partition, None, [*headers]))
        return receipts

    async def _send_batches(
        self, topic: str, partition: int, group: list[Message]
    ) -> list[Awaitable[object]]:
        producer = self.producer
        receipts: list[Awaitable[object]] = []
        batch = producer.create_batch()
        for _, key, value, _, headers in group:
            while not batch.append(timestamp=None, key=key, value=value, headers=[*headers]):
                receipts.append(await producer.send_batch(batch, topic, partition=partition))
                batch = producer.create_batch()
        receipts.append(await producer.send_batch(batch, topic, partition=partition))
        return receipts
