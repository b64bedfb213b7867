import numpy as np
import pytest
from msgspec.structs import replace

from periop.models.inputs import InputSpec
from periop.schemas import his
from periop.schemas.checks import checked
from periop.schemas.outputs import AlertCause, AlertEvent, NoScore, Notice, SetupEvent, Trigger, Unused
from periop.schemas.record import InvalidInput
from periop.schemas.samples import Span
from periop.schemas.timeline import Phase
from periop.streams.engine import Engine, EngineSettings
from periop.streams.engine.chart import Chart
from periop.streams.engine.operation import Operation
from support.theatre import (
    FACTS,
    KEY,
    Probe,
    clock,
    event,
    facts,
    minute,
    numbered,
    only,
    risks,
    step,
    vitals,
)

NAN = np.nan


def run(*entries, model=None, **settings):
    model = model or Probe()
    return Engine([model], settings=EngineSettings(**settings)).fold(numbered(entries)), model.seen


def notices(outputs):
    return [(notice.reason, notice.subject, notice.count) for notice in only(Notice, outputs)]


def test_each_closed_bin_is_scored_with_its_medians():
    outputs, seen = run(vitals(0, 5, heart_rate=60), vitals(5, 11, heart_rate=[80, 90, 250] * 4))
    assert [(e.event_time, e.trigger) for e in risks(outputs)] == [
        (minute(5), Trigger.BIN_CLOSED),
        (minute(10), Trigger.BIN_CLOSED),
    ]
    assert seen[-1].bins[:, 0].tolist() == [60, 165]  # of the minutes' medians: 85, 165, 170, 85, 165
    assert risks(outputs)[-1].missing == ("asa", "nibp_sys", "dose:opioid", "lab:lactate")


def test_artefacts_are_left_out_and_reported():
    rates = [0, -999, 2047, np.inf, 70, 70, 70, 70, 70, 70, 70]
    outputs, seen = run(
        vitals(0, 5.5, heart_rate=rates, nibp_sys=[2047] + [NAN] * 10, nibp_dia=[138] + [NAN] * 10)
    )
    np.testing.assert_equal(seen[-1].bins[0, :2], [70, NAN])
    assert notices(outputs) == [
        (Unused.IMPLAUSIBLE, "nibp_sys", 1),
        (Unused.IMPLAUSIBLE, "nibp_dia", 1),
        (Unused.IMPLAUSIBLE, "heart_rate", 4),
    ]


def test_a_cuff_reading_sent_again_counts_once():
    outputs, seen = run(vitals(0, 10.5, heart_rate=70, nibp_sys=120, nibp_dia=80))
    np.testing.assert_equal(seen[-1].bins[:, 1], [120, NAN])
    assert notices(outputs) == [(Unused.CUFF_RESENT, "nibp", 20)]


def test_late_samples_count_within_the_allowance_and_are_reported_beyond_it():
    early, later = vitals(0, 5, heart_rate=60), vitals(10, 16, heart_rate=80)
    late = vitals(5, 10, heart_rate=100)
    _, seen = run(early, later, late, vitals(16, 21))
    assert seen[-1].bins[:3, 0].tolist() == [60, 100, 80]
    outputs, seen = run(
        early, vitals(10, 16, every_s=60), vitals(16, 21), late, vitals(21, 26), allowed_lateness_s=60
    )
    assert np.isnan(seen[-1].bins[1, 0])
    assert sum(count for _, _, count in notices(outputs)) == 10


def test_repeats_are_reported():
    booking = facts(event(his.Assessment(asa=2), 0))
    outputs, _ = run(booking, booking, vitals(0, 4), vitals(0, 6))
    assert notices(outputs) == [(Unused.REPEAT, "Assessment-0", 1), (Unused.REPEAT, "vitals", 8)]


def test_a_dose_counts_at_once_and_a_withdrawal_takes_it_back():
    dose = event(his.DrugDose("fentanyl", 0.1, "mg"), 7, "d")
    outputs, seen = run(vitals(0, 7), facts(dose), facts(event(his.Withdrawal(), 8, "d", revision=1)))
    assert [e.trigger for e in risks(outputs)] == [Trigger.BIN_CLOSED, Trigger.HIS_EVENT, Trigger.CORRECTION]
    np.testing.assert_equal([inputs.bins[-1, 2] for inputs in seen], [NAN, 10, NAN])


def test_a_correction_that_arrives_first_still_holds():
    wrong, right = event(his.Assessment(asa=4), 0, "a"), event(his.Assessment(asa=1), 0, "a", revision=1)
    outputs, seen = run(facts(right), facts(wrong), model=Probe(FACTS, "death-30d"))
    assert [inputs.facts["asa"] for inputs in seen] == [1]
    assert notices(outputs) == [(Unused.SUPERSEDED, "a", 1)]


def test_an_irrelevant_fact_gives_no_score():
    lab = facts(event(his.LabResult("sodium", 140, "mmol/L"), 1))
    outputs, _ = run(facts(event(his.Assessment(asa=2), 0)), lab, model=Probe(FACTS, "death-30d"))
    assert len(risks(outputs)) == 1


