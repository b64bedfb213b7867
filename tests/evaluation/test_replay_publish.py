"""`periop replay --publish`, onto Apache Kafka."""

import asyncio
import uuid
from dataclasses import astuple, replace

import pytest

from periop.evaluation.provenance import source_named
from periop.evaluation.replay.publish import replay_cluster, republish
from periop.feeds.archiving import archive_recordings
from periop.feeds.recording import Recording
from periop.feeds.simulator.suite import Suite
from periop.schemas import wire
from periop.schemas.record import InvalidInput
from periop.schemas.samples import Span
from periop.schemas.vitals import CHANNELS
from periop.storage.archive import Archive
from periop.streams.engine import Engine
from periop.streams.kafka.admin import admin_client
from periop.streams.kafka.cluster import Cluster
from periop.streams.kafka.wall_clock import wall_clock
from support.archives import store
from support.services.workers import read_topic
from support.theatre import KEY, Probe, facts, minute, numbered, risks, step, vitals


@pytest.fixture
def archive(tmp_path):
    return Archive.open(f"sqlite:///{tmp_path}/archive.db", create=True)


def sent(archive, cluster, speed):
    done = asyncio.run(republish(archive, archive.operations(), cluster, speed, lambda _: None))
    topics = cluster.topics.vitals, cluster.topics.his
    samples, events = ([wire.decode_any(r.value) for r in read_topic(cluster, topic)] for topic in topics)
    assert done.records == len(samples) + len(events)
    return done, samples, events


def scores(journal, shift=0):
    return [(e.event_time - shift, e.probability) for e in risks(Engine([Probe()]).fold(journal))]


@pytest.mark.parametrize("speed", [float("inf"), 20_000])
def test_the_copies_have_new_ids_and_times_and_the_same_scores(archive, cluster, speed):
    suite = Suite(1, sample_period_s=60, minutes=40, correction_share=0.3)
    archive_recordings(suite.recordings(), archive, "simulator", KEY, wall_clock())
    (row,) = archive.operations()
    done, samples, events = sent(archive, cluster, speed)

    (name,) = {record.operation_id for record in samples + events}
    assert name.endswith("-replay") and row.operation_id not in name
    assert source_named(name) == "simulator"
    assert row.patient_id not in {event.patient_id for event in events}
    assert any(event.discharge for event in events) == (speed > 20_000)
    assert max(event.known_at for event in events) <= wall_clock()
    channels = {c: [getattr(sample, c) for sample in samples] for c in CHANNELS}
    copy = Recording.of(name, events, [sample.observed_at for sample in samples], channels)
    (original,) = archive.journals([row.operation_id])
    assert scores(copy.journal("copy", KEY, wall_clock()), done.shift_ms) == scores(original)


def test_late_inputs_stay_late_and_replaced_samples_stay_away(archive, cluster):
    entries = [
        vitals(0, 2, 60, heart_rate=60),
        vitals(3, 5, 60, heart_rate=70, etco2=35),
        vitals(2, 3, 60, heart_rate=80),
        facts(step("IN_ROOM", 0)),
        vitals(1, 2, 60, replaces=Span(minute(1), minute(2)), heart_rate=90),
    ]
    store(archive, numbered(entries))
    done, samples, (entered,) = sent(archive, cluster, float("inf"))
    assert [(s.observed_at - done.shift_ms, s.heart_rate, s.other) for s in samples] == [
        (minute(0), 60, None),
        (minute(3), 70, {"etco2": 35}),
        (minute(4), 70, {"etco2": 35}),
        (minute(2), 80, None),
        (minute(1), 90, None),
    ]
    assert entered.known_at - done.shift_ms == minute(4)


def test_new_topics_are_not_written_to_before_they_have_leaders(archive, broker, caplog):
    store(archive, numbered([facts(step("IN_ROOM", 0)), vitals(0, 2, 60, heart_rate=60)]))
    fresh = Cluster(broker, f"test-{uuid.uuid4().hex[:8]}")

    async def publish_and_delete():
        done = await republish(archive, archive.operations(), fresh, float("inf"), lambda _: None)
        async with admin_client(fresh) as admin:
            await admin.delete_topics(list(astuple(fresh.topics)))
        return done

    assert asyncio.run(publish_and_delete()).records == 3
    assert caplog.messages == []


def test_the_live_topics_are_never_the_target():
    live = Cluster("broker:9092", topic_names={"vitals": "monitors.vitals"})
    assert not {*vars(replay_cluster(live, None).topics).values()} & {*vars(live.topics).values()}
    for cluster, prefix in ((live, "periop"), (replace(live, prefix="ward"), "monitors")):
        with pytest.raises(InvalidInput, match="live topics"):
            replay_cluster(cluster, prefix)
