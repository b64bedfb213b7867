"""The stages together in one process, on Apache Kafka and PostgreSQL."""

import asyncio
import threading
from contextlib import contextmanager

import pytest
from aiokafka import AIOKafkaProducer
from sqlalchemy import select

from periop.app.display.errors import explain
from periop.schemas import his, wire
from periop.schemas.outputs import NoScore, RiskEvent, Trigger
from periop.schemas.record import DAY
from periop.schemas.vitals import VitalsSample
from periop.storage import tables
from periop.storage.archive import Archive
from periop.streams.engine import Engine, EngineSettings
from periop.streams.kafka.wall_clock import wall_clock
from periop.streams.publisher import Message
from periop.streams.stages.scorer import STEPS_PER_TURN
from periop.streams.worker import Scoring, Worker
from support.services import wait_until
from support.services.workers import publish, read_topic, total_lag
from support.theatre import KEY, Probe, event, minute, risks


class ProbeScoring(Scoring):
    def engine(self):
        return Engine([Probe()], settings=self.settings)


@contextmanager
def running(cluster, database, scoring=None, **settings):
    archive = Archive.open(database)
    worker = Worker(cluster, KEY, scoring or ProbeScoring([], settings=EngineSettings(**settings)), archive)
    loop, stop, failures = asyncio.new_event_loop(), asyncio.Event(), []

    def work():
        try:
            loop.run_until_complete(worker.run(stop))
        except Exception as error:
            failures.append(error)

    def wait_for(condition, what):
        wait_until(lambda: failures or condition(), what)
        if failures:
            raise failures[0]

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield archive, wait_for
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
    assert not failures


def samples(from_min, to_min, operation="op", per_min=2):
    steps = range(from_min * per_min, to_min * per_min)
    return [VitalsSample(minute(i / per_min), operation, heart_rate=60 + i % 7) for i in steps]


def rows(archive, table):
    with archive.engine.connect() as connection:
        return connection.execute(select(table)).all()


def scores(archive, *operations):
    return archive.events(tables.pain_risk, RiskEvent, operations or ["op"])


def test_bad_inputs_are_dead_lettered_and_their_neighbours_scored(cluster, database):
    topics, sample = cluster.topics, wire.encode(samples(0, 1)[0])
    bad = {
        (topics.vitals, b"\xff\x00garbage"): "not-avro",
        (topics.vitals, b"\xc3\x01" + bytes(12)): "unknown-schema",
        (topics.vitals, sample[:-3]): "corrupt",
        (topics.vitals, wire.encode(VitalsSample(minute(1), "o\0p", heart_rate=70))): "bad-text",
        (topics.vitals, wire.encode(VitalsSample(wall_clock() + 999 * DAY, "op"))): "future-time",
        (topics.vitals, wire.encode(VitalsSample(2**62, "op"))): "future-time",
        (topics.his, sample): "wrong-record",
        (topics.his, wire.encode(event(his.Booking("a\0b"), 0))): "bad-text",
        (topics.his, wire.encode(event(his.LabResult("albumin", 4, "stone"), 0))): "unknown-unit",
    }
    publish(
        cluster, [*samples(0, 4), *(Message(topic, b"op", value) for topic, value in bad), *samples(4, 11)]
    )
    with running(cluster, database) as (archive, wait_for):
        wait_for(lambda: total_lag(cluster) == 0, "the lag to drain")

    letters = rows(archive, tables.dead_letters)
    assert {(letter.topic, letter.value): letter.reason for letter in letters} == bad
    for record in read_topic(cluster, topics.dead_letters):
        headers = dict(record.headers)
        assert bad[headers["__connect.errors.topic"].decode(), record.value]
        assert headers["__connect.errors.exception.message"]
    assert [(e.event_time, e.reason) for e in scores(archive)] == [(minute(5), None), (minute(10), None)]


def test_a_backlog_spread_over_partitions_is_merged_by_time(cluster, database):
    """Four hours at 5 Hz is several fetches, and the fuller partition would fall hours behind the other."""
    sent = samples(0, 240, per_min=300)
    topic = cluster.topics.vitals
    publish(cluster, [Message(topic, None, wire.encode(s), int(i % 10 == 0)) for i, s in enumerate(sent)])
    with running(cluster, database) as (archive, wait_for):
        wait_for(lambda: total_lag(cluster) == 0, "the lag to drain")
    assert sum(row.samples for row in rows(archive, tables.journal)) == len(sent)
    assert rows(archive, tables.notices) == []
    assert len(scores(archive)) == 47


