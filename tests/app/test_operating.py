"""Start-up checks, doctor, probes, dead letters, erasure and privacy, on Apache Kafka and PostgreSQL."""

import asyncio
import json
import logging
import re
from dataclasses import astuple
from pathlib import Path

import psycopg
import pytest
from aiokafka.admin import NewPartitions
from msgspec.structs import replace

from chaos import checker
from chaos.fleet import Fleet
from periop.app.service.logs import JsonLines, waiting_at
from periop.feeds.recording import Recording
from periop.feeds.simulator import Suite
from periop.schemas import his
from periop.schemas.record import DAY, HOUR
from periop.schemas.vitals import VitalsSample
from periop.storage import tables
from periop.storage.archive import Archive
from periop.streams.kafka.wall_clock import wall_clock
from periop.streams.publisher import Message
from support.archives import store
from support.services import free_port
from support.services.postgres import Postgres, new_database
from support.services.workers import administer, command, publish, read_topic, recreate
from support.theatre import KEY, event, facts, minute, numbered, step

BOTH = ["--model", "shipped:pain", "--model", "shipped:death-30d"]
SURGICAL = ["--model", "shipped:death-30d"]
OTHER_KEY = "another key, just as long"


def inputs(seed, operations, **options):
    suite = Suite(operations, seed, minutes=20, sample_period_s=30)
    return [record for _, record in suite.stream(0, **options)]


def count(database, rows):
    return checker.query(database, f"SELECT count(*) FROM {rows}")[0][0]


def close_all(fleet, database, operations):
    fleet.drain()
    fleet.close_all(lambda: count(database, "surgical_risk WHERE trigger = 'CLOSED'") == operations)


def reported(cluster, database, *arguments, **settings):
    return json.loads(command(cluster, database, *arguments, "--json", **settings)[1])


def faults(cluster, database, **settings):
    findings = reported(cluster, database, "doctor", **settings)["findings"]
    return {
        found["check"]: f"{found['detail']}: {found['fix']}"
        for found in findings
        if found["level"] == "fault"
    }


def test_a_changelog_with_other_partitions_than_the_journal_is_refused(cluster, database, tmp_path):
    names = cluster.topics
    recreate(cluster, names.journal, 5)
    recreate(cluster, names.changelog, 8)
    said = Fleet(cluster, database, tmp_path, SURGICAL).refusal()
    assert f"{names.journal} has 5 partitions and {names.changelog} has 8" in said
    assert faults(cluster, database) == {"partitions": said}


@pytest.mark.parametrize(
    ("field", "policy", "fix"),
    [
        ("changelog", "delete", "compact"),
        ("changelog", "compact,delete", "compact"),
        ("journal", "compact", "delete"),
    ],
)
def test_a_cleanup_policy_that_loses_records_is_refused(cluster, database, tmp_path, field, policy, fix):
    recreate(cluster, topic := getattr(cluster.topics, field), cleanup_policy=policy)
    said = Fleet(cluster, database, tmp_path, SURGICAL).refusal()
    assert said.endswith(f"--topic {topic} --add-config cleanup.policy={fix}")
    assert faults(cluster, database) == {"retention": said}


def test_a_journal_that_gains_partitions_stops_a_running_worker(cluster, database, tmp_path):
    with Fleet(cluster, database, tmp_path, ["--role", "sequencer"]) as fleet:
        worker = fleet.start()
        fleet.wait_ready()
        grown = {name: NewPartitions(3) for name in (cluster.topics.journal, cluster.topics.changelog)}
        administer(cluster, "create_partitions", grown)
        worker.join(120)
        assert worker.exitcode == 1
        assert re.search("with 3 partitions, but .* with 2 partitions", fleet.refusal())


def test_a_recreated_journal_is_refused_under_state_and_under_an_archive(
    cluster, database, postgres, tmp_path
):
    names = cluster.topics
    publish(cluster, [step("IN_ROOM", 0, operation=f"op{i}") for i in range(9)])
    with Fleet(cluster, database, tmp_path, SURGICAL) as fleet:
        fleet.start()
        fleet.drain()
    recreate(cluster, names.journal)
    assert "but the archive was written with topic id" in fleet.refusal()
    assert "topic id" in faults(cluster, database)["pins"]
    with new_database(postgres) as empty:
        elsewhere = Fleet(cluster, empty, tmp_path, SURGICAL)
        assert f"but the state in {cluster.prefix}.* was written" in elsewhere.refusal()
        recreate(cluster, names.pins)
        assert "holds the state of a journal that is gone" in elsewhere.refusal()
    recreate(cluster, names.changelog)
    assert "but the archive was written with topic id" in fleet.refusal()


