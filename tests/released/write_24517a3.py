"""Wrote the folder `24517a3`. It runs only on that commit, whose modules it imports:

    git worktree add ../release 24517a3 && make -C ../release .venv/.dev
    PYTHONPATH=../release/tests ../release/.venv/bin/python tests/released/write_24517a3.py FOLDER

Every patient is simulated or made up.
"""

import asyncio
import json
import lzma
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import msgspec
from services import wait_until
from services.kafka import Kafka
from services.postgres import Postgres, new_database
from services.workers import command, publish, read_topic, total_lag
from theatre import KEY

import periop.app
from chaos import checker
from chaos.fleet import Fleet
from periop.feeds.simulator import Suite
from periop.feeds.stream import merged
from periop.schemas import his
from periop.schemas.record import DAY, HOUR, MINUTE
from periop.schemas.vitals import VitalsSample
from periop.streams.admin import create_topics, partitions_of, reader
from periop.streams.cluster import Cluster
from periop.streams.publisher import Message, input_message
from periop.streams.wall_clock import wall_clock

OUT = Path(sys.argv[1]).resolve()
SCRATCH = Path(tempfile.mkdtemp())
NOWHERE = Cluster("unused")
START = wall_clock() // DAY * DAY - 2 * DAY
TRAINING = """
min_events = 5
[gbdt]
validation = "holdout"
max_trees = 12
grid = []
[doseformer]
epochs = 2
cohort_nodes = 20
shape = {hidden = 4}
"""
POLICY = "[outcomes.pain]\nthreshold = 0.01\npersistence = 1\n"


def run(cluster, database, *arguments):
    status, said = command(cluster, database, *arguments)
    assert status == 0, said


def train():
    url = f"sqlite:///{SCRATCH}/training.db"
    (SCRATCH / "training.toml").write_text(TRAINING)
    sizes = "--operations", 150, "--minutes", 30, "--sample-period", 60
    run(NOWHERE, url, "simulate", *sizes, "--seed", 9, "--database", url)
    for outcome, method in (("pain", "doseformer"), ("icu-stay", "gbdt")):
        chosen = "--outcome", outcome, "--method", method, "--config", SCRATCH / "training.toml"
        run(NOWHERE, url, "train", *chosen, "--out", OUT / "bundles" / method)


def simulated(seed, start, *, by_location=False):
    suite = Suite(1, seed, start=start, minutes=40, sample_period_s=60, late_share=0, dropout_share=0)
    return list(merged(suite.recordings(), until=suite.ends_at(), by_location=by_location))


def fact(body, event_id, at, operation=None, patient=None, revision=0):
    return his.HisEvent.of(body, event_id, at, operation_id=operation, patient_id=patient, revision=revision)


def muddled_chart():
    """A withdrawn IN_ROOM, a misfiled dose, a withdrawn merge, a waiting result, and the rarer kinds."""
    at = START
    return [
        fact(his.Booking("hernia", location="OR-8"), "b1", at, "postponed", "ann"),
        fact(his.Milestone(his.Step.IN_ROOM, "OR-9"), "in", at + MINUTE, "postponed", "ann"),
        fact(his.Withdrawal(), "in", at + MINUTE, "postponed", revision=1),
        fact(his.DrugDose("morphine", 5, "mg"), "dose", at + 2 * MINUTE, "postponed", "bea"),
        fact(his.Withdrawal(), "dose", at + 2 * MINUTE, "postponed", revision=1),
        fact(his.Booking("knee"), "b2", at, "knee", "bea"),
        fact(his.PatientMerge("ann"), "merge", at + 3 * MINUTE, patient="bea"),
        fact(his.Withdrawal(), "merge", at + 3 * MINUTE, patient="bea", revision=1),
        fact(his.LabResult("albumin", 28, "g/L"), "early", at, patient="cat"),
        fact(his.Booking("hip"), "b3", at, "cancelled", "dot"),
        fact(his.Cancellation(), "off", at + MINUTE, "cancelled", "dot"),
        fact(his.Booking("cataract"), "b4", at, "erased", "eve"),
        fact(his.IcuStay(0), "icu", at + 4 * HOUR, "sim1-0001"),
        fact(his.FollowUp(), "seen", at + 5 * HOUR, "sim1-0001"),
        fact(his.Discharge(alive=False), "left", at + 6 * HOUR, "sim1-0001"),
        fact(his.Death(in_hospital=True), "died", at + 6 * HOUR, "sim1-0001"),
    ]


def settle(fleet, now):
    fleet.controls.clock_lead = now - wall_clock()
    fleet.drain()


def closed(database):
    return {name for name, _ in checker.final_scores(database)}


def freeze_topics(cluster):
    async def commits():
        found = {}
        for role, topics in cluster.topics.read_by().items():
            async with reader(cluster, cluster.group(role)) as consumer:
                partitions = await partitions_of(consumer, topics)
                found[role] = [(*tp, await consumer.committed(tp) or 0) for tp in partitions]
        return found

    records = {
        name: [
            (r.partition, r.offset, r.timestamp, r.key, r.value, r.headers) for r in read_topic(cluster, name)
        ]
        for name in asdict(cluster.topics).values()
    }
    assert all(records.values())
    return {"records": records, "commits": asyncio.run(commits())}


