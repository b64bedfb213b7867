"""Workers that die, and state that is compacted, lost or expired, on Apache Kafka and PostgreSQL."""

import asyncio
import json
import signal
from itertools import chain, dropwhile, islice, takewhile

import psycopg
import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from msgspec.structs import replace

from chaos import checker
from chaos.fleet import Fleet
from chaos.run import chaotic_kafka
from periop.feeds.simulator import Suite
from periop.models.bundle import Bundle
from periop.schemas import internal, wire
from periop.schemas.dead_letters import DeadLetter
from periop.schemas.outputs import Notice, Unused
from periop.schemas.record import DAY
from periop.storage import tables
from periop.storage.archive import Archive
from periop.streams.kafka.admin import create_topics, reader
from periop.streams.kafka.cluster import Cluster
from periop.streams.kafka.wall_clock import wall_clock
from periop.streams.publisher import Message
from support.services.postgres import new_database
from support.services.workers import administer, command, publish, read_topic, recreate
from support.theatre import KEY, clock, facts, minute, step, vitals

BOTH = ["--model", "shipped:pain", "--model", "shipped:death-30d"]
SURGICAL = ["--model", "shipped:death-30d"]
EVENT_TABLES = "journal", "pain_risk", "surgical_risk", "alerts", "notices", "setups"


def journalled(cluster, entries):
    return [Message(cluster.topics.journal, e.operation_id.encode(), internal.encode(e)) for e in entries]


def simulated(seed, operations=3):
    """Each operation's journal, as if just received, without its closing clock entry."""
    recordings = Suite(operations, seed, minutes=25, sample_period_s=30).recordings()
    journals = (recording.journal("simulator", KEY, wall_clock())[:-1] for recording in recordings)
    return [[replace(entry, received_at=wall_clock()) for _, entry in journal] for journal in journals]


def contents(database):
    return {table: sorted(checker.query(database, f"SELECT payload FROM {table}")) for table in EVENT_TABLES}


def closed(database):
    return checker.query(database, "SELECT count(*) FROM surgical_risk WHERE trigger = 'CLOSED'")[0][0]


def letters(database):
    return checker.query(
        database, "SELECT topic, source_offset, reason, message FROM dead_letters ORDER BY 1, 2"
    )


def verified(cluster, database):
    _, report = command(cluster, database, "replay", "--verify", "--json", "--processes", 1)
    figures = json.loads(report)
    return figures["compared"] > 0 and figures["mismatched"] == figures["pending"] == 0


def test_a_worker_killed_in_mid_operation_leaves_the_same_archive(cluster, database, postgres, tmp_path):
    def before_incision(entry):
        return not any(f.event.milestone and f.event.milestone.step == "INCISION" for f in entry.facts)

    journals = simulated(1)
    halves = [[e for j in journals for e in part(before_incision, j)] for part in (takewhile, dropwhile)]
    with Fleet(cluster, database, tmp_path, BOTH, engine__silent_after_s=9_999) as fleet:
        fleet.start()
        publish(cluster, journalled(cluster, halves[0]))
        fleet.drain()
        fleet.controls.signal, fleet.controls.step = signal.SIGKILL, b"scorer after pain_risk"
        publish(cluster, journalled(cluster, halves[1]))
        fleet.drain()
        assert len(fleet.logs) == 2

    # Other consumer groups and outputs, over the very same journal.
    calm = Cluster(cluster.broker, f"{cluster.prefix}-calm", {"journal": cluster.topics.journal})
    asyncio.run(create_topics(calm, 2))
    settings = {"topics__journal": calm.topics.journal, "engine__silent_after_s": 9_999}
    with new_database(postgres) as other, Fleet(calm, other, tmp_path, BOTH, **settings) as fleet:
        fleet.start()
        fleet.drain()
        assert contents(database) == contents(other)
        assert contents(other)["pain_risk"]


