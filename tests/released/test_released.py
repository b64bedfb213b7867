"""What each release stored opens whole. The expected values are what that release itself made of it."""

import asyncio
import json
import lzma
import re
from dataclasses import astuple
from pathlib import Path

import psycopg
import pytest
from msgspec import msgpack
from sqlalchemy import func, select

from chaos import checker
from chaos.fleet import Fleet
from periop.models.bundle import Bundle
from periop.models.methods import METHODS
from periop.schemas import internal, wire
from periop.schemas.journal import JournalEntry
from periop.schemas.patients import pseudonym
from periop.storage import tables
from periop.storage.archive import Archive
from periop.streams.kafka.admin import reader
from periop.streams.kafka.cluster import Cluster
from periop.streams.kafka.hooks.metadata import layout_of
from periop.streams.kafka.wall_clock import wall_clock
from periop.streams.publisher import Message
from support.services.workers import command, commit, publish, read_topic
from support.theatre import KEY

FROZEN = Path(__file__).with_name("24517a3")
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
MODELS = "--model", FROZEN / "bundles" / "doseformer", "--model", FROZEN / "bundles" / "gbdt"


def thawed(name):
    return lzma.decompress((FROZEN / f"{name}.xz").read_bytes())


def reported(url, *arguments):
    status, said = command(Cluster("unused"), url, *arguments, "--json")
    assert status == 0, said
    return json.loads(said)


def restore_dump(database):
    statements = re.sub(r"(?m)^\\.*", "", thawed("archive.sql").decode())  # without psql's own commands
    with psycopg.connect(database) as connection:
        connection.execute(statements)


@pytest.fixture(params=["sqlite", "postgresql"])
def frozen_archive(request, tmp_path):
    """Its URL."""
    if request.param == "sqlite":
        (tmp_path / "archive.db").write_bytes(thawed("archive.db"))
        return f"sqlite:///{tmp_path}/archive.db"
    restore_dump(database := request.getfixturevalue("database"))
    return database


def test_an_archive_keeps_every_row_and_each_one_decodes(frozen_archive):
    with Archive.open(frozen_archive).engine.connect() as connection:
        for table in tables.metadata.sorted_tables:
            if table is not tables.retries:  # the retry was made before there was a SQLite archive
                assert (
                    connection.scalar(select(func.count()).select_from(table)) == EXPECTED["rows"][table.name]
                )
            for payload in connection.scalars(select(table.c.payload)) if "payload" in table.c else ():
                assert (
                    internal.decode(payload, JournalEntry)
                    if table is tables.journal
                    else wire.decode_any(payload)
                )


def test_an_archive_replays_as_it_was_published(frozen_archive):
    verdict = reported(frozen_archive, "replay", "--verify")
    compared = sum(
        EXPECTED["rows"][name] for name in ("pain_risk", "surgical_risk", "shadow_risk", "alerts", "notices")
    )
    assert (verdict["compared"], verdict["mismatched"], verdict["pending"]) == (compared, 0, 0)


def test_an_archives_list_of_operations_is_mended_as_it_opens(frozen_archive):
    """That release kept a withdrawn IN_ROOM, and gave the operation to the patient of a withdrawn merge."""
    rows = {row.operation_id: row for row in Archive.open(frozen_archive).operations()}
    assert (rows["postponed"].patient_id, rows["postponed"].location) == (pseudonym("ann", KEY), "OR-8")
    assert reported(frozen_archive, "erase", "--patient", "bea", "--dry-run")["operation_ids"] == ["knee"]


def test_the_same_tables_import_again_as_already_there(frozen_archive):
    done = reported(
        frozen_archive, "import", "csv", FROZEN / "csv", "--mapping", FROZEN / "csv" / "mapping.toml"
    )
    assert (done["added"], done["unchanged"], done["refused"]) == (0, 2, [])