def test_too_little_or_stale_data_gives_a_reason_and_no_probability():
    lab = facts(event(his.LabResult("lactate", 2, "mmol/L"), 40))
    outputs, _ = run(facts(step("IN_ROOM", 0)), vitals(0, 6), lab, facts(event(his.Cancellation(), 41)))
    assert [(e.reason, e.probability is None) for e in risks(outputs)] == [
        (NoScore.TOO_FEW_VITALS, True),
        (None, False),
        (NoScore.STALE_VITALS, True),
        (NoScore.CANCELLED, True),
    ]
    assert risks(outputs)[2].stale == ("heart_rate",)


def test_a_silent_monitor_is_said_once_and_scoring_resumes():
    outputs, _ = run(vitals(0, 6), clock(7), clock(9), clock(10), vitals(9.5, 9.9))
    assert [(e.trigger, e.reason) for e in risks(outputs)[1:]] == [
        (Trigger.SILENCE, NoScore.MONITOR_SILENT),
        (Trigger.LATE_DATA, None),
    ]


def test_a_monitor_that_sends_only_zeros_is_silent():
    outputs, _ = run(vitals(0, 6), vitals(6, 11, heart_rate=0))
    assert risks(outputs)[-1].reason is NoScore.MONITOR_SILENT


@pytest.mark.parametrize(
    "sent",
    [
        pytest.param(lambda at: vitals(at - 60, at - 59), id="its clock jumps back"),
        pytest.param(lambda at: vitals(19.5, 20, heart_rate=50 + at), id="its clock stops"),
        pytest.param(lambda at: vitals(at, at + 1, heart_rate=NAN), id="its samples are empty"),
    ],
)
def test_a_monitor_that_sends_nothing_usable_is_silent_until_it_does(sent):
    entries = [vitals(0, 20)]
    for at in range(20, 30):
        entries += replace(sent(at), received_at=minute(at + 0.5)), clock(at + 1)
    entries.append(vitals(30, 31))
    outputs, _ = run(*entries, model=Probe(threshold=1))
    assert [(a.cause, entries[a.journal_offset].received_at) for a in only(AlertEvent, outputs)] == [
        (AlertCause.MONITOR_SILENT, minute(23)),
        (AlertCause.MONITOR_RESUMED, minute(30.5)),
    ]


def test_milestones_whose_times_were_left_at_zero_give_a_reason():
    unset = [replace(step(name, 0), occurred_at=0) for name in ("IN_ROOM", "AWAKE")]
    outputs, _ = run(facts(*unset), vitals(0, 6), clock(10_000))
    assert {e.reason for e in risks(outputs)} == {NoScore.TOO_FEW_VITALS}


@pytest.mark.parametrize(
    ("drug", "route", "morphine_mg"),
    [
        ("Morphine Sulfate", None, 1),
        ("meperidine HCl", "IV", 0.13),
        *(("fentanyl", route, 100) for route in ("IV push", "I.V.", "IVPB", "Intravenous bolus", " ")),
        ("fentanyl", "epidural", None),
        ("fentanyl patch", None, None),
    ],
)
def test_an_intravenous_opioid_counts_however_it_is_spelt(drug, route, morphine_mg):
    dose = checked(event(his.DrugDose(drug, 1, "mg", route), 0), minute(0), KEY)
    assert Chart.of([dose]).facts.get("dose:opioid") == morphine_mg


def test_nothing_after_waking_reaches_a_pain_score():
    rescue = facts(event(his.DrugDose("morphine", 5, "mg"), 14))
    _, seen = run(
        vitals(0, 12), vitals(12, 30, heart_rate=140), rescue, facts(step("AWAKE", 12)), clock(10_000)
    )
    np.testing.assert_equal(seen[-1].bins[:, [0, 2]], [[70, NAN]] * 3)


def test_replaced_samples_leave_the_score_however_old():
    wrong = vitals(0, 7, heart_rate=150)
    fix = vitals(6, 7, heart_rate=70, replaces=Span(minute(0), minute(7)))
    outputs, seen = run(wrong, vitals(7, 41), fix)
    assert risks(outputs)[-1].trigger is Trigger.CORRECTION
    assert (seen[-1].start, set(seen[-1].bins[:, 0])) == (minute(6), {70})


def test_a_closed_operation_is_freed_then_forgotten_and_cannot_be_revived():
    engine = Engine([Probe()])
    outputs = engine.fold(
        numbered([vitals(0, 20), facts(step("OUT_OF_RECOVERY", 20)), clock(51), vitals(20, 21)])
    )
    assert (risks(outputs)[-1].trigger, risks(outputs)[-1].phase) == (Trigger.CLOSED, Phase.CLOSED)
    assert notices(outputs) == [(Unused.AFTER_CLOSE, "vitals", 2)]
    assert len(engine.operations["op"].snapshot()) < 300
    assert engine.fold(numbered([clock(20_000), facts(event(his.Death(), 20_001))], 4)) == []
    assert not engine.operations


