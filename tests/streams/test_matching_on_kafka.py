"""Matching in real worker processes, on Apache Kafka."""

from collections import Counter

from confluent_kafka import Producer

from periop.feeds.simulator import Suite
from periop.schemas import internal, wire
from periop.schemas.dead_letters import DeadLetter
from periop.schemas.journal import JournalEntry, Journalled
from periop.schemas.vitals import VitalsSample
from periop.streams.publisher import Message
from support.services.workers import WorkerProcess, publish, read_topic, total_lag
from support.ward import Ward, monitor, simulated, step

STAGES = ["sequencer", "matcher"]


def sequencer(cluster, **settings):
    return WorkerProcess(cluster, None, "--role", "sequencer", **settings)


def drain(worker):
    worker.wait_for(lambda: total_lag(worker.cluster, STAGES) == 0, "matching to catch up")


def journalled(cluster):
    ward = Ward()
    for record in read_topic(cluster, cluster.topics.journal):
        ward.outputs += ward.engine.fold(
            [Journalled(record.offset, internal.decode(record.value, JournalEntry))]
        )
    return ward


def test_a_day_by_location_survives_kills_and_ends_as_it_does_with_operation_ids(cluster):
    suite = Suite(24, seed=5, theatres=8, sample_period_s=10, late_share=0.5, correction_share=0.3)
    records = simulated(suite, by_location=True)
    third = len(records) // 3

    publish(cluster, records[:third])
    with sequencer(cluster) as worker:
        drain(worker)  # committed far past its checkpoint
        worker.kill()
    with sequencer(cluster) as worker:
        before = len(read_topic(cluster, cluster.topics.unmatched))
        publish(cluster, records[third : 2 * third])
        worker.wait_for(lambda: len(read_topic(cluster, cluster.topics.unmatched)) > before, "more records")
        worker.kill()  # with work in hand
    publish(cluster, records[2 * third :])
    with sequencer(cluster) as worker:
        drain(worker)

    expected = Ward().send(*simulated(suite, by_location=False))
    assert journalled(cluster).outcome() == expected.outcome()
    assert read_topic(cluster, cluster.topics.dead_letters) == []


def test_dead_letters_with_nothing_in_them_are_delivered(cluster):
    producer = Producer({"bootstrap.servers": cluster.broker})
    for topic in (cluster.topics.vitals, cluster.topics.unmatched):
        producer.produce(topic)
    assert producer.flush(60) == 0
    with sequencer(cluster) as worker:
        drain(worker)
    records = read_topic(cluster, cluster.topics.dead_letters)
    reasons = [DeadLetter.read(r.key, r.value, r.headers, 0).reason for r in records]
    assert sorted(reasons) == ["not-avro", "wrong-record"]


def test_held_samples_outlive_a_restart_or_become_dead_letters_with_their_offsets(cluster):
    topic = cluster.topics.vitals
    sent = [*monitor(0, 5), *monitor(0, 2, "OR-2"), *monitor(5, 6, patient="z")]
    publish(cluster, [Message(topic, None, wire.encode(sample), 1) for sample in sent])
    with sequencer(cluster) as worker:
        drain(worker)
    publish(cluster, [step("a", "IN_ROOM", 0, "OR-1")])
    with sequencer(cluster, matching__hold_s=10) as worker:
        worker.wait_for(lambda: len(read_topic(cluster, cluster.topics.dead_letters)) >= 6, "dead letters")
        drain(worker)

    assert journalled(cluster).minutes("a") == [0, 1, 2, 3, 4]
    letters = [
        DeadLetter.read(r.key, r.value, r.headers, 0)
        for r in read_topic(cluster, cluster.topics.dead_letters)
    ]
    assert Counter(letter.reason for letter in letters) == {"no-operation": 4, "patient-mismatch": 2}
    for letter in letters:
        assert (letter.topic, letter.partition) == (topic, 1)
        assert wire.decode(letter.value, VitalsSample).observed_at == sent[letter.source_offset].observed_at
        assert b"patient z" not in letter.value
