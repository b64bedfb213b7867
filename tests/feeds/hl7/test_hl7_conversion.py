"""What messages mean: readings, results, admissions, cases and doses."""

from itertools import permutations

import pytest

from periop.feeds.hl7.site import Site
from periop.schemas import his
from periop.schemas.checks import checked
from periop.schemas.outcomes import OUTCOMES
from periop.schemas.record import InvalidInput
from periop.schemas.timeline import Timeline, standing
from periop.streams.engine.chart import Chart
from support.hospital import NOW, PID, at, channels, cuff, heart_rate, message, obx, oru, read, reasons, siu


def values(*rows, sender="APP", **site):
    samples = read(oru(*rows, sender=sender), **site).samples
    return {name: value for sample in samples for name, value in channels(sample).items()}


def events(*messages, **site):
    return standing(event for data in messages for event in read(data, **site).events.values())


def bodies(*messages, **site):
    return [event.body for event in events(*messages, **site)]


def later(minutes):
    return f"2024010112{minutes:02}00+0000"


@pytest.mark.parametrize(
    ("by", "codes"),
    [
        ("nibp", "150021^^MDC 150022^^MDC 150023^^MDC"),
        ("nibp", "150301 150302 150303"),
        ("nibp", "76534-7^^LN 76535-4^^LN 76536-2^^LN"),
        ("nibp", "0002-4a05^^MDIL 0002-4A06^^MDIL 0002-4a07^^MDIL"),
        ("nibp", "170^Sys 171^Dia 172^Mean"),
        ("nibp", "NBP_S^^local NBP_D^^local x^^L^8502-7&1^^LOINC"),
        ("art", "150033^^MDC 150034^^MDC 150035^^MDC"),
        ("art", "150037^^MDC 150038^^MDC 150039^^MDC"),
        ("art", "76215-3^^LN 76213-8^^LN 76214-6^^LN"),
        ("art", "0002-4a15^^MDIL 0002-4a12^^MDIL 0002-4a17^^MDIL"),
        ("art", "500^Sys 502^Dia 501^Mean"),
        ("art", "ART_S^^local^8480-6&1^^LOINC ART_D^^local^8462-4&1^^LOINC ART_M^^local"),
    ],
)
def test_each_family_of_pressure_codes(by, codes):
    rows = [
        obx(code.replace("_", " "), value) for code, value in zip(codes.split(), (120, 80, 93), strict=True)
    ]
    assert values(*rows, sender="Mindray") == {f"{by}_sys": 120, f"{by}_dia": 80, f"{by}_mean": 93}


def test_a_code_counts_only_in_its_own_system():
    assert values(obx("101^Sodium", 140), obx("147842^^99LAB", 70), obx("1^MDC_ECG_HEART_RATE^MDC", 70)) == {}


def test_a_pressure_that_does_not_say_cuff_or_line_needs_the_site_file():
    row = obx("8480-6^^LN", 120, "mm[Hg]")
    assert reasons(read(oru(row))) == ["cuff-or-line"]
    assert values(row, codes={"8480-6": "art_sys"}) == {"art_sys": 120}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (obx("150021", 16, "265987^MDC_DIM_KILO_PASCAL^MDC"), {"nibp_sys": 120.01}),
        (obx("150021", 16, "0004-0f03^kPa^MDIL"), {"nibp_sys": 120.01}),
        (obx("150021", 16), {}),
        (obx("150021", 120, "cm[H2O]"), {}),
        (obx("150344", 98.6, "[degF]"), {"temperature": 37}),
        (obx("150344", "36,8", "Cel"), {"temperature": 36.8}),
        (obx("HR^^local", "=^65", "/min^^ISO+", kind="SN"), {"heart_rate": 65}),
        (obx("BP", "140/90", kind="ST"), {"nibp_sys": 140, "nibp_dia": 90}),
        (obx("BP", "^140^/^90", kind="SN"), {"nibp_sys": 140, "nibp_dia": 90}),
        (obx("BP", "140/90 (107)", kind="ST"), {"nibp_sys": 140, "nibp_dia": 90, "nibp_mean": 107}),
        *(
            (heart_rate(gap), {})
            for gap in ["-999", "-100", "-1", "0", "***", " ", '""', "(75)", "nan", "999"]
        ),
        *((heart_rate(flag=flag), {}) for flag in ["INV", "H~NAV", "DEMO", "TEST", "QUES", "CAL", "EARLY"]),
        *((heart_rate(flag=flag), {"heart_rate": 70}) for flag in ["H", "LL~PM", "N"]),
        *((heart_rate(status=status), {}) for status in "XDWI"),
        *((heart_rate(status=status), {"heart_rate": 70}) for status in ["R", "F", ""]),
    ],
)
def test_units_gaps_and_flags(row, expected):
    assert values(row, codes={"BP": "nibp"}) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("reading", [(2047, 238, 90), (2047, 80, 90), (120, 238, 90), (70, 110, 90)])