@pytest.mark.parametrize("encoding", ["parquet", "csv", "avro"])
def test_an_export_imports_and_gives_the_same_scores(tmp_path, encoding):
    url = f"sqlite:///{tmp_path}/archive.db"
    assert (
        reported(url, "import", "export", FROZEN / "exports" / encoding)["added"]
        == EXPECTED["rows"]["operations"]
    )
    reported(url, "replay", *MODELS, "--out", tmp_path / "events.jsonl")
    events = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    finals = {(e["operation_id"], e["outcome"]): e["probability"] for e in events if e["type"] == "RiskEvent"}
    assert sorted(filter(None, finals.values())) == pytest.approx(EXPECTED["export_scores"], abs=1e-5)


@pytest.mark.parametrize("method", ["doseformer", "gbdt"])
def test_a_bundle_keeps_its_digest_and_its_method(method):
    folder = FROZEN / "bundles" / method
    identity = Bundle.read(folder).model().identity
    assert (identity.digest, METHODS[identity.method].name) == (
        (folder / "digest").read_text().strip(),
        method,
    )


def restore_topics(cluster, database):
    """Put every record back at its offset, and every group where it was. Returns the inputs still to come.

    Kafka gives each topic a new id, so the pins that name one are the only records that are changed.
    """
    frozen = msgpack.decode(thawed("topics.msgpack"))

    def here(topic):
        return cluster.prefix + topic.removeprefix("periop")

    async def identities():
        async with reader(cluster) as consumer:
            return (await layout_of(consumer, astuple(cluster.topics))).topics

    topics = asyncio.run(identities())
    pins = {
        f"{name} topic": topics[f"{cluster.prefix}.{name}"].identity
        for name in ("journal", "unmatched", "graph")
    }
    with psycopg.connect(database) as connection:
        connection.cursor().executemany(
            "UPDATE pins SET value = %s WHERE name = %s", [pin[::-1] for pin in pins.items()]
        )
    for topic, records in frozen["records"].items():
        messages = []
        for partition, _, _, key, value, headers in records:
            if here(topic) == cluster.topics.pins and key.decode() in pins:
                value = pins[key.decode()].encode()
            messages.append(Message(here(topic), key, value, partition, list(map(tuple, headers))))
        publish(cluster, messages)
        places = [[record.partition, record.offset] for record in read_topic(cluster, here(topic))]
        assert sorted(places) == sorted(record[:2] for record in records)
    for role, offsets in frozen["commits"].items():
        commit(cluster, role, {(here(topic), partition): offset for topic, partition, offset in offsets})
    return [Message(here(topic), key, value) for topic, key, value in frozen["rest"]]


def test_a_worker_finishes_what_the_release_left_open(cluster, database, tmp_path):
    restore_dump(database)
    publish(cluster, restore_topics(cluster, database))
    arguments = *MODELS, "--policy", FROZEN / "policy.toml"
    with Fleet(cluster, database, tmp_path, arguments, "released") as fleet:
        fleet.controls.clock_lead = EXPECTED["resumed_at"] - wall_clock()
        fleet.start()
        fleet.drain()
        fleet.close_all(
            lambda: {("sim2-0001", "pain"), ("sim3-0001", "pain")} <= checker.final_scores(database).keys()
        )
        assert fleet.failures == []

    finals = {" ".join(key): event["probability"] for key, event in checker.final_scores(database).items()}
    assert {key: finals[key] for key in EXPECTED["final_scores"]} == pytest.approx(
        EXPECTED["final_scores"], abs=1e-5
    )

    ended = checker.query(database, "SELECT alert_id FROM alerts WHERE state = 'CLEARED'")
    assert set(EXPECTED["standing_alerts"]) <= {alert_id for (alert_id,) in ended}

    archive = Archive.open(database)
    (located,) = archive.journals(["sim3-0001"])
    held = [
        record
        for record in msgpack.decode(thawed("topics.msgpack"))["records"]["periop.vitals"]
        if record[3] == b"OR-1"
    ]
    given = {
        (row["partition"], row["offset"])
        for _, entry in located
        if entry.samples
        for row in entry.samples.rows
    }
    assert len(held) > 20 and {tuple(record[:2]) for record in held} <= given
    (booked_later,) = archive.journals(["booked later"])
    assert "early" in {fact.event.event_id for _, entry in booked_later for fact in entry.facts}
    assert reported(database, "replay", "--verify")["mismatched"] == 0
