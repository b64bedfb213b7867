"""The matcher and the engine together, without Kafka."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from periop.feeds.simulator import Suite
from periop.schemas import his
from periop.schemas.checks import checked
from periop.schemas.patients import pseudonym
from periop.schemas.record import DAY, HOUR, MINUTE
from periop.schemas.vitals import VitalsSample
from periop.streams.matching import Matcher, MatchingSettings
from support.theatre import KEY, event, minute
from support.ward import Ward, monitor, of_patient, simulated, step


def span(from_min, to_min):
    return list(range(from_min, to_min))


def test_samples_wait_for_a_late_milestone():
    ward = Ward().send(*monitor(0, 12))
    assert ward.matcher.waiting() == {"no-operation": 24}
    ward.send(step("a", "IN_ROOM", 2, "or-1 "))
    assert ward.minutes("a") == span(2, 12)
    ward.wait(5 * HOUR)
    assert ward.refused() == {"no-operation": 4}
    assert [refusal.offset for refusal in ward.refusals] == [0, 1, 2, 3]


def test_back_to_back_cases_share_no_sample():
    ward = Ward().send(step("a", "IN_ROOM", 0, "OR-1"), step("a", "OUT_OF_ROOM", 10))
    ward.send(step("b", "IN_ROOM", 10, "OR-1"), *monitor(0, 20))
    assert (ward.minutes("a"), ward.minutes("b")) == (span(0, 10), span(10, 20))


def test_theatre_and_recovery_are_two_intervals_and_a_bay_may_go_unnamed():
    ward = Ward().send(
        *(step("a", "IN_ROOM", 0, "OR-1"), step("a", "OUT_OF_ROOM", 10), step("a", "IN_RECOVERY", 12, "B-1")),
        *(step("a", "OUT_OF_RECOVERY", 20), step("b", "IN_RECOVERY", 15)),
        *(*monitor(0, 25), *monitor(5, 25, "B-1"), *monitor(10, 20, "B-2", "b"), *monitor(20, 22, "B-3")),
    )
    assert (ward.minutes("a"), ward.minutes("b")) == (span(0, 10) + span(12, 20), span(15, 20))


def test_a_theatre_that_is_read_long_after_its_bay_loses_nothing():
    ward = Ward().send(step("a", "IN_ROOM", 0, "OR-1"), step("a", "IN_RECOVERY", 60, "B-1"))
    ward.send(*monitor(60, 100, "B-1"))
    for start in (0, 30, 0):
        ward.send(*monitor(start, start + 30))
    assert ward.minutes("a") == span(0, 100)


def test_an_old_cuff_reading_in_every_message_is_one_correction():
    cuff = VitalsSample(minute(3), location="OR-1", nibp_sys=120, nibp_dia=80)
    ward = Ward().send(step("a", "IN_ROOM", 0, "OR-1"), *monitor(0, 30))
    for start in range(30, 35):
        ward.send(cuff, *monitor(start, start + 1))
    assert sum(bool(entry.samples and entry.samples.replaces) for entry in ward.journal) == 1
    assert ward.minutes("a") == span(0, 35)


def test_the_next_patient_never_reaches_an_operation_that_lacks_its_out_of_room():
    ward = Ward().send(step("a", "IN_ROOM", 0, "OR-1"), step("a", "AWAKE", 25), *monitor(0, 30))
    ward.send(*monitor(45, 60, rate=120))
    ward.send(step("b", "IN_ROOM", 47, "OR-1"))
    assert ward.ever("a") == {70}
    assert ward.minutes("b") == span(47, 60)


def test_samples_matched_before_the_next_in_room_is_charted_leave_the_score():
    ward = Ward().send(step("a", "IN_ROOM", 0, "OR-1"), *monitor(0, 30))
    ward.send(step("b", "IN_ROOM", 20, "OR-1"))
    assert (ward.minutes("a"), ward.minutes("b")) == (span(0, 20), span(20, 30))


def test_a_monitor_that_comes_back_is_confirmed_by_the_next_milestone():
    ward = Ward().send(step("a", "IN_ROOM", 0, "OR-1"), step("a", "INCISION", 5))
    ward.send(*monitor(0, 10), *monitor(18, 20), *monitor(40, 50))
    assert ward.matcher.waiting() == {"unconfirmed": 20}
    ward.send(step("a", "CLOSURE", 48))
    assert ward.minutes("a") == span(0, 10) + span(18, 20) + span(40, 50)


def test_a_patient_charted_into_a_busy_theatre_gets_nothing_from_it():
    ward = Ward().send(step("a", "IN_ROOM", 0, "OR-1"), step("a", "INCISION", 5), *monitor(0, 20))
    ward.send(step("b", "IN_ROOM", 20, "OR-1"), *monitor(20, 30), *monitor(20, 30, "OR-2", rate=120))
    assert ward.matcher.waiting()["two-operations"] == 20
    ward.send(step("b", "IN_ROOM", 20, "OR-2", revision=1))
    assert (ward.ever("a"), ward.ever("b")) == ({70}, {120})
    assert (ward.minutes("a"), ward.minutes("b")) == (span(0, 30), span(20, 30))


def test_a_corrected_room_swaps_the_samples_and_a_withdrawal_removes_them():
    ward = Ward().send(step("a", "IN_ROOM", 0, "OR-2"), *monitor(0, 40), *monitor(0, 50, "OR-2", rate=120))
    ward.send(step("a", "IN_ROOM", 0, "OR-1", revision=1))
    assert (ward.minutes("a"), ward.rates("a")) == (span(0, 40), {70})
    ward.send(his.HisEvent.of(his.Withdrawal(), "a-IN_ROOM", minute(0), revision=2))
    assert ward.minutes("a") == []


def test_a_correction_after_the_hold_still_takes_samples_out_and_says_so():
    ward = Ward().send(step("a", "IN_ROOM", 0, "OR-1"), *monitor(0, 60)).wait(6 * HOUR)
    ward.send(step("a", "OUT_OF_ROOM", 40))
    assert ward.minutes("a") == span(0, 40)
    assert ward.refused() == {"corrected-late": 1}


def test_a_monitor_that_names_another_patient_is_quarantined_until_they_are_merged():
    ward = Ward().send(
        step("a", "IN_ROOM", 0, "OR-1"), *monitor(0, 5, patient="z"), *monitor(5, 9, patient="a")
    )
    assert (ward.minutes("a"), ward.matcher.waiting()) == (span(5, 9), {"patient-mismatch": 10})
    ward.send(of_patient("a", his.PatientMerge("patient z"), 9, "merge"))
    assert ward.minutes("a") == span(0, 9)
    ward.send(of_patient("a", his.Withdrawal(), 9, "merge", revision=1))
    assert ward.minutes("a") == span(5, 9)
    assert ward.wait(5 * HOUR).refused() == {"patient-mismatch": 10}


def test_a_refused_sample_can_be_sent_again():
    ward = Ward().send(*monitor(0, 5, patient="a")).wait(5 * HOUR)
    assert not any("patient a" in str(refusal) for refusal in ward.refusals)
    ward.send(step("a", "IN_ROOM", 0, "OR-1"), *(refusal.record for refusal in ward.refusals))
    assert ward.minutes("a") == span(0, 5)


@pytest.mark.parametrize("patient", [None, "b"])
def test_a_cuff_reading_from_before_the_patient_came_is_not_theirs(patient):
    old = VitalsSample(minute(50), None, patient and f"patient {patient}", "OR-1", nibp_sys=180, nibp_dia=90)
    ward = Ward().send(step("b", "IN_ROOM", 60, "OR-1"), *monitor(60, 62), old)
    assert (ward.minutes("b"), ward.matcher.waiting()) == (span(60, 62), {"no-operation": 1})


def test_two_operations_on_one_patient_are_kept_apart():
    ward = Ward().send(
        *(step("a", "IN_ROOM", 0, "OR-1"), step("a2", "IN_ROOM", 30, "OR-2", patient="a")),
        *(*monitor(0, 40, None, "a"), of_patient("a", his.DrugDose("fentanyl", 0.1, "mg"), 10, "first")),
        of_patient("a", his.DrugDose("fentanyl", 0.1, "mg"), 35, "second"),
    )
    assert (ward.minutes("a"), ward.minutes("a2")) == (span(0, 30), span(30, 40))
    assert (ward.events("a"), ward.events("a2")) == ({"a-IN_ROOM", "first"}, {"a2-IN_ROOM", "second"})


def booking(name, at_min=0, patient=None, **envelope):
    patient_id = f"patient {patient or name}"
    return event(his.Booking("hernia"), at_min, f"{name}-booking", name, patient_id=patient_id, **envelope)


def albumin(value=40.0):
    return his.LabResult("albumin", value, "g/L")


def test_a_booking_collects_what_came_before_it_but_not_an_earlier_discharge():
    days = -24 * 60
    ward = Ward().send(
        *(of_patient("a", albumin(), 9 * days, "lab"), of_patient("a", albumin(), 40 * days, "old")),
        *(of_patient("a", his.PatientFacts(70), 9 * days, "age"), of_patient("z", albumin(), 0, "other")),
        *(of_patient("a", his.Discharge(), 8 * days, "left"), of_patient("a", his.Discharge(), 5, "clinic")),
    )
    ward.send(booking("a")).send(step("a", "IN_ROOM", 60, "OR-1"))
    assert ward.events("a") == {"a-booking", "a-IN_ROOM", "lab", "age"}
    assert ward.wait(32 * DAY).refused() == {"no-operation": 4}


def test_a_death_weeks_later_reaches_the_operation_and_a_late_result_does_not():
    ward = Ward().send(step("a", "IN_ROOM", 0, "OR-1"), step("a", "OUT_OF_RECOVERY", 90)).wait(25 * DAY)
    ward.send(of_patient("a", his.Death(), 24 * 24 * 60, "death"), of_patient("a", albumin(), 5, "lab"))
    assert ward.events("a") == {"a-IN_ROOM", "a-OUT_OF_RECOVERY", "death"}


def test_results_follow_a_booking_whose_patient_is_corrected_and_corrected_back():
    ward = Ward().send(of_patient("a", albumin(), 0, "lab a"), of_patient("z", albumin(), 0, "lab z"))
    for revision, patient in enumerate("aza"):
        ward.send(booking("a", patient=patient, revision=revision))
        assert ward.events("a") == {"a-booking", f"lab {patient}"}
    ward.send(of_patient("a", albumin(25), 0, "lab a", revision=1))
    assert ward.engine.operations["a"].chart("pain").facts["lab:albumin"] == 25


def test_a_correction_without_an_operation_follows_the_original():
    dose = event(his.DrugDose("morphine", 5, "mg"), 5, "dose", "a")
    ward = Ward().send(booking("a"), booking("a2", patient="a"), booking("b"), dose)
    ward.send(
        of_patient("a", albumin(), 0, "lab"),
        of_patient("a", his.DrugDose("morphine", 2, "mg"), 5, "dose", revision=1),
    )
    assert ward.engine.operations["a"].chart("pain").facts["dose:morphine"] == 2
    assert ward.events("a2") == {"a2-booking", "lab"}
    ward.send(of_patient("b", albumin(), 0, "lab", revision=1))
    ward.send(his.HisEvent.of(his.Withdrawal(), "dose", minute(5), revision=2))
    assert [ward.events(n) for n in ("a", "a2", "b")] == [{"a-booking"}, {"a2-booking"}, {"b-booking", "lab"}]


def test_a_milestone_that_names_only_the_patient_places_their_operation():
    ward = Ward().send(of_patient("a", his.Milestone(his.Step.IN_ROOM, "OR-1"), 5, "in"), *monitor(0, 10))
    assert ward.send(booking("a")).minutes("a") == span(5, 10)


def test_a_faulty_device_takes_no_room_or_time_from_other_theatres():
    ward = Ward(MatchingSettings(max_place_bytes=100_000, max_bytes=400_000, max_places=20))
    ward.send(*monitor(0, 10))
    flood = [VitalsSample(minute(i % 2 * 9_000) + i, location="OR-9", heart_rate=80) for i in range(6_000)]
    invented = [VitalsSample(minute(1), location=f"x{i}", heart_rate=80) for i in range(100)]
    ids = [VitalsSample(minute(1), location="OR-8", device_id=str(i), heart_rate=80) for i in range(500)]
    for part in (ids, flood, invented):
        ward.send(*part)
    assert len(ward.matcher.snapshot()) < 400_000
    ward.send(step("a", "IN_ROOM", 0, "OR-1"), step("b", "IN_ROOM", 0, "OR-2"), *monitor(0, 3, "OR-2"))
    assert (ward.minutes("a"), ward.minutes("b")) == (span(0, 10), span(0, 3))
    assert sum(ward.wait(5 * HOUR).refused().values()) == len(ids + flood + invented)


def test_time_that_the_workers_spent_stopped_does_not_expire_samples():
    ward = Ward().send(*monitor(0, 10))
    ward.now += DAY
    ward.send(*monitor(0, 1, "OR-2")).send(step("a", "IN_ROOM", 0, "OR-1"))
    assert ward.minutes("a") == span(0, 10)


def test_moving_a_boundary_leaves_what_the_right_chart_would_have():
    """With two devices, extra channels, and a cuff that is sent again with every sample."""
    cuffs = [
        replace(s, nibp_sys=100 + i // 7, nibp_dia=60, device_id="cuff", heart_rate=None, other={"etco2": 35})
        for i, s in enumerate(monitor(0, 60))
    ]
    sent = [*monitor(0, 60), *cuffs]
    right = Ward().send(step("a", "IN_ROOM", 3.2, "OR-1"), step("a", "OUT_OF_ROOM", 31.2), *sent)
    for wrong_in, wrong_out in ((0, 50), (9.7, 24.6)):
        ward = Ward().send(step("a", "IN_ROOM", wrong_in, "OR-1"), step("a", "OUT_OF_ROOM", wrong_out), *sent)
        ward.send(step("a", "IN_ROOM", 3.2, "OR-1", revision=1)).send(
            step("a", "OUT_OF_ROOM", 31.2, revision=1)
        )
        assert ward.outcome() == right.outcome()


ROOMS, NAMES = ("OR-1", "OR-2"), "abc"
BODIES = (albumin(), albumin(30), his.Discharge(), his.Withdrawal(), his.Fluid(his.FluidKind.URINE, 5),
          his.PatientMerge("patient a"), his.Assessment(3), his.Milestone(his.Step.OUT_OF_ROOM))  # fmt: skip


def muddle(rng):
    """A chart with every kind of mistake, and monitors that come and go."""
    events = []
    for revision in range(rng.randrange(4, 24)):
        name, kind = rng.choice(NAMES), rng.choice(["IN_ROOM"] * 4 + [s.name for s in his.Step][1:])
        at, patient = rng.uniform(0, 90), rng.choice(name * 6 + NAMES)
        events.append(
            step(name, kind, at, rng.choice([*ROOMS * 3, None]), patient=patient, revision=revision)
        )
    for revision in range(rng.randrange(12)):
        event_id = rng.choice(["x", "y", "z", "w", f"{rng.choice(NAMES)}-IN_ROOM"])
        events.append(
            of_patient(rng.choice(NAMES), rng.choice(BODIES), rng.uniform(0, 90), event_id, revision=revision)
        )
    samples = []
    for start in range(0, 90, 10):
        for rate, room in enumerate((*ROOMS, None), 70):
            if rng.random() < 0.8:
                patient = rng.choice([*NAMES, *[None] * 5] if room else NAMES)
                samples.append(monitor(start, start + 10, room, patient, rate))
    return [[e] for e in events], samples


def shuffled(rng, events, samples):
    batches = [*events, *samples, *rng.sample(events, 2)]
    rng.shuffle(batches)
    return batches


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_any_order_of_arrival_ends_the_same(seed):
    rng = random.Random(seed)
    events, samples = muddle(rng)
    tidy = Ward().send(*(r for batch in events + samples for r in batch))
    ward = Ward()
    for batch in shuffled(rng, events, samples):
        ward.send(*batch)
    assert ward.outcome() == tidy.outcome()
    assert ward.matcher.waiting() == tidy.matcher.waiting()


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_a_crash_at_any_position_repeats_the_same_entries(seed):
    rng = random.Random(seed)
    ward = Ward(MatchingSettings(hold_s=600, max_place_bytes=9_000))
    for batch in shuffled(rng, *muddle(rng)):
        ward.now += rng.choice([0, MINUTE, MINUTE, MINUTE, HOUR, 2 * DAY, 20 * DAY])
        ward.send(*batch)
    steady = Matcher(ward.matcher.state.settings)
    crashing = Matcher.restore(steady.snapshot())
    for offset, record in enumerate(ward.log):
        assert crashing.fold(offset, record) == steady.fold(offset, record)
        crashing = Matcher.restore(crashing.snapshot())
        assert crashing.fold(offset, record) == ([], [])


@pytest.mark.parametrize("batch", [150, 10**6], ids=["live", "backlog"])
def test_a_simulated_day_by_location_ends_as_it_does_with_operation_ids(batch):
    suite = Suite(12, seed=3, theatres=4, sample_period_s=20, late_share=0.5, correction_share=0.3)
    wards = []
    for by_location in (False, True):
        records = simulated(suite, by_location)
        wards.append(ward := Ward())
        for i in range(0, len(records), batch):
            ward.send(*records[i : i + batch])
    assert wards[1].outcome() == wards[0].outcome()
    assert wards[1].last_scores() == wards[0].last_scores()
    assert len(wards[0].last_scores()) == 12


def test_state_levels_off():
    ward, sizes = Ward(MatchingSettings(hold_s=120)), []
    ward.engine = None
    for day in range(130):
        name, at = f"op{day:03}", day * 24 * 60
        ward.now = minute(at + 200)
        ward.send(
            *(
                step(name, "IN_ROOM", at, "OR-1"),
                step(name, "OUT_OF_RECOVERY", at + 60),
                *monitor(at, at + 90),
            ),
            *(of_patient(p, albumin(), at, f"{p}-{i}") for p in (name, f"ward{day:03}") for i in range(5)),
        )
        sizes.append(len(ward.matcher.snapshot()))
        ward.wait(5 * MINUTE)
    growth = [sizes[day + 10] - sizes[day] for day in (10, 40, 115)]
    assert growth[1] < growth[0] / 4, "after 30 days only the operations' milestones pile up"
    assert growth[2] < sizes[-1] / 200, "after 90 days only offsets get longer"


def test_a_hashed_id_is_not_hashed_again():
    hashed = pseudonym("patient a", KEY)
    again = his.HisEvent.of(his.Death(), "d", minute(0), patient_id=f"hashed:{hashed}")
    assert checked(again, minute(0), KEY).patient_id == hashed