def test_an_aborted_cuff_cycle_gives_no_pressure_at_all(reading):
    assert values(*cuff(*reading), heart_rate()) == {"heart_rate": 70}


def test_a_cuff_reading_is_a_sample_of_its_own_under_the_time_of_its_cycle():
    conversion = read(oru(heart_rate(), *cuff(120, 80, time="20240101095000"), time="20240101100100"))
    assert [(sample.observed_at, channels(sample)) for sample in conversion.samples] == [
        (at("2024-01-01T10:01Z"), {"heart_rate": 70}),
        (at("2024-01-01T09:50Z"), {"nibp_sys": 120, "nibp_dia": 80}),
    ]
    assert len(read(oru(heart_rate(), *cuff(120, 80))).samples) == 2


def test_of_two_sources_the_preferred_one_is_used():
    rows = heart_rate(60, path="1.7.40.1"), heart_rate(87, path="1.7.4.1")
    assert (values(*rows), values(*rows, prefer=["1.7.4"])) == ({"heart_rate": 60}, {"heart_rate": 87})
    assert values(heart_rate(400), heart_rate(87)) == {"heart_rate": 87}
    assert values(obx("149546", 61), obx("149530", 63), obx("149522", 62)) == {"pulse": 63}


def test_a_gateway_may_send_several_patients_in_one_message():
    data = oru(heart_rate(61), "PID|||P2", "OBR|1", heart_rate(62), "PID", "PV1||I|OR^5", heart_rate(63))
    assert [(s.patient_id, s.location, s.heart_rate) for s in read(data).samples] == [
        ("P1", "OR^3", 61), ("P2", None, 62), (None, "OR^5", 63),
    ]  # fmt: skip


def test_one_patients_bad_bed_costs_the_next_patient_nothing():
    conversion = read(oru(heart_rate(61), "PID|||P2", "OBR|1", heart_rate(62), bed="PV1||I|" + "x" * 300))
    assert [(sample.patient_id, sample.heart_rate) for sample in conversion.samples] == [("P2", 62)]
    assert reasons(conversion) == ["bad-text"]


@pytest.mark.parametrize(
    ("bed", "site", "expected"),
    [
        ("^^ICU&Bed5&0&0", {}, "^^ICU&Bed5&0&0"),
        ("OR^3^^EAST", {"locations": {"OR^3": "T3"}}, "T3"),
        ("OR^3^^EAST", {"locations": {"OR^3": "T3", "OR^3^^EAST": "E3"}}, "E3"),
        ("", {"devices": {"APP": "T4"}}, "T4"),
        ("", {"feed": [{"address": "192.0.2.0/24", "location": "T5"}]}, "T5"),
        ("^^^", {"feed": [{"address": "192.0.2.8", "location": "T5"}]}, None),
    ],
)
def test_a_sample_finds_its_place(bed, site, expected):
    [sample] = read(oru(heart_rate(), bed=f"PV1||I|{bed}"), peer="192.0.2.7", **site).samples
    assert sample.location == expected


@pytest.mark.parametrize(
    ("ids", "authority", "expected"),
    [
        ("9^^^SSA^SS~7^^^B^PI~8^^^A^MR", "", ["8"]),
        ("9^^^SSA^SS~7^^^B^PI", "", ["7"]),
        ("8^^^A^MR~7^^^B&1.2&ISO^MR", "B", ["7"]),
        ("7", "B", ["7"]),
        ("8^^^A^MR", "B", []),
    ],
)
def test_the_sites_own_patient_id_is_used(ids, authority, expected):
    conversion = read(oru(heart_rate(), patient=f"PID|||{ids}"), patient_authority=authority)
    assert [sample.patient_id for sample in conversion.samples] == expected


