"""A hospital's own tables, starting from the example's."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from typer.testing import CliRunner

from periop.app.cli import app
from periop.app.settings import read_toml
from periop.evaluation.labels import label
from periop.feeds.importers.hospital import Mapping, read_hospital
from periop.feeds.importers.intake import Intake
from periop.schemas.record import InvalidInput, instant
from periop.schemas.timeline import standing
from periop.storage.archive import Archive
from periop.storage.erasure import delete_operations, mark_erased
from periop.streams.engine.chart import Chart
from support.theatre import KEY

EXAMPLE = Path(__file__).parents[2] / "examples" / "csv"
NOW = instant(datetime(2025, 1, 1, tzinfo=UTC))


class Site:
    def __init__(self, folder):
        self.folder = shutil.copytree(EXAMPLE, folder)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new, 1))

    def append(self, name, *lines):
        with (self.folder / name).open("a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def read(self):
        self.intake = Intake(NOW)
        mapping = read_toml(self.folder / "mapping.toml", Mapping)
        self.recordings = {r.operation_id: r for r in read_hospital([self.folder], mapping, self.intake)}
        return {key: recording.journal("csv", KEY, NOW) for key, recording in self.recordings.items()}

    def events(self, key):
        return standing(fact.event for _, entry in self.read()[key] for fact in entry.facts)

    def rejections(self):
        return [(Path(file).name, row, cause) for file, row, cause in self.intake.first_rejections]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


def test_the_example_has_its_known_values(site):
    facts = Chart.of(site.events("T-1001")).facts
    expected = {
        "age_years": 71, "sex": "female", "height_cm": 162, "asa": 2, "urgency": "elective",
        "has:heart_failure": 0, "lab:haemoglobin": 129, "lab:sodium": 139, "dose:opioid": 17.5,
    }  # fmt: skip
    assert facts.items() >= expected.items()
    first = next(site.recordings["T-1001"].samples())
    assert first.observed_at == instant(datetime(2024, 6, 14, 7, 10, tzinfo=UTC))
    assert (first.heart_rate, first.nibp_sys, first.other) == (76, 142, {"temperature": 37})
    assert site.rejections() == []
    outcomes = "pain", "death-30d", "in-hospital-death", "icu-stay"
    assert [label(outcome, site.events("T-1001"), 0) for outcome in outcomes] == [True, False, False, False]
    assert [label(outcome, site.events("T-1002"), 0) for outcome in outcomes] == [False, True, True, True]


def test_a_result_is_known_only_once_it_is_reported(site):
    (lactate,) = (e for e in site.events("T-1002") if e.lab and e.lab.analyte == "lactate")
    assert lactate.known_at - lactate.occurred_at == 8 * 60_000


def test_the_order_of_rows_changes_nothing(site):
    before = site.read()
    for file in site.folder.glob("*.csv"):
        header, *rows = file.read_text().splitlines()
        file.write_text("\n".join([header, *reversed(rows)]))
    assert site.read() == before


@pytest.mark.parametrize("route", ["i.v.", "\uff29\uff36", "Iv "])
def test_an_opioid_counts_however_its_route_is_typed(site, route):
    before = site.read()
    site.edit("doses.csv", "mcg,IV", f"mcg,{route}")
    assert site.read() == before


def test_long_vitals_equal_wide_ones(site):
    before = site.read()
    header, *rows = (line.split(",") for line in (site.folder / "vitals.csv").read_text().splitlines())
    lines = [f"{r[0]},{r[1]},{name},{v}" for r in rows for name, v in zip(header[2:], r[2:], strict=True)]
    extra = ["T-1001,2024-06-14 08:10:00,Rhythm,sinus", "T-1001,2024-06-14 08:10:00,CVP,8"]
    (site.folder / "vitals.csv").write_text("\n".join(["Case No,Time,Channel,Value", *lines, *extra]))
    site.edit("mapping.toml", 'heart_rate = "HR"', '[vitals.values.channel]\nRhythm = ""\nHR = "heart_rate"')
    for field, word in (("nibp_sys", "Systolic"), ("nibp_dia", "Diastolic"), ("temperature", "Temp")):
        site.edit("mapping.toml", f'{field} = "{word}"', f'{word} = "{field}"')
    assert site.read() == before
    assert [row for _, row, cause in site.rejections() if "'CVP' is not known" in cause] == [53]
    assert len(site.rejections()) == 1


@pytest.mark.parametrize(
    ("file", "line", "cause"),
    [
        ("doses.csv", "T-9,2024-06-14 08:12:00,Fentanyl,100,mcg,IV", "'T-9' is not among the cases"),
        ("doses.csv", "T-1001,2024-06-14 08:12:00,Fentanyl,100,mcg,IV", "repeats an earlier one"),
        ("doses.csv", "T-1001,2024-06-14 08:15:00,Fentanyl,2,mL,IV", "needs a unit of mass"),
        ("doses.csv", "T-1001,2024-06-14 08:15:00,Fentanyl,100,,IV", "fentanyl came in ''"),
        ("doses.csv", "T-1001,2024-06-14,Fentanyl,100,mcg,IV", "has no time of day"),
        ("doses.csv", "T-1001,2024-06-14 08:15:00,Fentanyl,,mcg,IV", "has no amount"),
        ("labs.csv", "004417,2024-05-29 10:12:00,,Hb,129,g/dL", "haemoglobin 1290 is outside"),
        ("labs.csv", "004417,2024-05-29 10:12:00,,Hb,<5,g/dL", "'<5' is not a number"),
        ("labs.csv", "4417,2024-05-29 10:12:00,,Hb,12,g/dL", "patient '4417' is not among the cases"),
        ("labs.csv", "004417,2023-05-29 10:12:00,,Hb,12,g/dL", "no operation within 30 days"),
        ("labs.csv", "004417,,,Hb,12,g/dL", "has no time"),
        ("labs.csv", ",2024-05-29 10:12:00,,Hb,12,g/dL", "has no patient_id"),
        ("vitals.csv", "T-1001,2042-06-14 08:10:00,76,,,,", "in the future"),
        ("vitals.csv", "T-1001,2023-06-14 08:10:00,76,,,,", "days away from the operation"),
        ("pain.csv", "T-1001,2024-06-14 09:12:00,60", "outside 0 to 10"),
        ("cases.csv", "T-1001,,,,,,,,,,,2024-06-15 08:05:00", "already in"),
        ("cases.csv", "T-1003", "no time in theatre"),
        ("outcomes.csv", "T-1001,5,,,", "already in an earlier row"),
    ],
)
def test_a_bad_row_is_listed_and_costs_nothing_else(site, file, line, cause):
    before = site.read()
    site.append(file, line)
    assert site.read() == before
    ((name, row, said),) = site.rejections()
    assert (name, row) == (file, len((site.folder / file).read_text().splitlines()))
    assert cause in said


def test_a_bad_cell_costs_only_itself(site):
    site.edit("mapping.toml", 'height_cm = "m"', "")
    site.edit("cases.csv", ",F,", ",W,")
    site.edit("cases.csv", "2024-06-04 00:25", "2024-06-03 00:25")
    facts = Chart.of(site.events("T-1001")).facts
    assert (facts["weight_kg"], facts.get("height_cm"), facts.get("sex")) == (78.5, None, None)
    causes = " ".join(cause for *_, cause in site.rejections())
    assert all(
        words in causes for words in ("is it in metres?", "[cases.values.sex]", "awake is out of order")
    )


@pytest.mark.parametrize(
    ("old", "new"), [(",2024-06-13,\n", ",13th,\n"), (",2024-06-13,\n", ",2023-06-13,\n")]
)
def test_a_death_that_cannot_be_read_is_not_a_survival(site, old, new):
    site.edit("outcomes.csv", old, new)
    assert label("in-hospital-death", site.events("T-1002"), 0) is None


@pytest.mark.parametrize(("old", "new"), [("T-1001,0", "T-1001,#DIV/0!"), ("2024-07-26", "July")])
def test_another_bad_outcome_does_not_cost_the_discharge(site, old, new):
    site.edit("outcomes.csv", old, new)
    assert label("in-hospital-death", site.events("T-1001"), 0) is False
    assert len(site.rejections()) == 1


@pytest.mark.parametrize(
    ("cells", "urgency"), [("III-E,", "urgent"), ("ASA 3,", None), ("3E,Routine", "elective")]
)
def test_an_asa_class_with_an_e_is_urgent_unless_the_table_says_otherwise(site, cells, urgency):
    site.edit("cases.csv", "2,Routine", cells)
    facts = Chart.of(site.events("T-1001")).facts
    assert (facts["asa"], facts.get("urgency")) == (3, urgency)


def test_a_folder_s_files_may_be_named_with_a_star(site):
    site.read()
    mapping = read_toml(site.folder / "mapping.toml", Mapping)
    named = read_hospital(site.folder.glob("*"), mapping, Intake(NOW))
    assert {r.operation_id: r.events for r in named} == {k: r.events for k, r in site.recordings.items()}


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("mapping.toml", 'timezone = "Europe/London"', "", "set timezone"),
        ("mapping.toml", "Europe/London", "London", "not a time zone"),
        ("mapping.toml", "age_years =", "age =", r"\[cases\] has no field age"),
        ("mapping.toml", 'temperature = "F"', 'temperature = "K"', "temperature came in 'K'"),
        ("mapping.toml", 'temperature = "F"', 'temp = "F"', r"\[vitals.units\] names temp"),
        ("mapping.toml", "[pain.columns]", '[pain]\nfile = "nrs*"\n[pain.columns]', "no file is named nrs"),
        ("vitals.csv", "HR", "Pulse rate", "no column 'HR'"),
        ("cases.csv", "004417", "4.41701E+11", "has lost digits"),
        ("pain.csv", "2024-06-04 00:45", "04/06/2024 00:45", "day-first or month-first"),
    ],
)
def test_what_would_spoil_every_row_stops_the_import(site, file, old, new, message):
    site.edit(file, old, new)
    with pytest.raises(InvalidInput, match=message):
        site.read()


@pytest.mark.parametrize(
    ("dates", "died"),
    [
        ("2024-06-13 14:00,2024-06-13", True),
        ("2024-06-13,2024-06-14", False),
        ("2024-06-13 14:00,2024-06-13 22:00", False),
    ],
)
def test_a_death_on_the_day_of_discharge(site, dates, died):
    site.edit("outcomes.csv", "2024-06-13,2024-06-13", dates)
    assert label("in-hospital-death", site.events("T-1002"), 0) is died


def test_dates_written_as_midnights_are_not_known_at_midnight(site):
    header = "MRN,Collected,Test,Result,Unit"
    (site.folder / "labs.csv").write_text(f"{header}\n009230,2024-06-03 00:00:00,Hb,9,g/dL\n")
    (result,) = (e for e in site.events("T-1002") if e.lab)
    assert result.known_at == instant(datetime(2024, 6, 3, 23, tzinfo=UTC)) - 1


def test_pre_operative_labs_and_other_factors_in_the_case_table(site):
    (site.folder / "cases-july.csv").write_text(
        (site.folder / "cases.csv").read_text().replace("T-100", "J-")
    )
    site.edit("mapping.toml", "[cases.units]", '[cases.units]\n"lab:albumin" = "g/L"')
    site.edit("mapping.toml", 'age_years = "Age"', '"lab:albumin" = "Weight"\n"measure:frailty" = "Age"')
    assert Chart.of(site.events("J-2")).facts.items() >= {"lab:albumin": 66, "measure:frailty": 84}.items()


def test_columns_and_files_that_were_not_read_are_named(site):
    site.edit("cases.csv", "ASA", "ASA grade")
    site.append("blood.csv", "a,b")
    site.read()
    notes = "\n".join(site.intake.notes)
    assert "not read: ASA grade" in notes
    assert "blood.csv was not read" in notes


def test_importing_again_does_not_bring_an_erased_patient_back(site, tmp_path):
    def run(*command):
        env = {"PERIOP_PSEUDONYM_KEY": KEY.decode(), "PERIOP_DATABASE": f"sqlite:///{tmp_path}/a.db"}
        return CliRunner().invoke(app, list(map(str, command)), env=env).output

    command = "import", "csv", site.folder, "--mapping", site.folder / "mapping.toml"
    run(*command)
    with Archive.open(f"sqlite:///{tmp_path}/a.db").engine.begin() as connection:
        mark_erased(connection, ["T-1001"], NOW)
        delete_operations(connection, ["T-1001"])
    assert run(*command).startswith("0 operations archived, 1 already there, 1 left out as erased")


def test_importing_twice_changes_nothing_and_other_content_is_refused(site, tmp_path):
    def run(*flags, key=None):
        command = ["import", "csv", str(site.folder), "--mapping", str(site.folder / "mapping.toml"), *flags]
        env = {"PERIOP_PSEUDONYM_KEY": key or KEY.decode(), "PERIOP_DATABASE": f"sqlite:///{tmp_path}/a.db"}
        return CliRunner().invoke(app, [*command, "--json"], env=env)

    assert json.loads(run().output)["added"] == 2
    site.append("pain.csv", "=HYPERLINK(1),2024-06-14 09:12:00,1")
    report = json.loads(run("--rejected", str(tmp_path / "rejected.csv")).output)
    assert (report["added"], report["unchanged"], report["rejected"]) == (0, 2, 1)
    assert (tmp_path / "rejected.csv").read_text().splitlines()[1].endswith("is not among the cases")
    assert "name a new file" in str(run("--rejected", str(site.folder / "cases.csv")).exception)
    site.edit("pain.csv", ",6", ",3")
    assert "(T-1001)" in str(run().exception)
    assert run(key="another key, just as long").exception.reason == "key-changed"
