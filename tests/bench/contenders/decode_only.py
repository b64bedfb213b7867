"""The limit: fetch and decode, and nothing else. With `fastavro` as its argument, one message at a time."""

import sys

import uvloop

from periop.schemas import wire
from periop.schemas.columns import decode_columns
from periop.schemas.vitals import VitalsSample
from periop.streams.kafka.admin import reader
from periop.streams.kafka.hooks.fetching import install_fast_fetching
from periop.streams.kafka.hooks.metadata import partitions_of

from . import job


async def main():
    install_fast_fetching()
    cluster = job.cluster()
    async with reader(cluster) as consumer:
        consumer.assign(partitions := await partitions_of(consumer, [cluster.topics.vitals]))
        left = sum((await consumer.end_offsets(partitions)).values())
        while left:
            for records in (await consumer.getmany(timeout_ms=1000)).values():
                left -= len(records)
                if sys.argv[1:] == ["fastavro"]:
                    for record in records:
                        wire.decode_fields(record.value)
                else:
                    assert decode_columns([record.value for record in records], VitalsSample, cluster.framing)


with job.measured():
    uvloop.run(main())