@pytest.mark.parametrize(
    ("row", "analyte", "value"),
    [
        (obx("1751-7^^LN", 3.5, "g/dL"), "albumin", 35),
        (obx("3094-0^^LN", 28, "mg/dL"), "urea", 10),
        (obx("14937-7^^LN", 10, "mmol/L"), "urea", 10),
        (obx("3091-6^^LN", 60, "mg/dL"), "urea", 10),
        (obx("2160-0^^LN", 1, "mg/dL"), "creatinine", 88.4),
        (obx("59260-0^^LN", 8, "mmol/L"), "haemoglobin", 128.8),
        (obx("6690-2^^LN", 7, "10^9/L"), "wbc", 7),
        (obx("777-3^^LN", 200, "x10\\S\\3/uL"), "platelets", 200),
        (obx("1922-4^^LN", 4, "mmol/L"), "base_excess", -4),
        (obx("2019-8^^LN", 5.33, "kPa"), "pco2", 39.98),
        (obx("777-3^^LN", "<7", "10*9/L"), "platelets", 7),
        (obx("2345-7^^LN", ">^600", "mg/dL", kind="SN"), "glucose", 33.31),
    ],
)
def test_results_come_out_in_standard_units(row, analyte, value):
    [result] = bodies(oru(row))
    assert (result.analyte, result.value) == (analyte, pytest.approx(value, abs=0.02))


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([obx("718-7^^LN", 13)], "unknown-unit"),
        ([obx("788-0^^LN", 44, "fL")], "unknown-unit"),
        ([obx("777-3^^LN", "210,000", "/uL")], "ambiguous-number"),
        ([obx("777-3^^LN", "^100^-^200", "10*9/L", kind="SN")], "not-a-number"),
        ([obx("11557-6^^LN", 50, "mm[Hg]"), "SPM|1|||BLDV"], "venous"),
        ([obx("29463-7^^LN", 150)], "unknown-unit"),
    ],
)
def test_a_doubtful_result_is_not_guessed_at(rows, reason):
    conversion = read(oru(*rows))
    assert (conversion.records, reasons(conversion)) == ([], [reason])


def test_a_specimen_may_come_before_its_order():
    venous, arterial = (obx("11557-6^^LN", value, "mm[Hg]") for value in (50, 40))
    data = message("OUL^R22", PID, "SPM|1|||BLDV", "OBR|1||A", venous, "SPM|2|||BLDA", "OBR|2||B", arterial)
    assert bodies(data) == [his.LabResult("pco2", 40, "mmHg")]


def test_a_blood_gas_saturation_is_not_an_oximeter_reading():
    conversion = read(oru(obx("2708-6^^LN", 91, "%"), obx("2019-8^^LN", 40, "mm[Hg]")))
    assert [record.lab.analyte for record in conversion.records] == ["sao2", "pco2"]


def potassium(value, status, minute, order="L1", **header):
    return oru(
        obx("2823-3^^LN", value, "mmol/L", status=status),
        order=order,
        time=later(0),
        sent=later(minute),
        **header,
    )


@pytest.mark.parametrize("order", ["L1", ""])
@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([(4.0, "P", 1), (4.1, "F", 2), (4.2, "C", 3)], [4.2]),
        ([(4.1, "F", 2), (4.0, "P", 3)], [4.1]),
        ([(4.9, "F", 2), (4.2, "C", 2)], [4.2]),
        ([(4.9, "F", 2), (4.2, "", 2)], [4.2]),
        ([(4.9, "F", 2), (4.2, "", 3)], [4.2]),
        ([(4.1, "F", 2), (4.1, "F", 9)], [4.1]),
        ([(4.1, "F", 2), ("", "D", 3)], []),
        ([(4.1, "F", 2), (4.1, "W", 3)], []),
        ([(7.1, "F", 2), ("haemolysed", "C", 3)], []),
        ([(4.1, "F", 2), ("", "I", 3)], [4.1]),
    ],
)
def test_corrections_and_retries_never_make_a_second_result(history, expected, order):
    for arrival in permutations(history):
        assert [lab.value for lab in bodies(*(potassium(*each, order) for each in arrival))] == expected