def test_a_changed_key_is_refused_by_workers_imports_and_erasure(cluster, database, tmp_path):
    def simulate(seed, **settings):
        arguments = "--operations", 1, "--seed", seed, "--minutes", 10, "--database", database
        return command(cluster, database, "simulate", *arguments, **settings)

    changed = "PERIOP_PSEUDONYM_KEY is not the key that"
    assert simulate(1)[0] == 0
    assert changed in simulate(2, pseudonym_key=OTHER_KEY)[1]
    assert changed in command(cluster, database, "erase", "--patient", "x", pseudonym_key=OTHER_KEY)[1]
    assert changed in Fleet(cluster, database, tmp_path, SURGICAL, pseudonym_key=OTHER_KEY).refusal()
    with Fleet(cluster, database, tmp_path, SURGICAL) as fleet:  # the refused key was pinned nowhere
        fleet.start()
        fleet.wait_ready()
    assert (
        changed in Fleet(cluster, None, tmp_path, ["--role", "sequencer"], pseudonym_key=OTHER_KEY).refusal()
    )
    assert changed in faults(cluster, database, pseudonym_key=OTHER_KEY)["pins"]


def test_doctor_passes_a_sound_setup_and_gives_the_fix_for_each_fault(cluster, database, tmp_path):
    status, report = command(cluster, database, "doctor", *SURGICAL)
    assert status == 0 and {line.split()[0] for line in report.splitlines()} == {"ok"}
    assert count(database, "pg_tables WHERE schemaname = 'public'") == 0

    recreate(cluster, cluster.topics.vitals, retention_ms=HOUR)
    administer(cluster, "delete_topics", [cluster.topics.alerts])
    away = f"127.0.0.1:{free_port()}"
    settings = {"pseudonym_key": "short", "registry__url": f"http://{away}"}
    status, report = command(cluster, f"postgresql://{away}/x", "doctor", "--model", tmp_path, **settings)
    assert status == 1
    for expected in (
        "openssl rand -hex 32", "periop topics create", "--add-config retention.ms=604800000",
        f"the registry at http://{away} gave no answer", "check that it is up", "is not a whole bundle",
    ):  # fmt: skip
        assert expected in report
    assert "cannot reach Kafka" in faults(cluster, database, broker=away)["broker"]


def test_probes_and_metrics_follow_a_database_outage_that_delays_no_alert(cluster, tmp_path):
    names = cluster.topics
    with Postgres() as server, Fleet(cluster, server.url, tmp_path, BOTH) as fleet:
        server.kill()
        worker = fleet.start()
        publish(cluster, [*inputs(1, 4), Message(names.vitals, None, b"garbage")])
        fleet.wait_for(lambda: read_topic(cluster, names.alerts), "an alert")
        away = 503, '{"ready": false, "sink": "the archive is away"}'
        fleet.wait_for(lambda: fleet.get(worker, "/ready") == away, "only the sink to be unready")
        assert fleet.get(worker, "/live")[0] == 200
        publish(cluster, inputs(2, 1))
        fleet.wait_for(
            lambda: fleet.metrics(worker).get(("periop_lag_records", "sink", names.journal)), "lag"
        )

        server.start()
        fleet.drain()
        fleet.wait_ready()
        assert count(server.url, "alerts") == len(read_topic(cluster, names.alerts))
        figures = fleet.metrics(worker)
    assert figures["periop_open_operations",] == 5
    assert figures["periop_rejects_total", "not-avro"] == 1
    assert figures["periop_input_to_risk_seconds_count",] > 20
    assert (
        abs(figures["periop_last_record_timestamp_seconds", "sequencer", names.his] - wall_clock() / 1000)
        < 900
    )
    rules = (Path(__file__).parents[2] / "examples" / "prometheus-rules.yml").read_text()
    assert set(re.findall(r"periop_\w+", rules)) - {name for name, *_ in figures} <= {
        "periop_unmatched_samples"
    }