def test_two_workers_and_a_replay_agree_while_the_graph_grows(cluster, database, tmp_path):
    with Fleet(cluster, database, tmp_path, BOTH) as fleet:
        fleet.start(), fleet.start()
        for wave in (1, 2, 3):
            suite = Suite(6, wave, minutes=20, sample_period_s=30)
            publish(cluster, [record for _, record in suite.stream(0)])
            fleet.drain()
            fleet.close_all(lambda wave=wave: closed(database) == 6 * wave)
        for worker in fleet.workers:
            assert 'periop_records_total{role="scorer"' in fleet.get(worker, "/metrics")[1]
    scores = [
        checker.decode(payload) for (payload,) in checker.query(database, "SELECT payload FROM pain_risk")
    ]
    assert len({score["graph_version"] for score in scores if score["probability"]}) >= 3
    assert any(neighbour["operation_id"] for score in scores for neighbour in score["similar"])
    assert verified(cluster, database)


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_alert_ends_though_its_worker_dies_and_the_bundle_changes(cluster, database, tmp_path, when):
    shipped = Bundle.read("shipped:death-30d")
    for name, threshold in (("eager", 1e-6), ("calm", 0.99)):
        Bundle.of(replace(shipped.manifest, threshold=threshold), shipped.files).write(tmp_path / name)
    with Fleet(cluster, database, tmp_path, ["--model", tmp_path / "eager"]) as fleet:
        fleet.controls.signal, fleet.controls.step = signal.SIGKILL, f"scorer {when} alerts".encode()
        fleet.start()
        fleet.arguments = ["--model", tmp_path / "calm"]
        publish(cluster, journalled(cluster, simulated(1, 1)[0][:6]))
        fleet.drain()
        fleet.close_all(lambda: time_passes(fleet) and closed(database))
    course = checker.query(
        database, "SELECT state, alert_id FROM alerts WHERE subject <> 'monitor' ORDER BY sequence"
    )
    assert (course[0][0], course[-1][0], len({alert_id for _, alert_id in course})) == (
        "RAISED",
        "CLEARED",
        1,
    )
    assert verified(cluster, database)


def time_passes(fleet):
    fleet.controls.clock_lead += 10 * DAY
    return True


def test_a_forgotten_operation_is_not_revived_by_redelivery(cluster, database, tmp_path):
    """The second operation holds the commit in the middle of the first, whose state is by then gone."""
    entries = [vitals(0, 6), vitals(0, 6, operation="held"), vitals(6, 12), clock(10**4), clock(10**5)]
    with Fleet(cluster, database, tmp_path, BOTH, "saves-singly") as fleet:
        fleet.controls.clock_lead = minute(0) - wall_clock()
        fleet.controls.signal, fleet.controls.step = signal.SIGKILL, b"scorer after ack"
        publish(cluster, [message._replace(partition=0) for message in journalled(cluster, entries)])
        fleet.start()
        fleet.drain()
        assert len(fleet.logs) == 2
        fleet.wait_for(lambda: held(cluster) == {b"held"}, "the forgotten operation to leave the changelog")
    assert checker.query(database, "SELECT journal_offset FROM setups WHERE operation_id = 'op'") == [(0,)]
    assert verified(cluster, database)


def held(cluster):
    last = {record.key: record.value for record in read_topic(cluster, cluster.topics.changelog)}
    return {key.partition(b"\0")[0] for key, value in last.items() if value is not None and b"\0" in key}


def test_recovery_completes_after_a_closed_operation_is_compacted_away(broker, database, tmp_path):
    with chaotic_kafka(tmp_path / "kafka", 1) as kafka:  # the shared broker cleans only every 15 s
        cluster = Cluster(kafka.address)
        asyncio.run(create_topics(cluster, 1))
        quick = {"segment_ms": 100, "min_cleanable_dirty_ratio": 0.01, "delete_retention_ms": 100}
        recreate(cluster, cluster.topics.changelog, 1, cleanup_policy="compact", **quick)
        finished, going = simulated(2, 2)
        name, rest = finished[0].operation_id, iter(going)
        ends = [clock(10**7, name), clock(10**8, name)]
        with Fleet(cluster, database, tmp_path, SURGICAL, engine__silent_after_s=9_999) as fleet:
            worker = fleet.start()
            for part in (finished, ends):
                publish(cluster, journalled(cluster, part))
                fleet.drain()

            def compacted():
                publish(cluster, [Message(cluster.topics.changelog, b"roll\x000", None)])
                return not any(name.encode() in r.key for r in read_topic(cluster, cluster.topics.changelog))

            publish(cluster, journalled(cluster, islice(rest, 8)))
            fleet.drain()
            fleet.wait_for(compacted, "compaction")
            fleet.kill(worker), fleet.start()
            publish(cluster, journalled(cluster, rest))
            fleet.drain()
        assert closed(database) == 1 and verified(cluster, database)


def test_a_lost_changelog_is_rebuilt_if_that_is_exact_and_else_refused(cluster, database, tmp_path):
    (journal,) = simulated(3, 1)
    with Fleet(cluster, database, tmp_path, SURGICAL, engine__silent_after_s=9_999) as fleet:
        worker = fleet.start()
        publish(cluster, journalled(cluster, journal[:10]))
        fleet.drain()
        fleet.stop(worker)
        recreate(cluster, cluster.topics.changelog)

        fleet.arguments = BOTH
        assert "scored with other bundles" in fleet.refusal()
        fleet.controls.signal, fleet.controls.step = signal.SIGKILL, b"scorer before surgical_risk"
        fleet.arguments = SURGICAL
        fleet.start().join()
        fleet.kill_all()
        fleet.arguments = BOTH
        assert "scored with other bundles" in fleet.refusal()  # in the middle of the rebuild
        fleet.arguments = SURGICAL
        worker = fleet.start()
        publish(cluster, journalled(cluster, journal[10:]))
        fleet.drain()
        assert verified(cluster, database)

        fleet.stop(worker)
        recreate(cluster, cluster.topics.changelog)
        expire(cluster, cluster.topics.journal, read_topic(cluster, cluster.topics.journal)[0].partition, 5)
        assert "its start has expired" in fleet.refusal()
        fleet.arguments = [*SURGICAL, "--accept-lost-state"]
        fleet.start()
        fleet.wait_ready()


