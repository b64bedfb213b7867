"""Real patient records from import to archive, on Apache Kafka and PostgreSQL.

By default a slice of each data set. PERIOP_FULL_DATA=1 takes all of them, which takes about 20 minutes.
"""

import json
import os
import subprocess
import tarfile
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score
from sqlalchemy import select

from periop.schemas.outputs import RiskEvent, Trigger
from periop.storage import tables
from periop.storage.archive import Archive
from support.services.workers import PERIOP, WorkerProcess, environment, read_topic

FULL = bool(os.environ.get("PERIOP_FULL_DATA"))
EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.timeout(7200 if FULL else 900)


def periop(cluster, database, *arguments):
    command = [*PERIOP, *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command, env=environment(cluster, database)))


def last_scores(cluster, database, bundle, *source):
    """Publish the source, let the workers close every operation, and account for all of it."""
    periop(cluster, None, "import", *source, "--publish")
    archive, column = Archive.open(database), tables.surgical_risk.c

    def all_closed():
        with archive.engine.connect() as connection:
            closed = set(
                connection.scalars(select(column.operation_id).where(column.trigger == Trigger.CLOSED))
            )
        return closed == {row.operation_id for row in archive.operations()}

    with WorkerProcess(
        cluster, database, "--model", bundle, engine__close_after_s=1, engine__abandon_after_s=1
    ) as worker:
        worker.drain(3600)
        worker.wait_for(all_closed, "every operation to close", 3600)
        worker.drain()

    ids, journalled = [row.operation_id for row in archive.operations()], Counter()
    for journal in archive.journals(ids):
        for _, entry in journal:
            journalled.update((fact.topic, fact.partition, fact.offset) for fact in entry.facts)
            rows = entry.samples.rows[["partition", "offset"]].tolist() if entry.samples else ()
            journalled.update((entry.samples.topic, *source) for source in rows)
    sent = [*read_topic(cluster, cluster.topics.vitals), *read_topic(cluster, cluster.topics.his)]
    assert {(record.topic, record.partition, record.offset) for record in sent} == journalled.keys()
    assert read_topic(cluster, cluster.topics.dead_letters) == []

    last = {event.operation_id: event for event in archive.events(tables.surgical_risk, RiskEvent, ids)}
    assert last.keys() == set(ids)
    assert all((event.probability is None) != (event.reason is None) for event in last.values())
    verified = periop(cluster, database, "replay", "--verify")
    assert verified["compared"] > len(ids)
    assert verified["mismatched"] == verified["pending"] == 0
    print(f"{len(sent)} inputs, {verified['compared']} events, {Counter(e.reason for e in last.values())}")
    archive.engine.dispose()
    return last


def test_vitaldb_through_a_gbdt_bundle(cluster, database, data, tmp_path):
    lines = (data / "vitaldb" / "clinical_data.csv").read_bytes().splitlines(keepends=True)
    cases = tmp_path / "clinical_data.csv"
    cases.write_bytes(b"".join(lines if FULL else lines[:301]))
    last = last_scores(cluster, database, "shipped:death-30d", "vitaldb", cases)
    assert len(last) == (6_388 if FULL else 300)
    assert sum(event.probability is not None for event in last.values()) > 0.95 * len(last)


def physionet(data, name, stays, folder):
    source = data / "physionet2012"
    with tarfile.open(source / f"set-{name}.tar.gz") as records:
        records.extractall(folder, list(islice((r for r in records if r.isfile()), stays)), filter="data")
    return "physionet2012", folder / f"set-{name}", source / f"Outcomes-{name}.txt"


def test_physionet_set_b_through_a_doseformer_trained_on_set_a(cluster, database, data, tmp_path):
    set_a, bundle, config = f"sqlite:///{tmp_path}/a.db", tmp_path / "bundle", EXAMPLES / "physionet2012.toml"
    periop(cluster, set_a, "import", *physionet(data, "a", 4_000 if FULL else 600, tmp_path))
    training = "--outcome", "in-hospital-death", "--method", "doseformer", "--config", config, "--out", bundle
    periop(cluster, set_a, "train", *training)

    source = physionet(data, "b", stays := 4_000 if FULL else 250, tmp_path)
    last = last_scores(cluster, database, bundle, *source)
    assert len(last) == stays
    died = {line.split(",")[0]: line.endswith(",1") for line in source[2].read_text().splitlines()}
    scored = [(died[name[-6:]], e.probability) for name, e in last.items() if e.probability is not None]
    auroc = roc_auc_score(*zip(*scored, strict=True))
    print(f"AUROC {auroc:.3f} on {len(scored)} stays")
    assert auroc >= (0.83 if FULL else 0.7)
