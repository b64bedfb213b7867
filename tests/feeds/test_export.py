"""An export hides who and when, and nothing that a score depends on."""

import csv
from collections import defaultdict

import pytest
from avro.datafile import DataFileReader
from avro.io import DatumReader
from msgspec.structs import replace
from typer.testing import CliRunner

from periop.app.cli import app
from periop.evaluation.provenance import source_of
from periop.feeds.simulator import Suite
from periop.schemas import his
from periop.schemas.record import DAY
from periop.schemas.samples import Span
from periop.storage.archive import Archive
from periop.streams.engine import Engine
from support.archives import store
from support.theatre import KEY, T0, Probe, clock, event, facts, minute, numbered, risks, step, vitals

FORMULA = '=HYPERLINK("x")\n-1'


def awkward():
    """Late, repeated, replaced and silent samples, odd text, and two operations of one merged patient."""
    booking = his.Booking(FORMULA, ("a,b",), "'quoted", minute(0), team="", position="NA")
    first = [
        facts(event(booking, -60, patient_id="secret-1"), step("IN_ROOM", 0)),
        facts(*(event(his.LabResult("lactate", n, "mmol/L"), 1, f"secret-{9 - n}") for n in range(1, 5))),
        vitals(0, 30, heart_rate=70.1, entry=3),
        clock(40),
        vitals(40, 60, heart_rate=90, nibp_sys=float("inf")),
        vitals(31, 35, heart_rate=140),
        replace(vitals(60, 65), serial=900),
        replace(vitals(60, 65, heart_rate=30), serial=900),
        vitals(45, 50, replaces=Span(minute(45), minute(55))),
        facts(event(his.Assessment(3, comorbidities={"stroke": True}), 2)),
        clock(10**6),
    ]
    merge = event(his.PatientMerge("secret-1"), 5_000, operation="op2", patient_id="secret-2")
    return [numbered(first, 70), numbered([facts(merge, step("IN_ROOM", 5_000, operation="op2"))])]


def periop(archive, *arguments):
    env = {"PERIOP_PSEUDONYM_KEY": KEY.decode(), "PERIOP_DATABASE": f"sqlite:///{archive}"}
    return CliRunner().invoke(app, list(map(str, arguments)), env=env)


def journals(path):
    archive = Archive.open(f"sqlite:///{path}")
    return list(archive.journals([row.operation_id for row in archive.operations()]))


def scores(journal):
    """With times of day only."""
    events = risks(Engine([Probe()]).fold(journal))
    return [(e.event_time % DAY, e.trigger, e.phase, e.probability, e.reason, e.missing) for e in events]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "archive.db"
    opened = Archive.open(f"sqlite:///{path}", create=True)
    suite = Suite(6, sample_period_s=30, correction_share=0.3)
    for journal in (*awkward(), *(r.journal("simulator", KEY, T0) for r in suite.recordings())):
        store(opened, journal, Engine([Probe()]).fold(journal))
    return path


@pytest.fixture(scope="module")
def tables(archive):
    periop(archive, "export", archive.parent / "out", "--format", "csv")
    files = (archive.parent / "out").glob("*.csv")
    return {file.stem: list(csv.DictReader(file.read_text().splitlines(keepends=True))) for file in files}


@pytest.mark.parametrize("encoding", ["parquet", "csv", "avro"])
def test_an_export_imports_again_with_the_same_scores(archive, tmp_path, encoding):
    copy, folder = tmp_path / "copy.db", tmp_path / "out"
    assert periop(archive, "export", folder, "--format", encoding).exit_code == 0
    assert periop(copy, "import", "export", folder).output == "8 operations archived, 0 already there\n"
    assert periop(copy, "import", "export", folder).output == "0 operations archived, 8 already there\n"
    before, after = journals(archive), journals(copy)
    assert sorted(map(scores, after), key=repr) == sorted(map(scores, before), key=repr)
    assert sorted(map(source_of, after)) == ["simulator"] * 6 + ["site"] * 2
    bookings = [f.event.booking for journal in after for _, e in journal for f in e.facts if f.event.booking]
    (odd,) = (booking for booking in bookings if booking.procedure == FORMULA)
    assert (odd.classes, odd.location, odd.team, odd.position) == (("a,b",), "'quoted", "", "NA")


def test_no_id_survives_and_no_text_is_a_formula(archive, tables):
    cells = {cell for rows in tables.values() for row in rows for cell in row.values()}
    events = [f.event for journal in journals(archive) for _, entry in journal for f in entry.facts]
    assert not cells & {text for e in events for text in (e.operation_id, e.patient_id)}
    assert not any("secret" in cell or "sim1" in cell or cell.startswith(("=", "@", "+")) for cell in cells)
    assert len(tables["risks"]) == sum(len(scores(journal)) for journal in journals(archive))


def test_a_patient_s_dates_move_together_into_the_past(archive, tmp_path):
    shifts = defaultdict(set)
    for attempt in range(4):
        periop(archive, "export", tmp_path / str(attempt), "--operation", "op", "--operation", "op2")
        periop(tmp_path / f"{attempt}.db", "import", "export", tmp_path / str(attempt))
        rows = Archive.open(f"sqlite:///{tmp_path}/{attempt}.db").operations()
        shifts[attempt] = {row.began_at - minute(at) for row, at in zip(rows, (0, 5_000), strict=True)}
    assert all(len(found) == 1 and -365 * DAY <= min(found) <= -DAY for found in shifts.values())
    assert len(set.union(*shifts.values())) > 1


def test_the_day_of_a_bulk_load_does_not_give_the_shift_away(tmp_path):
    loaded = [
        replace(entry, received_at=T0 + 900 * DAY) for entry in (facts(step("IN_ROOM", 0)), vitals(0, 9))
    ]
    store(Archive.open(f"sqlite:///{tmp_path}/a.db", create=True), numbered(loaded))
    periop(tmp_path / "a.db", "export", tmp_path / "out")
    periop(tmp_path / "b.db", "import", "export", tmp_path / "out")
    ((_, (_, entry)),) = journals(tmp_path / "b.db")
    assert entry.received_at == entry.samples.last_at


def test_nothing_is_overwritten_and_a_changed_export_is_refused(archive, tmp_path):
    folder = tmp_path / "out"
    periop(archive, "export", folder, "--format", "csv")
    assert "is not empty" in str(periop(archive, "export", folder).exception)
    (folder / "vitals.csv").write_bytes((folder / "vitals.csv").read_bytes()[:5_000])
    assert "has changed" in str(periop(tmp_path / "b.db", "import", "export", folder).exception)
    (folder / "manifest.json").unlink()
    assert "not a finished export" in str(periop(tmp_path / "b.db", "import", "export", folder).exception)


def test_apache_avro_reads_what_the_csv_export_holds(archive, tables, tmp_path):
    periop(archive, "export", tmp_path / "out", "--format", "avro")
    for name, rows in tables.items():
        with DataFileReader((tmp_path / "out" / f"{name}.avro").open("rb"), DatumReader()) as file:
            read = list(file)
        assert sorted(list(row) for row in read) == sorted(list(row) for row in rows)
        if name == "vitals":
            assert sum(row["spo2"] or 0 for row in read) == sum(float(row["spo2"] or 0) for row in rows) > 0
