"""Public sample messages through `periop hl7 parse`. The expected values are model-labelled."""

import json
import tomllib
from unittest.mock import ANY

import pytest
from typer.testing import CliRunner

from periop.app.cli import app
from periop.feeds.hl7.site import Site

IDS = ("type", "event_id", "revision", "recorded_at", "device_id")


def vitals(time, patient, location=None, **values):
    return {"observed_at": time, "patient_id": patient, **values} | (
        {"location": location} if location else {}
    )


def fact(time, patient, **body):
    return {"occurred_at": time, "patient_id": patient} | {name.rstrip("_"): v for name, v in body.items()}


def labs(time, patient, **results):
    return [
        fact(time, patient, lab={"analyte": name, "value": pytest.approx(value, abs=0.01), "unit": unit})
        for name, (value, unit) in results.items()
    ]


def nibp(*values):
    return dict(zip(("nibp_sys", "nibp_dia", "nibp_mean"), values, strict=True))


def booked(time):
    booking = {"procedure": "76164006", "location": "055^Room01", "scheduled_at": "2021-09-24T07:15:00Z"}
    return [
        fact(time, "PATID1234", operation_id="36996", booking=booking),
        {**fact(time, "PATID1234", operation_id="36996"), "patient": {"age_years": 33, "sex": "MALE"}},
    ]


def person(time, patient, **facts):
    return {**fact(time, patient), "patient": facts}


CELLS, CBC_AT = "10*9/L", "2014-10-06T01:30:00Z"
# By file: the records, and what standard error must say. Local times are New York's.
EXPECTED = {
    "adt-ms-a01": ([person("2005-01-09T21:55:02Z", "10006579", age_years=80, sex="MALE")], ""),
    "adt-ms-a40-merge": ([
        person("2019-04-23T12:46:37Z", "12345", age_years=1, sex="FEMALE"),
        fact("2019-04-23T12:46:37Z", "12345", merge={"former_patient_id": "56789"}),
    ], ""),
    "alarm-ihe-mindray-r40": ([], "an alarm"),
    "alarm-nist-tachy-r40": ([], "an alarm"),
    "assoc-ihe-begin": ([], "links a device to a patient"),
    "assoc-ihe-end": ([], "links a device to a patient"),
    "drug-hapi-ras": ([
        fact(f"2017-12-09T{hour}:10:55Z", "7000135",
             dose={"drug": f"{drug}|http://acme.org/meds", "amount": amount, "unit": "mg"})
        for hour, drug, amount in [("08", "0001|Tylenol", 10), ("09", "0002|Advil", 20)]
    ], ""),
    "drug-ms-rde-order": ([], "an order"),
    "lab-ms-cbc-final": (
        labs(CBC_AT, "10006579", wbc=(8.2, CELLS), haematocrit=(39.7, "%"), platelets=(220, CELLS)), "'g/l-1'"
    ),
    "lab-ms-cbc-preliminary": (
        labs(CBC_AT, "10006579", haematocrit=(40.1, "%"), platelets=(221, CELLS)), "pending"
    ),
    "lab-ms-glucose-sn": (labs("2002-02-15T01:30:00Z", "555-44-4444", glucose=(10.1, "mmol/L")), ""),
    "lab-ms-nist-cbc": (labs(
        "2011-01-03T22:34:28Z", "PATID1234",
        haematocrit=(41, "%"), wbc=(105.6, CELLS), platelets=(210, CELLS), rdw=(10.5, "%"),
    ), "'g/mL'"),
    "mon-ihe-gateway-nibp": (
        [vitals("2011-06-02T04:58:42Z", "12345", "COLWELL^^SOLAR", **nibp(111, 60, 80), pulse=63)], ""
    ),
    "mon-ihe-philips-pcd01": ([], "accept_status_x"),
    "mon-ipf-aware-gateway": ([vitals(
        "2008-12-11T19:45:00Z", "AB60001", "3 WEST ICU^3001^1",
        heart_rate=60, art_sys=120, art_dia=80, art_mean=92, pulse=60,
    )], "150047"),
    "mon-ipf-continua-bp": ([vitals("2009-08-13T09:57:15Z", "789567", **nibp(120, 80, 100))], ""),
    "mon-ipf-continua-oximeter": ([vitals("2009-07-15T07:07:07Z", "789567", spo2=80.5)], "waveform"),
    "mon-ipf-continua-scale": ([
        person("2009-08-15T07:07:07Z", "789567", weight_kg=80),
        person("2009-08-15T07:07:07Z", "789567", height_cm=180),
    ], ""),
    "mon-ipf-pcd01-bp": ([vitals("2009-08-13T04:57:15Z", "789567", **nibp(120, 80, 100))], "[clock]"),
    "mon-nist-mindray-ge-art": ([vitals(
        "2018-01-15T22:17:14Z", "HO2009001", "HO Surgery^OR^1", art_sys=108, art_dia=73, art_mean=91, pulse=82
    )], ""),
    "mon-urhl7-philips": (
        [vitals(ANY, "E12345", "8-3600^^8-3604&4&1", spo2=98, heart_rate=87, pulse=87)], "no observation time"
    ),
    "pump-nist-start-r42": ([], "a pump event"),
    "siu-ms-s12-book": (booked("2021-09-14T09:05:00Z"), ""),
    "siu-ms-s13-reschedule": (booked("2021-09-20T09:11:00Z"), ""),
    "siu-ms-s15-cancel": (
        [fact("2021-09-23T09:11:00Z", "PATID1234", operation_id="36996", cancellation={})], ""
    ),
}  # fmt: skip


