"""Sending to Kafka, and knowing that it arrived."""

import asyncio
import random
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import NamedTuple

from aiokafka import AIOKafkaProducer
from aiokafka.partitioner import murmur2

from ..schemas import wire
from ..schemas.dead_letters import Headers
from ..schemas.his import HisEvent
from ..schemas.vitals import VitalsSample
from .cluster import Cluster

MAX_RECORD_BYTES = 16 * 2**20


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


_hashed = lru_cache(maxsize=2**16)(murmur2)  # aiokafka's is pure Python


def _partition_for(key: bytes | None, partitions: list[int], available: list[int]) -> int:
    """As Kafka's own producer chooses."""
    if key is None:
        return random.choice(available or partitions)
    return partitions[(int(_hashed(key)) & 0x7FFFFFFF) % len(partitions)]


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
            partitioner=_partition_for,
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
        send = self.producer.send
        receipts = [
            # Some dead letters have neither key nor value, which aiokafka refuses to send.
            await send(topic, value, b"" if key is value is None else key, partition, headers=list(headers))
            for topic, key, value, partition, headers in messages
        ]
        await asyncio.gather(*receipts)