def test_state_survives_a_restart_and_the_archive_equals_a_replay(cluster, database):
    for part in (samples(0, 13), samples(13, 31)):
        publish(cluster, part)
        with running(cluster, database) as (archive, wait_for):
            wait_for(lambda: total_lag(cluster) == 0, "the lag to drain")
    (journal,) = archive.journals(["op"])
    assert len(scores(archive)) == 6
    assert scores(archive) == risks(Engine([Probe()]).fold(journal))


def test_silence_is_announced_and_then_the_operation_is_freed(cluster, database):
    publish(cluster, samples(0, 6))
    with running(cluster, database, silent_after_s=1, abandon_after_s=8) as (archive, wait_for):
        wait_for(lambda: Trigger.CLOSED in [e.trigger for e in scores(archive)], "the operation to close")
    assert [e.reason for e in scores(archive)] == [None, NoScore.MONITOR_SILENT, NoScore.MONITOR_SILENT]


def test_aborted_transactions_are_ignored_and_their_gaps_are_committed(cluster, database):
    async def send():
        async with AIOKafkaProducer(**cluster.client_options(), transactional_id=cluster.prefix) as producer:
            for name, end in (("op", "commit"), ("undone", "abort"), ("op2", "commit")):
                await producer.begin_transaction()
                for sample in samples(0, 6, name):
                    await producer.send(cluster.topics.vitals, wire.encode(sample), partition=0)
                await getattr(producer, f"{end}_transaction")()

    asyncio.run(send())
    with running(cluster, database) as (archive, wait_for):
        wait_for(lambda: total_lag(cluster) == 0, "the lag to drain")
    assert [e.operation_id for e in scores(archive, "op", "undone", "op2")] == ["op", "op2"]


def test_a_failure_stops_the_worker_with_nothing_committed_past_it(cluster, database):
    class Broken(Probe):
        def risk(self, inputs):
            raise ArithmeticError

    class BrokenScoring(Scoring):
        def engine(self):
            return Engine([Broken()])

    publish(cluster, samples(0, 6))
    with (
        pytest.raises(ExceptionGroup) as raised,
        running(cluster, database, BrokenScoring([])) as (_, wait_for),
    ):
        wait_for(lambda: False, "the worker to fail")
    assert raised.group_contains(ArithmeticError)
    with running(cluster, database) as (archive, wait_for):
        wait_for(lambda: total_lag(cluster) == 0, "the lag to drain")
    assert len(scores(archive)) == 1


def test_a_fetch_that_calls_for_many_scores_is_folded_in_turns(cluster, database):
    operations, bins, batches = 12, 300, []

    class Counting(Probe):
        def predict(self, batch):
            batches.append(len(batch))
            return super().predict(batch)

    class CountingScoring(Scoring):
        def engine(self):
            return Engine([Counting()])

    sparse = range(0, 5 * bins + 1, 5)
    publish(
        cluster,
        [VitalsSample(minute(at), f"op{i}", heart_rate=70) for at in sparse for i in range(operations)],
    )
    with running(cluster, database, CountingScoring([])) as (_, wait_for):
        wait_for(lambda: total_lag(cluster) == 0, "the lag to drain")
    assert max(batches) <= STEPS_PER_TURN + bins and sum(batches) > 3 * STEPS_PER_TURN


@pytest.mark.parametrize("role", ["scorer", "sink"])
def test_a_journal_entry_of_a_later_format_stops_its_reader_and_stays_unread(cluster, database, role):
    publish(cluster, [Message(cluster.topics.journal, b"op", b"\xc1pJ\x09 whatever it holds", 0)])
    stage = {"scorer": {"scoring": ProbeScoring([])}, "sink": {"archive": Archive.open(database)}}[role]
    with pytest.raises(ExceptionGroup) as stopped:
        asyncio.run(Worker(cluster, **stage).run(asyncio.Event()))
    said = explain(stopped.value)
    assert (
        f"{cluster.topics.journal} partition 0 offset 0" in said and "format 9, from a later periop" in said
    )
    assert total_lag(cluster, [role]) == 1