def test_other_orders_and_patients_are_other_results():
    messages = potassium(4, "F", 1), potassium(4, "F", 1, "L2"), potassium(4, "F", 1, patient="PID|||P2")
    assert len(bodies(*messages)) == 3


def test_a_retry_gives_the_same_events_whenever_it_comes():
    data = potassium(4, "F", 1)
    assert read(data, NOW).records == read(data, NOW + 3_600_000).records != []


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (obx("97816-3^^LN", "III E", kind="ST"), his.Assessment(3, his.Urgency.URGENT)),
        (obx("97816-3^^LN", "2^Mild systemic disease^L", kind="CWE"), his.Assessment(2)),
        (obx("72514-3^^LN", 0), his.PainScore(0)),
        (obx("72514-3^^LN", "7/10", kind="ST"), his.PainScore(7)),
        (obx("8302-2^^LN", 70, "[in_i]"), his.PatientFacts(height_cm=177.8)),
        (obx("29463-7^^LN", 154, "[lb_av]"), his.PatientFacts(weight_kg=69.8532)),
        (obx("EBL", 0.3, "L"), his.Fluid(his.FluidKind.BLOOD_LOSS, 300)),
        (obx("CCF", "N"), his.Assessment(comorbidities={"heart_failure": False})),
    ],
)
def test_flowsheet_rows(row, expected):
    assert bodies(oru(row), codes={"EBL": "fluid:blood_loss", "CCF": "has:Heart Failure"}) == [expected]


def adt(trigger, *segments, born="", died="|", **header):
    return message(f"ADT^{trigger}", f"{PID}||||{born}|{'|' * 21}{died}", *segments, **header)


@pytest.mark.parametrize(
    ("born", "ages"),
    [("19600101", [64]), ("19600102", [63]), ("20230701", [0.5]), ("18991230", []), ("x", [])],
)
def test_age_is_sent_in_place_of_the_birth_date(born, ages):
    assert [facts.age_years for facts in bodies(adt("A01", born=born))] == ages


def test_discharges_and_deaths():
    home, expired = (f"PV1{'|' * 19}V1{'|' * 17}{disposition}" for disposition in ("01", "20"))
    assert bodies(adt("A03", home)) == [his.Discharge(True)]
    assert set(bodies(adt("A03", expired))) == {his.Discharge(False), his.Death(True)}
    assert bodies(adt("A03", expired), adt("A13", home, sent=later(5))) == []
    [death] = events(adt("A08", died="202312301015|Y"))
    assert (death.death, death.occurred_at) == (his.Death(), at("2023-12-30T10:15Z"))
    assert reasons(read(adt("A08", died="|Y"))) == ["no-death-time"]


def test_each_patient_of_an_admission_message_keeps_their_own_facts():
    data = message("ADT^A40", "PID|||P1|||||F", "MRG|P0", "PID|||P3|||||M", "MRG|P2")
    assert {(event.patient_id, event.body) for event in events(data)} == {
        ("P1", his.PatientFacts(sex=his.Sex.FEMALE)), ("P1", his.PatientMerge("P0")),
        ("P3", his.PatientFacts(sex=his.Sex.MALE)), ("P3", his.PatientMerge("P2")),
    }  # fmt: skip


def tracking(name, time, **fields):
    return obx(name, time, kind="DTM", **fields)


def test_milestones_are_corrected_and_withdrawn():
    first = siu("S14", tracking("In Room", "202401011100"), tracking("Incision", "202401011130"))
    second = siu(
        "S14", tracking("In Room", "202401011105"), tracking("Incision", '""'), tracking("Out of Room", ""),
        room="OR^4", control="2",
    )  # fmt: skip
    [event] = events(second, first)
    assert (event.operation_id, event.patient_id, event.occurred_at) == ("C1", "P1", at("2024-01-01T11:05Z"))
    assert event.milestone == his.Milestone(his.Step.IN_ROOM, "OR^4")


def test_a_ward_or_pool_in_pv1_is_not_taken_for_the_theatre_or_the_bay():
    data = siu(
        "S14", "PV1||I|POOL", tracking("7^Wheels In", "202401011100"), tracking("R", "202401011150"), room=""
    )
    assert [step.location for step in bodies(data, milestones={"R": "in_recovery"})] == [None, None]
    assert [step.location for step in bodies(data, theatre_from_pv1=True)] == ["POOL"]