def test_a_new_bundle_takes_over_from_the_minutes():
    hourly = InputSpec(channels=("heart_rate", "temperature"), bin_s=600)
    entries = numbered([vitals(0, 33, heart_rate=np.arange(66) + 50, temperature=37), vitals(33, 41)])
    old, new, fresh = (
        Engine([Probe()]),
        Engine([Probe(hourly, name="new")]),
        Engine([Probe(hourly, name="new")]),
    )
    old.fold(entries[:1])
    new.operations = old.operations
    outputs = new.fold(entries[1:])
    assert [e.trigger for e in risks(outputs)] == [Trigger.SETUP_CHANGED, Trigger.BIN_CLOSED]
    assert [setup.journal_offset for setup in only(SetupEvent, outputs)] == [1]
    assert risks(outputs)[-1].probability == risks(fresh.fold(entries))[-1].probability


def test_two_live_bundles_for_one_outcome_are_refused():
    with pytest.raises(InvalidInput, match="one live bundle"):
        Engine([Probe(), Probe(name="other")])


@pytest.mark.parametrize(
    ("sex", "haemoglobin", "grade"),
    [("MALE", 125, "mild"), ("FEMALE", 125, "none"), ("UNKNOWN", 125, None), ("UNKNOWN", 79, "severe")],
)
def test_anaemia_is_graded_by_sex(sex, haemoglobin, grade):
    events = (
        event(his.PatientFacts(60, his.Sex[sex]), 0),
        event(his.LabResult("haemoglobin", haemoglobin, "g/L"), 1),
    )
    assert Chart.of(events).facts.get("grade:anaemia") == grade


def test_egfr_is_estimated_unless_it_was_sent():
    events = [
        event(his.PatientFacts(60, his.Sex.FEMALE), 0),
        event(his.LabResult("creatinine", 88.4, "umol/L"), 2),
    ]
    assert Chart.of(events).facts["lab:egfr"] == pytest.approx(56.6, abs=0.05)
    assert Chart.of([event(his.LabResult("egfr", 70, "mL/min/1.73m2"), -1), *events]).facts["lab:egfr"] == 70


def test_bins_count_from_entering_the_room_so_a_shift_in_time_changes_nothing():
    def scores(shift):
        rates = np.arange(40) + 50
        outputs, _ = run(facts(step("IN_ROOM", shift)), vitals(shift + 1, shift + 21, heart_rate=rates))
        return [(e.event_time - minute(shift), e.probability) for e in risks(outputs)]

    assert scores(0) == scores(7)


def test_the_phase_as_an_input_stops_at_waking():
    dose = facts(event(his.DrugDose("morphine", 5, "mg"), 9))
    _, seen = run(
        vitals(0, 12), facts(step("AWAKE", 12)), facts(step("OUT_OF_ROOM", 15)), dose, clock(10_000)
    )
    assert [inputs.facts["phase"] for inputs in seen] == ["in_room"] * 2 + ["awake"] * 3


def test_restating_matched_samples_keeps_those_that_named_the_operation():
    matched = replace(vitals(0, 11, nibp_sys=np.arange(22) + 150), serial=1)
    restated = replace(
        vitals(5, 11, nibp_sys=np.arange(12) + 100, replaces=Span(minute(0), minute(11))), serial=2
    )
    engine = Engine([model := Probe()])
    engine.fold(numbered([vitals(0, 11, heart_rate=70), matched]))
    engine.operations = {"op": Operation.restore(engine.operations["op"].snapshot())}
    engine.fold(numbered([restated], 2))
    np.testing.assert_equal(model.seen[-1].bins[:2, :2], [[70, NAN], [70, 104.5]])


def test_samples_from_the_ward_do_not_use_up_a_booking():
    ward = (
        facts(event(his.Booking("hip"), -2_000), event(his.Assessment(asa=3), -2_000)),
        vitals(-1_500, -1_490),
    )
    outputs, seen = run(*ward, clock(-1_400), clock(-700), facts(step("IN_ROOM", 0)), vitals(0, 6))
    assert (risks(outputs)[-1].event_time, risks(outputs)[-1].reason) == (minute(5), None)
    assert (seen[-1].facts["asa"], len(seen[-1].bins)) == (3, 1)
    assert notices(outputs) == []


@pytest.mark.parametrize("wait", [[], [clock(-100)]], ids=["still held", "already freed"])
def test_a_cancelled_operation_that_goes_ahead_is_scored(wait):
    cancelled = facts(event(his.Booking("hip"), -2_000)), facts(event(his.Cancellation(), -1_500))
    outputs, _ = run(*cancelled, *wait, facts(step("IN_ROOM", 0)), vitals(0, 6))
    assert (risks(outputs)[-1].phase, risks(outputs)[-1].reason) == (Phase.IN_ROOM, None)