@pytest.fixture
def parse(data):
    def run(*names, options=("--timezone", "America/New_York")):
        files = [str(data / "hl7" / f"{name}.hl7") for name in names]
        result = CliRunner().invoke(app, ["hl7", "parse", *files, *options], catch_exceptions=False)
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr, result.exit_code

    return run


def without_ids(records):
    return [{name: value for name, value in record.items() if name not in IDS} for record in records]


def test_every_sample_has_its_expected_values(data):
    assert {file.stem for file in (data / "hl7").glob("*.hl7")} == EXPECTED.keys()


@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_gives_its_values(parse, name):
    records, said, code = parse(name)
    assert (without_ids(records), code) == (EXPECTED[name][0], 0)
    assert EXPECTED[name][1] in said


def test_a_site_can_take_readings_that_are_marked_invalid(parse, tmp_path):
    (site := tmp_path / "site.toml").write_text("accept_status_x = true")
    records, said, _ = parse("mon-ihe-philips-pcd01", options=["--site", str(site)])
    whose = "HO2009001", "HO Surgery^OR^1"
    assert without_ids(records) == [
        vitals("2015-01-22T11:50:00Z", *whose, **nibp(117, 82, 90)),
        vitals("2015-01-22T18:26:56Z", *whose, heart_rate=80, spo2=99, other={"resp_rate": 30}),
    ]
    assert "6.6 hours old" in said


@pytest.mark.parametrize(
    ("names", "about"),
    [
        (["lab-ms-cbc-preliminary", "lab-ms-cbc-final"], "platelets"),
        (["siu-ms-s12-book", "siu-ms-s13-reschedule", "siu-ms-s15-cancel"], "booking:"),
    ],
)
def test_later_messages_revise_one_fact(parse, names, about):
    records = [record for record in parse(*names)[0] if about in str(record)]
    assert len({record["event_id"] for record in records}) == 1
    revisions = [record["revision"] for record in records]
    assert len(revisions) == len(names) and revisions == sorted(set(revisions))


def test_local_times_without_a_zone_are_refused(parse):
    records, said, code = parse("mon-ipf-aware-gateway", options=[])
    assert (records, code) == ([], 1) and "--timezone" in said


def test_unmapped_codes_paste_into_a_site_file(parse):
    said = parse(*EXPECTED)[1]
    table = tomllib.loads(said[said.index("# For the site file") :])
    assert Site(table).default.codes["0002-4261"] == "ignore"
