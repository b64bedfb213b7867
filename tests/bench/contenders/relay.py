"""Two hops through Kafka and no work: every sample to the journal, and those marked to the pain topic."""

import asyncio

import uvloop

from periop.streams.kafka.admin import reader
from periop.streams.kafka.hooks.metadata import partitions_of
from periop.streams.publisher import Message, Publisher

from . import job


async def hop(cluster, publisher, source, target, *, marked_only):
    async with reader(cluster) as consumer:
        consumer.assign(await partitions_of(consumer, [source]))
        while True:
            batches = (await consumer.getmany(timeout_ms=250)).values()
            await publisher.deliver(
                Message(target, record.key, record.value, headers=record.headers)
                for records in batches
                for record in records
                if record.headers or not marked_only
            )


async def main():
    cluster = job.cluster()
    names = cluster.topics
    async with Publisher.open(cluster) as publisher:
        await asyncio.gather(
            hop(cluster, publisher, names.vitals, names.journal, marked_only=False),
            hop(cluster, publisher, names.journal, names.pain_risk, marked_only=True),
        )


uvloop.run(main())