def freeze_archives(cluster, database, programs):
    """A second sink reads the same topics into SQLite."""
    file = SCRATCH / "archive.db"
    names = {f"topics__{field}": name for field, name in asdict(cluster.topics).items()}
    second = replace(cluster, prefix="second", topic_names=asdict(cluster.topics))
    with Fleet(second, f"sqlite:///{file}", SCRATCH, ["--role", "sink"], "released", **names) as fleet:
        worker = fleet.start()
        wait_until(lambda: total_lag(second, ["sink"]) == 0, "the second sink")
        fleet.stop(worker)
    shutil.copytree(Path(periop.app.__file__).parents[1] / "examples" / "csv", OUT / "csv")
    for url in (database, f"sqlite:///{file}"):
        run(cluster, url, "import", "csv", OUT / "csv", "--mapping", OUT / "csv" / "mapping.toml")
        run(cluster, url, "erase", "--patient", "eve", "--yes")
    for encoding in ("parquet", "csv", "avro"):
        run(cluster, database, "export", OUT / "exports" / encoding, "--format", encoding)
    with sqlite3.connect(file) as connection:
        connection.execute("VACUUM INTO ?", [str(SCRATCH / "whole.db")])
    (OUT / "archive.db.xz").write_bytes(lzma.compress((SCRATCH / "whole.db").read_bytes()))
    dump = subprocess.check_output([programs / "pg_dump", "--inserts", "--no-owner", database])
    (OUT / "archive.sql.xz").write_bytes(lzma.compress(dump))


def replayed_finals(url, file):
    models = "--model", OUT / "bundles" / "doseformer", "--model", OUT / "bundles" / "gbdt"
    run(NOWHERE, url, "replay", *models, "--out", file)
    events = [json.loads(line) for line in file.read_text().splitlines()]
    finals = {(e["operation_id"], e["outcome"]): e["probability"] for e in events if e["type"] == "RiskEvent"}
    return sorted(value for value in finals.values() if value is not None)


def main(broker, database, programs):
    cluster = Cluster(broker, "periop")
    asyncio.run(create_topics(cluster, 2))
    (OUT / "policy.toml").write_text(POLICY)
    bundles = OUT / "bundles"
    arguments = (
        "--model",
        bundles / "doseformer",
        "--model",
        bundles / "gbdt",
        "--policy",
        OUT / "policy.toml",
    )

    # Operation 2 is caught with its alert standing. Operation 3 has sent samples, but not its milestones.
    next_day = START + DAY
    caught_at = next_day + 28 * MINUTE
    named, located = simulated(2, next_day), simulated(3, next_day, by_location=True)
    named = [(at, record) for at, record in named]
    in_or_1 = [t for t in named if getattr(t[1], "milestone", None) and t[1].milestone.location]
    for at, record in in_or_1:
        moved = msgspec.structs.replace(record.milestone, location=record.milestone.location + "b")
        named[named.index((at, record))] = at, msgspec.structs.replace(record, milestone=moved)
    both = sorted([*named, *located], key=lambda timed: timed[0])

    def is_sent(at, record):
        withheld = getattr(record, "milestone", None) and record.operation_id == "sim3-0001"
        return at < caught_at and not withheld

    rest = [record for at, record in both if not is_sent(at, record)]
    rest.append(fact(his.Booking("spine"), "b5", caught_at, "booked later", "cat"))

    with Fleet(
        cluster, database, SCRATCH, [*arguments, "--shadow", "shipped:death-30d"], "released"
    ) as fleet:
        fleet.controls.clock_lead = START + 7 * HOUR - wall_clock()
        worker = fleet.start()
        publish(cluster, [record for _, record in simulated(1, START)])
        for record in muddled_chart():
            publish(cluster, [record])
            fleet.drain()
        publish(cluster, [Message(cluster.topics.vitals, b"key", b"not Avro"), VitalsSample(START)])
        settle(fleet, START + 7 * HOUR)
        settle(fleet, caught_at)
        fleet.wait_for(lambda: closed(database) == {"sim1-0001", "cancelled"}, "the first day to close")
        run(cluster, database, "dead-letters", "retry", "--reason", "not-avro")
        publish(cluster, [record for at, record in both if is_sent(at, record)])
        fleet.drain()
        fleet.stop(worker)

        frozen = freeze_topics(cluster)
        frozen["rest"] = [input_message(cluster, record)[:3] for record in rest]
        (OUT / "topics.msgpack.xz").write_bytes(lzma.compress(msgspec.msgpack.encode(frozen)))
        freeze_archives(cluster, database, programs)
        tables = [
            name
            for (name,) in checker.query(
                database, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
            )
        ]
        rows = {
            name: checker.query(database, f"SELECT count(*) FROM {name}")[0][0] for name in sorted(tables)
        }
        standing = checker.query(
            database,
            "SELECT alert_id FROM alerts WHERE operation_id = 'sim2-0001' AND subject = 'pain' "
            "GROUP BY alert_id HAVING count(*) FILTER (WHERE state = 'CLEARED') = 0",
        )
        assert standing and all(rows.values()), rows

        # What the release itself makes of the rest.
        resumed_at = both[-1][0]
        fleet.controls.clock_lead = resumed_at - wall_clock()
        publish(cluster, rest)
        fleet.start()
        fleet.drain()
        fleet.close_all(lambda: closed(database) >= {"sim2-0001", "sim3-0001"})
        finals = {
            " ".join(key): event["probability"] for key, event in checker.final_scores(database).items()
        }

    imported = f"sqlite:///{SCRATCH}/imported.db"
    run(NOWHERE, imported, "import", "export", OUT / "exports" / "parquet")
    expected = {
        "key": KEY.decode(),
        "resumed_at": resumed_at,
        "rows": rows,
        "standing_alerts": [alert_id for (alert_id,) in standing],
        "final_scores": {key: value for key, value in finals.items() if key.startswith("sim")},
        "export_scores": replayed_finals(imported, SCRATCH / "events.jsonl"),
    }
    (OUT / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    OUT.mkdir(parents=True)
    train()
    with Kafka(SCRATCH / "kafka") as kafka, Postgres() as server, new_database(server.url) as url:
        main(kafka.address, url, server.programs)