def test_an_update_after_waking_leaves_the_booking_in_the_score():
    service = "AIS|1||H07|202401011145"
    booking = siu("S12", obx("booking:anaesthesia^^99PERIOP", "general"), service, sent="202401010700+0000")
    charted = events(booking, siu("S14", tracking("Awake", "202401011130"), service))
    facts = Chart.of(charted, Timeline.of(charted).horizon(OUTCOMES["pain"].horizon.phase)).facts
    assert facts == {"procedure": "h07", "anaesthesia": "general"}


def test_booking_a_cancelled_case_again_undoes_the_cancellation():
    history = siu("S12"), siu("S15", sent=later(1)), siu("S12", sent=later(2))
    assert [Timeline.of(events(*history[:n])).phase for n in (1, 2, 3)] == ["BOOKED", "CANCELLED", "BOOKED"]


def rxa(drug, amount, unit, time="202401011100", completion="CP", action=""):
    return f"RXA|0|1|{time}||{drug}|{amount}|{unit}{'|' * 13}{completion}|{action}"


def ras(*segments, **header):
    return message("RAS^O17", PID, "ORC|RE|O1", *segments, **header)


def test_doses_that_were_given_count_once():
    fentanyl = "4337^fentaNYL citrate 50 mcg/mL^RXNORM"
    given = ras(
        rxa(fentanyl, 50, "mcg"), rxa(fentanyl, 25, "mcg", "202401011130"), "RXR|IVP",
        rxa("M1", 10, "mg"), "RXR|PO^Oral",
        rxa(fentanyl, 100, "mcg", "202401011140", "NA"), rxa("remifentanil", 5, "ug/min"),
    )  # fmt: skip
    assert reasons(read(given)) == ["not-given", "unknown-unit"]
    deleted = ras(rxa(fentanyl, 25, "mcg", "202401011130", action="D"), sent=later(5))
    for messages, opioid in [((given, given), 7.5), ((deleted, given), 5)]:
        charted = [checked(event, NOW * 2, b"") for event in events(*messages, drugs={"M1": "morphine"})]
        facts = Chart.of(charted).facts
        assert (facts["dose:opioid"], facts["dose:morphine"]) == (pytest.approx(opioid), 10)


@pytest.mark.parametrize("kind", ["NMD^N02", "ORU^R40", "ORU^W01", "RDE^O11", "DFT^P03"])
def test_other_traffic_is_skipped_without_fault(kind):
    conversion = read(message(kind, PID, heart_rate()))
    assert (conversion.records, conversion.faults, reasons(conversion)) == ([], [], ["not-used"])


def test_a_feed_adds_to_the_sites_settings():
    site = {"timezone": "UTC", "codes": {"A": "spo2"}}
    site["feed"] = [{"application": "EAST", "timezone": "Asia/Tokyo", "codes": {"B": "pulse"}}]
    east, west = (
        read(oru(obx("A", 98), obx("B", 70), sender=sender, sent="202401011200"), **site).samples[0]
        for sender in ("EAST", "WEST")
    )
    assert (channels(east), channels(west)) == ({"spo2": 98, "pulse": 70}, {"spo2": 98})
    assert west.observed_at - east.observed_at == 9 * 3_600_000


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"timezone": "London"}, "not an IANA time zone"),
        ({"time_zone": "UTC"}, "unknown field `time_zone`"),
        ({"codes": {"A": "heartrate"}}, "'heartrate' is none of .*heart_rate"),
        ({"codes": {"A": "lab:"}}, "is none of"),
        ({"milestones": {"A": "asleep"}}, "'asleep' is none of .*in_room"),
        ({"drugs": {"A": "lab:x"}}, "generic name or fluid"),
        ({"location": "OR-1"}, "one bed"),
        ({"feed": [{"timezone": "UTC"}]}, "needs an application"),
        ({"feed": [{"address": "monitor"}]}, "IPv4 or IPv6"),
        ({"encoding": "klingon"}, "not an encoding"),
    ],
)
def test_a_mistake_in_the_site_file_is_named(table, cause):
    with pytest.raises(InvalidInput, match=cause):
        Site(table)
