"""Recordings as one stream."""

import asyncio

import pytest

from periop.feeds.simulator import Suite
from periop.feeds.stream import TimedRecord, merged, paced, parse_speed, publish_recordings
from periop.schemas.record import InvalidInput
from periop.schemas.vitals import VitalsSample
from periop.streams.kafka.admin import reader
from periop.streams.kafka.cluster import Cluster
from periop.streams.kafka.wall_clock import wall_clock
from support.services.workers import lag

SUITE = Suite(12, theatres=2, sample_period_s=60, correction_share=0.5)


def test_everything_comes_once_in_the_order_that_it_became_known():
    stream = list(merged(SUITE.recordings()))
    assert [at for at, _ in stream] == sorted(at for at, _ in stream)
    for recording in SUITE.recordings():
        own = [record for _, record in stream if record.operation_id == recording.operation_id]
        assert [r for r in own if isinstance(r, VitalsSample)] == list(recording.samples())
        assert [r for r in own if not isinstance(r, VitalsSample)] == recording.events


def test_recordings_are_read_only_as_they_are_needed():
    recordings = SUITE.recordings()
    next(record for _, record in merged(recordings) if isinstance(record, VitalsSample))
    assert len(list(recordings)) >= 6


def test_samples_can_name_where_the_patient_really_was():
    (operation,) = Suite(1, sample_period_s=60, correction_share=1)
    samples = [r for _, r in merged([operation.recording], by_location=True) if isinstance(r, VitalsSample)]
    assert list(dict.fromkeys((s.operation_id, s.location) for s in samples)) == [
        (None, "OR-1"),
        (None, "PACU-1"),
    ]


@pytest.mark.parametrize(("speed", "origin_ago"), [(10, 10**6), (float("inf"), 1_800)])
def test_nothing_is_sent_before_it_is_due_or_has_happened(speed, origin_ago):
    began = wall_clock()
    origin = began - origin_ago
    stream = [TimedRecord(origin + after, VitalsSample(origin + after)) for after in (0, 1_000, 2_000)]

    async def play():
        return [(at, wall_clock()) async for batch in paced(stream, speed) for at, _ in batch]

    sent = asyncio.run(play())
    assert len(sent) == 3
    assert all(when >= max(at, began + (at - origin) / speed) for at, when in sent)


@pytest.mark.parametrize("text", ["0", "-1", "nan", "fast"])
def test_a_speed_must_be_positive(text):
    with pytest.raises(InvalidInput, match="--speed"):
        parse_speed(text)


def test_every_record_reaches_kafka(cluster):
    recordings = list(SUITE.recordings())
    done = publish_recordings(recordings, cluster)

    async def held():
        async with reader(cluster, "count") as consumer:
            return [await lag(consumer, [topic]) for topic in (cluster.topics.vitals, cluster.topics.his)]

    counts = [sum(len(r.rows) for r in recordings), sum(len(r.events) for r in recordings)]
    assert asyncio.run(held()) == counts
    assert (done.operations, done.records) == (12, sum(counts))


def test_missing_topics_are_named(broker):
    with pytest.raises(InvalidInput, match="periop topics create"):
        publish_recordings([], Cluster(broker, "never-created"))