def test_a_retry_is_safe_to_run_twice(cluster, database, tmp_path):
    early = replace(step("IN_ROOM", 0), occurred_at=wall_clock() + HOUR)
    publish(cluster, [early, Message(cluster.topics.his, None, b"\x1b[2Jgarbage")])
    with Fleet(cluster, database, tmp_path, SURGICAL) as fleet:
        fleet.start()
        fleet.drain()
        assert reported(cluster, database, "dead-letters", "list")["reasons"] == {
            "future-time": 1,
            "not-avro": 1,
        }
        assert (
            command(cluster, database, "dead-letters", "list", "--reason", "not-avro", "--raw")[1]
            == "\x1b[2Jgarbage"
        )
        fleet.controls.clock_lead = HOUR
        retry = "dead-letters", "retry", "--reason", "future-time"
        assert [reported(cluster, database, *retry)["retried"] for _ in range(2)] == [1, 0]
        with psycopg.connect(database) as connection:  # as if it had died before noting what it sent
            connection.execute("DELETE FROM retries")
        assert reported(cluster, database, *retry)["retried"] == 1
        fleet.drain()
    assert count(database, "surgical_risk") == 1
    assert checker.query(database, "SELECT reason FROM notices") == [("REPEAT",)]
    assert command(cluster, database, "dead-letters", "list")[1].endswith("1 dead letters: 1 not-avro\n")


def live_nodes(cluster):
    last = {record.key: record.value for record in read_topic(cluster, cluster.topics.graph)}
    return {key.partition(b"\0")[0].decode() for key, value in last.items() if value}


def neighbours(database, operations):
    rows = checker.query(database, f"SELECT payload FROM pain_risk WHERE operation_id LIKE '{operations}'")
    return {n["operation_id"] for (payload,) in rows for n in checker.decode(payload)["similar"]}


def rows_of(database, operation):
    holders = [
        t.name for t in tables.metadata.sorted_tables if "operation_id" in t.c and t is not tables.erased
    ]
    return sum(count(database, f"{table} WHERE operation_id = '{operation}'") for table in holders)


def test_erasure_and_retention_reach_the_graph(cluster, database, tmp_path):
    def twins(name):
        """The same three operations again, for other patients: each has its twin as a neighbour."""
        return [
            replace(r, operation_id=name + r.operation_id, patient_id=r.patient_id and name + r.patient_id)
            for r in inputs(1, 3)
        ]

    def erase(patient, *flags, typed=None):
        return command(cluster, database, "erase", "--patient", patient, *flags, typed=typed)

    patient, operation = "sim1-patient-0001", "sim1-0001"
    raw = [f"PID|1||{name}^^^".encode() for name in (patient, f"{patient}7")]
    publish(cluster, [*inputs(1, 3), *(Message(cluster.topics.his, None, value) for value in raw)])
    with Fleet(cluster, database, tmp_path, BOTH) as fleet:
        fleet.start()
        close_all(fleet, database, 3)
        publish(cluster, twins("a-"))
        fleet.drain()
        assert operation in neighbours(database, "a-%")

        status, said = erase(patient, "--dry-run")
        listed, summary = said.splitlines()
        assert (status, listed.split()[0]) == (0, operation)
        assert summary == "would remove 1 operations and 1 dead letters"
        assert erase(patient, typed="n\n")[0] == 1 and rows_of(database, operation)
        assert (
            erase(patient, "--yes")[0] == erase(f"a-{patient}", "--yes")[0] == 0
        )  # the second is still open
        assert "nothing under that id" in erase(patient, "--yes")[1]
        close_all(fleet, database, 4)
        publish(cluster, [event(his.Discharge(), 0, operation=operation, patient_id=patient), *twins("b-")])
        fleet.drain()
    assert rows_of(database, operation) == rows_of(database, f"a-{operation}") == 0
    assert checker.query(database, "SELECT value FROM dead_letters") == [(raw[1],)]
    assert live_nodes(cluster) == {"sim1-0002", "sim1-0003", "a-sim1-0002", "a-sim1-0003"}
    assert neighbours(database, "b-%") & {operation, f"a-{operation}", "sim1-0002"} == {"sim1-0002"}

    recent = replace(step("IN_ROOM", 0, operation="recent"), occurred_at=wall_clock() - 9 * DAY)
    store(Archive.open(database), numbered([facts(recent)]))
    pruned = reported(cluster, database, "prune", "--keep-days", 10, "--keep-dead-letter-days", 0, "--yes")
    assert pruned == {"operations": 7, "dead_letters": 1, "graph_nodes": 4, "removed": True}
    assert checker.query(database, "SELECT DISTINCT operation_id FROM journal") == [("recent",)]
    assert not live_nodes(cluster)


def test_erasure_follows_merged_ids_in_an_archive_without_kafka(cluster, tmp_path):
    archive = Archive.open(url := f"sqlite:///{tmp_path}/archive.db", create=True)
    bodies = {
        "old": his.Discharge(),
        "new": his.PatientMerge("old"),
        "newest": his.PatientMerge("new"),
        "other": his.Discharge(),
    }
    for name, body in bodies.items():
        recording = Recording(f"op-{name}", [event(body, 0, operation=f"op-{name}", patient_id=name)])
        store(archive, recording.journal("file", KEY, minute(9)))
    erased = reported(cluster, url, "erase", "--patient", "old", "--yes", broker=f"127.0.0.1:{free_port()}")
    assert erased["operations"] == 3
    assert [row.operation_id for row in archive.operations()] == ["op-other"]