def expire(cluster, topic, partition, before):
    administer(cluster, "delete_records", {TopicPartition(topic, partition): RecordsToDelete(before)})


def test_offsets_that_fell_off_the_log_become_a_dead_letter(cluster, database, tmp_path):
    topic = cluster.topics.his
    events = [Message(topic, None, wire.encode(step("IN_ROOM", 0, operation=f"op{i}")), 0) for i in range(9)]
    with Fleet(cluster, database, tmp_path, SURGICAL) as fleet:
        for first, sent, expired in ((0, 4, 2), (4, 9, 7)):
            publish(cluster, events[first:sent])
            expire(cluster, topic, 0, expired)
            worker = fleet.start()
            fleet.drain()
            fleet.stop(worker)
    assert letters(database) == [
        (topic, 0, "expired", "offsets 0 to 1 expired before the sequencer read them"),
        (topic, 4, "expired", "offsets 4 to 6 expired before the sequencer read them"),
    ]
    assert checker.query(database, "SELECT operation_id FROM operations ORDER BY 1") == [
        (f"op{i}",) for i in (2, 3, 7, 8)
    ]


def test_a_log_that_ends_before_the_commit_is_refused(cluster, database, tmp_path):
    async def commit():
        async with reader(cluster, cluster.group("sequencer")) as consumer:
            consumer.assign([partition := TopicPartition(cluster.topics.his, 0)])
            await consumer.commit({partition: 50})

    asyncio.run(commit())
    publish(cluster, [Message(cluster.topics.his, None, wire.encode(step("IN_ROOM", 0)), 0)])
    said = Fleet(cluster, None, tmp_path, ["--role", "sequencer"]).refusal()
    assert "ends at offset 1, but the sequencer had read to 50" in said
    assert len(read_topic(cluster, cluster.topics.dead_letters)) == 1


def test_operations_past_the_limit_become_dead_letters(cluster, database, tmp_path):
    entries = [*(vitals(0, 1, operation=f"made-up-{i}") for i in range(5)), facts(step("IN_ROOM", 0))]
    publish(cluster, journalled(cluster, (replace(entry, received_at=wall_clock()) for entry in entries)))
    with Fleet(cluster, database, tmp_path, [*SURGICAL, "--max-open-operations", 4]) as fleet:
        fleet.start()
        fleet.drain()
    assert [reason for _, _, reason, _ in letters(database)] == ["too-many-operations"] * 3
    assert ("op",) in checker.query(database, "SELECT operation_id FROM setups")


def test_rows_that_the_database_refuses_and_repeated_keys_do_not_stop_the_sink(cluster, database, tmp_path):
    def notice(event_id, subject="vitals", at=0, count=1):
        return Notice(event_id, "op", 0, at, Unused.LATE, count, subject)

    Archive.open(database).engine.dispose()
    with psycopg.connect(database) as connection:
        connection.execute("ALTER TABLE notices ADD CHECK (subject <> 'forbidden')")
    long_key = "".join(str(i**i) for i in range(99))
    bad = [notice("nul", "a\0b"), notice("check", "forbidden"), notice("year", at=2**62), notice(long_key)]
    good = [notice(f"good-{i}") for i in range(len(bad))]
    sent = [*chain(*zip(good, bad, strict=True)), *good]
    names, entry = cluster.topics, replace(vitals(0, 1), received_at=wall_clock())
    foreign = DeadLetter("a\0b", 0, 0, 0, "why", "because", None, b"x").headers()
    publish(
        cluster,
        [
            *(Message(names.audit, None, wire.encode(record), 0) for record in sent),
            Message(names.dead_letters, None, b"x", 0, foreign),
            Message(names.journal, b"op", b"not a journal entry"),
            Message(names.graph, b"op", wire.encode(good[0])),
            *journalled(cluster, [entry, entry]),
        ],
    )
    with Fleet(cluster, database, tmp_path, BOTH) as fleet:
        fleet.start()
        fleet.drain()
        assert len(fleet.logs) == 1
    assert [
        n for n in Archive.open(database).events(tables.notices, Notice, ["op"]) if n.reason is Unused.LATE
    ] == good
    assert [(topic, offset, reason) for topic, offset, reason, _ in letters(database)] == [
        *((names.audit, offset, "unstorable") for offset in (1, 3, 5, 7)),
        (names.dead_letters, 0, "unstorable"),
        (names.graph, 0, "wrong-record"),
        (names.journal, 0, "wrong-record"),
    ]
