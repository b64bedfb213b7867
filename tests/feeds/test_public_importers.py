"""PhysioNet 2012, VitalDB and Vital Recorder files."""

import tarfile
from datetime import UTC, datetime
from itertools import islice

import numpy as np
import pytest

from periop.evaluation.labels import label
from periop.feeds.importers.intake import Intake
from periop.feeds.importers.physionet2012 import read_physionet2012
from periop.feeds.importers.vital import read_vital
from periop.feeds.importers.vitaldb import read_vitaldb, recording_start
from periop.schemas.kinds import kind_of
from periop.schemas.outcomes import OUTCOMES
from periop.schemas.record import HOUR, MINUTE, InvalidInput, instant
from periop.schemas.timeline import Timeline, standing
from periop.streams.engine.chart import Chart
from support.theatre import KEY

NOW = instant(datetime(2025, 1, 1, tzinfo=UTC))
RECORD = """Time,Parameter,Value
00:00,RecordID,100001
00:00,Age,61
00:00,Gender,1
00:00,Height,1.8
00:00,ICUType,4
00:00,Weight,-1
00:10,HR,80
00:10,HR,84
00:10,NISysABP,0
01:00,Creatinine,2
01:00,pH,735
02:00,Urine,50
not a row
48:00,Urine,70
"""


@pytest.fixture
def intake():
    return Intake(NOW)


def events(recording):
    return standing(fact.event for _, entry in recording.journal("test", KEY, NOW) for fact in entry.facts)


def test_a_physionet_record(tmp_path, intake):
    (tmp_path / "100001.txt").write_text(RECORD)
    outcomes = "RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death\n100001,9,4,2,1,1\n"
    (tmp_path / "Outcomes-x.txt").write_text(outcomes)
    (stay,) = read_physionet2012([tmp_path], intake)
    course = Timeline.of(events(stay))
    end = course.horizon(OUTCOMES["in-hospital-death"].horizon.phase)
    assert (course.in_room_at % HOUR, end - course.in_room_at) == (0, 48 * HOUR + MINUTE)
    assert Chart.of(events(stay), end).facts.items() >= {
        "age_years": 61, "sex": "male", "grade:icu_type": "surgical", "lab:creatinine": 176.8,
        "fluid:urine": 120,
    }.items()  # fmt: skip
    assert [sample.heart_rate for sample in stay.samples()] == [80, 84]
    assert sorted(fault.row for fault in intake.first_rejections) == [5, 10, 12, 14]
    assert all(e.known_at > end for e in stay.events if kind_of(e).follow_up)
    assert label("in-hospital-death", events(stay), 0) is True


def test_a_physionet_archive_that_is_cut_short_is_refused(tmp_path, intake):
    (tmp_path / "100001.txt").write_text(RECORD + "".join(f"03:00,HR,{n}\n" for n in range(20_000)))
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "100001.txt", "set/100001.txt")
    (tmp_path / "set.tar.gz").write_bytes((tmp_path / "set.tar.gz").read_bytes()[:-5_000])
    with pytest.raises(InvalidInput, match="cut short"):
        list(read_physionet2012([tmp_path / "set.tar.gz"], intake))


def test_physionet_set_a_has_the_published_labels(data, intake):
    paths = [data / "physionet2012" / name for name in ("set-a.tar.gz", "Outcomes-a.txt")]
    published = [line.endswith(",1") for line in paths[1].read_text().splitlines()[1:201]]
    stays = islice(read_physionet2012(paths, intake), 200)
    assert [label("in-hospital-death", events(stay), 0) for stay in stays] == published


def test_vitaldb_has_every_case_and_no_total_before_the_end(data, intake):
    cases = list(read_vitaldb([data / "vitaldb"], intake))
    assert len(cases) == 6_388
    assert len({case.events[0].patient_id for case in cases}) == 6_090
    assert sum(label("in-hospital-death", standing(case.events), 0) for case in cases) == 57
    assert any(fault.row == 4_477 and "aneend" in fault.cause for fault in intake.first_rejections)
    for case in cases:
        end = max(e.occurred_at for e in case.events if e.milestone)
        assert all(e.known_at == end for e in case.events if e.dose or e.fluid)
        assert all(e.known_at > end for e in case.events if kind_of(e).follow_up)


def test_the_vital_files_have_their_known_values(data, intake):
    recordings = list(read_vital([data / "vital-files"], intake))
    assert [len(recording.rows) for recording in recordings] == [35, 213, 25]
    for sample in (sample for recording in recordings for sample in recording.samples()):
        assert (sample.heart_rate, sample.pulse, sample.spo2) == (60, 60, 95)
        assert (sample.nibp_sys, sample.nibp_dia, sample.art_sys, sample.art_dia) == (120, 80, 120, 70)
    assert intake.rejected == 0


def write_vital(path):
    """Twenty minutes, dated in 2100 as VitalDB's are, with a pump that is reset halfway."""
    from vitaldb import VitalFile

    start, file = 4_102_444_800.0, VitalFile()
    file.dtstart, file.dtend = start, start + 1_200
    tracks = {"Solar8000/HR": np.full(600, 70), "Orchestra/RFTN20_VOL": np.arange(600) % 300 / 100}
    for name, values in tracks.items():
        file.add_track(name, [{"dt": start + 2 * n, "val": float(value)} for n, value in enumerate(values)])
    file.to_vital(str(path))


def test_a_vital_file_joins_its_vitaldb_case(data, tmp_path, intake):
    write_vital(tmp_path / "0001.vital")
    assert list(read_vital([tmp_path], intake)) == []
    assert "needs its clinical_data.csv" in intake.first_rejections[0].cause
    (case,) = read_vital([tmp_path, data / "vitaldb" / "clinical_data.csv"], intake)
    assert (case.operation_id, case.rows["at"][0], len(case.rows)) == ("vitaldb-1", recording_start(1), 600)
    facts = Chart.of(events(case)).facts
    assert (facts["asa"], facts["dose:remifentanil"]) == (2, pytest.approx(2 * 2.99 * 0.02, abs=1e-5))


def test_a_damaged_vital_file_is_listed_and_the_others_are_read(data, tmp_path, intake):
    whole = (data / "vital-files" / "test_intelliue_demo2.vital").read_bytes()
    for name, content in {"a": b"nonsense", "b": whole[: len(whole) // 2], "c": whole}.items():
        (tmp_path / f"{name}.vital").write_bytes(content)
    cut, complete = read_vital([tmp_path], intake)
    assert 0 < len(cut.rows) < len(complete.rows) == 213
    first, second = (fault.cause for fault in intake.first_rejections)
    assert "not a sound Vital Recorder file" in first
    assert "cut short" in second