def test_planted_patient_ids_and_secrets_are_found_nowhere(cluster, database, tmp_path):
    key, password = "MARKER-key-0123456789", "MARKER-password"
    url = database.replace("periop@", f"periop:{password}@")
    records = [
        replace(record, patient_id=f"MARKER-{record.patient_id}") if record.patient_id else record
        for record in (*inputs(1, 2), *inputs(2, 1, by_location=True))
    ]
    records += [
        VitalsSample(minute(0), None, patient_id="MARKER-on-the-monitor", heart_rate=70),
        event(his.PatientMerge("MARKER-former"), 0, operation=None, patient_id="MARKER-sim1-patient-0001"),
        event(his.LabResult("albumin", 4, "MARKER-unit"), 0, patient_id="MARKER-refused"),
        Message(cluster.topics.vitals, b"MARKER-key", b"MARKER-value"),
    ]
    publish(cluster, records)
    with Fleet(cluster, url, tmp_path, BOTH, pseudonym_key=key) as fleet:
        worker = fleet.start()
        close_all(fleet, database, 3)
        seen = {path: fleet.get(worker, path)[1].encode() for path in ("/metrics", "/ready")}
        fleet.stop(worker)
        fleet.build = "trips-on-data"
        publish(cluster, [event(his.Discharge(), 0, patient_id="MARKER-crash")])
        assert "a fault in periop" in fleet.refusal()
        assert "raised KeyError" in fleet.said(list(fleet.logs)[-1])[-1]["traceback"]
    seen |= {log: log.read_bytes() for log in fleet.logs.values()}

    away = f"127.0.0.1:{free_port()}"
    secrets = {"pseudonym_key": key, "registry__url": f"http://{away}", "registry__token": password}
    for address in (
        url,
        f"postgresql://me:{password}@{away}/x",
        f"postgresql://me:a@{password}@{away}/x",
        f"postgresql://me:a@b:{password}/x",
        f"me:{password}",
    ):
        seen[address] = command(cluster, address, "doctor", **secrets)[1].encode()
        seen[address] += command(cluster, address, "prune", "--dry-run")[1].encode()

    names = cluster.topics
    for topic in set(astuple(names)) - {names.vitals, names.his, names.dead_letters}:
        seen[topic] = repr([(r.key, r.value, r.headers) for r in read_topic(cluster, topic)]).encode()
    for table in tables.metadata.tables.keys() - {"dead_letters"}:
        seen[table] = repr(checker.query(database, f"SELECT * FROM {table}")).encode()
    assert [place for place, content in seen.items() if b"MARKER" in content.upper()] == []
    assert b"MARKER-refused" in repr(checker.query(database, "SELECT * FROM dead_letters")).encode()


def test_a_library_cannot_log_what_an_exception_quotes():
    error = KeyError("MARKER")
    lines = [
        logging.LogRecord(
            "faust.agents", 40, "", 0, "Crashed reason=%r after %d", (error, 3), (KeyError, error, None)
        ),
        logging.LogRecord(
            "asyncio", 40, "", 0, f"Task exception was never retrieved\nfuture: {error!r}", (), None
        ),
    ]
    first, second = (json.loads(JsonLines().format(line)) for line in lines)
    assert (first["message"], first["traceback"]) == (
        "Crashed reason='KeyError' after 3",
        ["raised KeyError"],
    )
    assert second["message"] == "Task exception was never retrieved"


def test_a_stuck_task_is_described_by_its_calls_and_none_of_their_values():
    async def hand_over(patient):
        await asyncio.Event().wait()

    async def describe():
        task = asyncio.create_task(hand_over("MRN-4711"))
        await asyncio.sleep(0)
        return waiting_at(task)

    described = asyncio.run(describe())
    assert re.fullmatch(r"[\w.]*test_operating:\d+ in hand_over, asyncio\.locks:\d+ in wait", described)


def test_the_documented_queries_run_and_every_table_is_described(database):
    page = (Path(__file__).parents[2] / "docs" / "archive.md").read_text()
    Archive.open(database).engine.dispose()
    assert [checker.query(database, sql) for sql in re.findall("```sql(.*?)```", page, re.DOTALL)] == [[]] * 3
    assert [name for name in tables.metadata.tables if f"`{name}`" not in page] == []
