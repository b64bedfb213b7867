"""Replay against real workers, Apache Kafka and PostgreSQL. PERIOP_TEST_OPERATIONS sets the size."""

import json
import os
import subprocess
from collections import Counter

import msgspec
import pytest
from sqlalchemy import func, select

from periop.feeds.simulator.suite import Suite
from periop.models.bundle import Bundle
from periop.schemas import wire
from periop.schemas.outputs import RiskEvent
from periop.schemas.vitals import VitalsSample
from periop.storage import tables
from periop.storage.archive import Archive
from periop.streams.kafka.wall_clock import wall_clock
from support.services.workers import PERIOP, WorkerProcess, environment, publish, total_lag

OPERATIONS = int(os.environ.get("PERIOP_TEST_OPERATIONS", 12))
PATIENCE_S = 300 + OPERATIONS


def in_quarters(stream):
    """One sample in twenty comes with the next quarter: a few within the allowed lateness, most past it."""
    records, quarters = [record for _, record in stream], [[], [], [], []]
    for place, record in enumerate(records):
        late = isinstance(record, VitalsSample) and place % 20 == 0
        quarters[min(4 * place // len(records) + late, 3)].append(record)
    return quarters


def counts(archive, column):
    with archive.engine.connect() as connection:
        return Counter(dict(connection.execute(select(column, func.count()).group_by(column)).all()))


@pytest.mark.timeout(3 * PATIENCE_S)
def test_what_workers_published_through_crashes_and_changes_replays_exactly(cluster, database, tmp_path):
    suite = Suite(OPERATIONS, 5, max(4, OPERATIONS // 50), sample_period_s=60, correction_share=0.2)
    first, second, third, fourth = in_quarters(suite.stream(wall_clock()))
    old = Bundle.read("shipped:pain")
    new = Bundle.of(msgspec.structs.replace(old.manifest, threshold=0.2), old.files)
    new.write(tmp_path / "new")
    archive = Archive.open(database)

    def workers(pain):
        models = "--model", pain, "--model", "shipped:death-30d"
        return WorkerProcess(cluster, database, *models, engine__silent_after_s=2, engine__close_after_s=3)

    with workers("shipped:pain") as worker:
        publish(cluster, first)
        worker.wait_for(
            lambda: counts(archive, tables.alerts.c.cause)["MONITOR_SILENT"], "silence", PATIENCE_S
        )
    with workers("shipped:pain") as worker:
        publish(cluster, second)
        worker.drain(PATIENCE_S)
        scored = counts(archive, tables.pain_risk.c.bundle).total()
        publish(cluster, third)
        worker.wait_for(lambda: counts(archive, tables.pain_risk.c.bundle).total() > scored, "more scores")
        worker.kill()
    with workers(tmp_path / "new") as worker:
        publish(cluster, fourth)
        worker.wait_for(
            lambda: (
                counts(archive, tables.surgical_risk.c.trigger)["CLOSED"] >= OPERATIONS
                and not total_lag(cluster)
            ),
            "every operation to close",
            PATIENCE_S,
        )
    (tmp_path / "new" / "digest").unlink()  # the archive's own copy must do

    assert counts(archive, tables.pain_risk.c.bundle).keys() == {old.digest, new.digest}
    assert counts(archive, tables.pain_risk.c.trigger)["CORRECTION"]
    assert counts(archive, tables.notices.c.reason)["LATE"]
    assert counts(archive, tables.graph_nodes.c.bundle)

    def verify(*more):
        command = [*PERIOP, "replay", "--verify", "--json", *more]
        done = subprocess.run(
            command, env=environment(cluster, database), stdout=subprocess.PIPE, check=False
        )
        return done.returncode, json.loads(done.stdout)

    code, found = verify()
    print(found)
    kinds = tables.pain_risk, tables.surgical_risk, tables.alerts, tables.notices
    published = sum(counts(archive, table.c.operation_id).total() for table in kinds)
    assert (code, found["operations"], found["mismatched"], found["pending"]) == (0, OPERATIONS, 0, 0)
    assert found["compared"] == published

    score = [e for e in archive.events(tables.pain_risk, RiskEvent, ["sim5-0001"]) if e.probability][3]
    altered = wire.encode(msgspec.structs.replace(score, probability=score.probability + 0.001))
    with archive.engine.begin() as connection:
        row = tables.pain_risk.update().where(tables.pain_risk.c.event_id == score.event_id)
        connection.execute(row.values(payload=altered))
    code, found = verify("--operation", "sim5-0001")
    assert (code, found["mismatched"], found["first_difference"]["event_id"]) == (1, 1, score.event_id)
