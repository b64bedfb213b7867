"""The same facts give the same final scores by operation id, by patient id and through an import."""

import csv
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
from msgspec.structs import replace

from periop.feeds.importers.hospital import Mapping, read_hospital
from periop.feeds.importers.intake import Intake
from periop.feeds.recording import Recording
from periop.models.bundle import Bundle
from periop.models.inputs import Factor, InputSpec
from periop.schemas import his
from periop.schemas.outputs import NoScore, Trigger
from periop.schemas.record import DAY, HOUR, MINUTE, as_datetime
from periop.schemas.vitals import VitalsSample
from periop.streams.engine import Engine
from support.theatre import KEY, T0, Probe, event, minute, risks, step
from support.ward import Ward

ANALYTES = {"albumin": "g/L", "lactate": "mmol/L", "urea": "mmol/L"}
FACTS = ("age_years", "asa", "dose:morphine", *(f"lab:{name}" for name in ANALYTES))
STEPS = {"in_room": 0, "incision": 10, "awake": 40, "out_of_room": 45, "out_of_recovery": 90}
"""In minutes."""
LONG_AFTER = T0 + 10 * DAY


def engine():
    return Engine([Probe(), Probe(InputSpec(tuple(map(Factor, FACTS)), min_facts=1), "death-30d")])


@dataclass
class Patient:
    """One patient's operation: what is true of it, and all that the HIS said on the way."""

    name: str
    rng: random.Random
    in_room_at: int
    true: list = field(default_factory=list)
    """(time, body), without the bookings and milestones."""
    too_old: list = field(default_factory=list)
    sent: list = field(default_factory=list)
    """Each names both its operation and its patient."""

    def __post_init__(self):
        self.operation = f"op-{self.name}"
        self.booked_at = self.between(self.in_room_at - 25 * DAY, self.in_room_at - DAY)
        self.ids = [self.name]
        if self.rng.random() < 0.5:
            self.ids.append(f"{self.name}-temporary")
            self.say(his.PatientMerge(self.ids[1]), self.between(self.booked_at, self.in_room_at + HOUR))
        self._bookings()
        self._facts()

    def between(self, first, last):
        return self.rng.randrange(first // MINUTE, last // MINUTE) * MINUTE

    def say(self, body, at, patient=None):
        event_id = f"{self.name}-{len(self.sent)}"
        ids = {"operation_id": self.operation, "patient_id": patient or self.name}
        self.sent.append(his.HisEvent.of(body, event_id, at, **ids))
        return self.sent[-1]

    def revise(self, event, body):
        """At some time before the operation closes."""
        later = self.between(event.known_at + MINUTE, self.in_room_at + 80 * MINUTE)
        ids = {"operation_id": event.operation_id, "patient_id": event.patient_id}
        self.sent.append(
            his.HisEvent.of(body, event.event_id, event.occurred_at, recorded_at=later, revision=1, **ids)
        )

    def _bookings(self):
        rng = self.rng
        times = sorted(
            rng.sample(range(self.booked_at + MINUTE, self.in_room_at, MINUTE), 2 * rng.randrange(3))
        )
        due = [None, self.booked_at + HOUR, self.in_room_at]
        self.say(his.Booking("hernia", scheduled_at=rng.choice(due)), self.booked_at)
        for cancelled_at, rebooked_at in zip(times[::2], times[1::2], strict=True):
            cancellation = self.say(his.Cancellation(), cancelled_at)
            way_back = rng.choice(["rebooked", "rebooked", "withdrawn", "just came"])
            if way_back == "rebooked":
                self.say(his.Booking(scheduled_at=rng.choice([None, self.in_room_at])), rebooked_at)
            elif way_back == "withdrawn":
                self.revise(cancellation, his.Withdrawal())
        for name, minutes in STEPS.items():
            self.say(his.Milestone(his.Step[name.upper()]), self.in_room_at + minutes * MINUTE)

    def lab(self):
        analyte = self.rng.choice(list(ANALYTES))
        return his.LabResult(analyte, self.rng.randrange(6, 40), ANALYTES[analyte])

    def dose(self):
        return his.DrugDose("morphine", self.rng.randrange(1, 9), "mg")

    def _facts(self):
        rng, began = self.rng, self.in_room_at
        before, during = (began - 28 * DAY, began - HOUR), (began + MINUTE, began + 39 * MINUTE)
        facts = [
            (his.PatientFacts(rng.randrange(20, 90)), before),
            (his.Assessment(rng.randint(1, 4)), before),
        ]
        facts += [(self.lab(), rng.choice([before, during])) for _ in range(rng.randrange(4))]
        facts += [(self.dose(), during) for _ in range(rng.randrange(4))]
        facts += [(self.lab(), (self.booked_at - 29 * DAY, self.booked_at))] * rng.randrange(2)
        taken = set()
        for body, span in facts:
            while (at := self.between(*span)) in taken:
                pass
            taken.add(at)
            self.true.append((at, body))
            # Matching waits 30 days for a merge. After that the event is a dead letter.
            patient = rng.choice(self.ids) if at >= before[0] else self.name
            if isinstance(body, his.LabResult) and rng.random() < 0.3:
                self.revise(self.say(self.lab(), at, patient), body)
            else:
                self.say(body, at, patient)
        for body, span in rng.sample([(self.lab(), before), (self.dose(), during)], rng.randrange(3)):
            self.revise(self.say(body, self.between(*span)), his.Withdrawal())
        self.too_old = [
            (self.between(began - 85 * DAY, self.booked_at - 31 * DAY), self.lab()) for _ in range(2)
        ]

    def mistake_for(self, other):
        """A dose of the other's filed here, and a merge with them. Both are withdrawn."""
        at = self.between(self.in_room_at + MINUTE, self.in_room_at + 30 * MINUTE)
        self.revise(self.say(self.dose(), at, other.name), his.Withdrawal())
        at = self.between(self.booked_at, self.in_room_at)
        self.revise(self.say(his.PatientMerge(other.name), at), his.Withdrawal())

    def heart_rates(self):
        return [(self.in_room_at + n * MINUTE, 60 + n % 7) for n in range(45)]

    def expected_facts(self):
        facts = Counter()
        for _, body in sorted(self.true, key=lambda pair: pair[0]):
            match body:
                case his.PatientFacts():
                    facts["age_years"] = body.age_years
                case his.Assessment():
                    facts["asa"] = body.asa
                case his.LabResult():
                    facts[f"lab:{body.analyte}"] = body.value
                case his.DrugDose():
                    facts["dose:morphine"] += body.amount
        return dict(facts)


def patients(seed):
    rng = random.Random(seed)
    ann, bea = (Patient(name, rng, T0 + rng.randrange(20) * MINUTE) for name in ("ann", "bea"))
    if rng.random() < 0.6:
        ann.mistake_for(bea)
    return ann, bea


def by_operation(patient):
    return patient.sent


def by_patient(patient):
    """Only the theatre system names the operation."""
    theatre = {e.event_id for e in patient.sent if e.booking or e.milestone or e.cancellation}
    old = [
        his.HisEvent.of(lab, f"old-{patient.name}-{at}", at, patient_id=patient.name)
        for at, lab in patient.too_old
    ]
    return old + [e if e.event_id in theatre else replace(e, operation_id=None) for e in patient.sent]


def live(people, sending):
    timed = [(event.known_at, event) for one in people for event in sending(one)]
    timed += [
        (at, VitalsSample(at, one.operation, heart_rate=rate))
        for one in people
        for at, rate in one.heart_rates()
    ]
    return played(timed)


def played(timed):
    """Send each record at its time, and wait until every operation is freed."""
    timed = sorted(timed, key=lambda pair: pair[0])
    ward = Ward()
    ward.engine, ward.now = engine(), timed[0][0]
    for at, record in timed:
        ward.live_until(at).send(record)
    ward.live_until(LONG_AFTER)
    return finals(ward.engine, ward.outputs)


def imported(recordings):
    scorer = engine()
    outputs = [e for recording in recordings for e in scorer.fold(recording.journal("file", KEY, LONG_AFTER))]
    return finals(scorer, outputs)


def as_recordings(people):
    for one in people:
        times, rates = zip(*one.heart_rates(), strict=True)
        yield Recording.of(one.operation, one.sent, times, {"heart_rate": rates})


def as_tables(people, folder):
    """What the hospital would export afterwards: what stands, with results under the patient's id."""
    tables = {
        "cases": [("operation_id", "patient_id", "age_years", "asa", "booked_at", *STEPS)],
        "vitals": [("operation_id", "time", "heart_rate")],
        "labs": [("patient_id", "time", "analyte", "value", "unit")],
        "doses": [("operation_id", "time", "drug", "amount", "unit")],
    }
    for one in people:
        facts = one.expected_facts()
        steps = [as_datetime(one.in_room_at + minutes * MINUTE) for minutes in STEPS.values()]
        tables["cases"].append(
            (one.operation, one.name, facts["age_years"], facts["asa"], as_datetime(one.booked_at), *steps)
        )
        tables["vitals"] += [(one.operation, as_datetime(at), rate) for at, rate in one.heart_rates()]
        for at, body in one.true + one.too_old:
            if isinstance(body, his.LabResult):
                tables["labs"].append((one.name, as_datetime(at), body.analyte, body.value, body.unit))
            elif isinstance(body, his.DrugDose):
                tables["doses"].append((one.operation, as_datetime(at), body.drug, body.amount, body.unit))
    for name, rows in tables.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    return read_hospital([folder], Mapping(timezone="UTC"), Intake(LONG_AFTER))


def finals(scorer, outputs):
    """The closing scores, and the facts that the surgical one was made from."""
    scores = {
        (e.operation_id, e.outcome): e.probability for e in risks(outputs) if e.trigger is Trigger.CLOSED
    }
    seen = {inputs.operation_id: inputs.facts for inputs in scorer.models[1].seen}
    return scores, {name: {k: v for k, v in facts.items() if k in FACTS} for name, facts in seen.items()}


@pytest.mark.parametrize("seed", range(60))
def test_every_way_of_sending_ends_in_the_true_facts_and_the_same_scores(seed, tmp_path):
    people = patients(seed)
    scores, facts = live(people, by_operation)
    assert facts == {one.operation: one.expected_facts() for one in people}
    assert len(scores) == 4 and None not in scores.values()
    assert live(people, by_patient) == (scores, facts)
    assert imported(as_recordings(people)) == (scores, facts)
    assert imported(as_tables(people, tmp_path)) == (scores, facts)


@pytest.mark.parametrize("rebooked_after", [HOUR, DAY, 5 * DAY, 40 * DAY])
def test_a_rebooked_operation_has_what_came_before_and_after_its_cancellation(rebooked_after):
    def fact(body, at, operation=None):
        return his.HisEvent.of(
            body, f"{type(body).__name__}-{at}", at, operation_id=operation, patient_id="p"
        )

    cancelled_at = T0 + DAY
    rebooked_at = cancelled_at + rebooked_after
    ward = Ward()
    ward.engine, ward.now = Engine([Bundle.read("shipped:death-30d").model()]), T0
    for sent in (
        fact(his.Booking("laparotomy", scheduled_at=T0 + 2 * DAY), T0, "op"),
        fact(his.PatientFacts(88, his.Sex.MALE), T0 + HOUR, "op"),
        fact(his.LabResult("haemoglobin", 75, "g/L"), T0 + 2 * HOUR),
        fact(his.Assessment(4, his.Urgency.URGENT), T0 + 3 * HOUR),
        fact(his.Cancellation(), cancelled_at, "op"),
        fact(his.Booking(), rebooked_at, "op"),
        fact(his.LabResult("creatinine", 300, "umol/L"), rebooked_at + HOUR),
    ):
        ward.live_until(sent.known_at).send(sent)
    scores = risks(ward.outputs)
    assert NoScore.CANCELLED in {score.reason for score in scores}
    assert scores[-1].probability is not None
    assert {"age_years", "asa", "grade:anaemia", "lab:egfr"}.isdisjoint(scores[-1].missing)


@pytest.mark.parametrize("mistake", ["the entry is charted late", "cancelled afterwards by mistake"])
def test_a_cancelled_operation_that_took_place_keeps_its_samples(mistake):
    entered, woke = step("IN_ROOM", 0), step("AWAKE", 40)
    if mistake == "the entry is charted late":
        events = [event(his.Cancellation(), -3_000), replace(entered, recorded_at=minute(30)), woke]
    else:
        undone = event(his.Withdrawal(), 50, "off", revision=1, recorded_at=minute(50) + 13 * HOUR)
        events = [entered, woke, event(his.Cancellation(), 50, "off"), undone]
    true = Recording.of("op", [entered, woke], [minute(n) for n in range(40)], {"heart_rate": range(60, 100)})
    timed = [(e.known_at, e) for e in events] + [(sample.observed_at, sample) for sample in true.samples()]
    scores, _ = played(timed)
    assert scores["op", "pain"] == imported([true])[0]["op", "pain"] > 0


@pytest.mark.parametrize(("days", "taken"), [(29, True), (31, False), (89, False)])
def test_an_import_takes_results_from_as_far_back_as_live_matching_does(tmp_path, days, taken):
    (tmp_path / "cases.csv").write_text(f"operation_id,patient_id,in_room\nop,p,{as_datetime(T0)}\n")
    (tmp_path / "labs.csv").write_text(
        f"patient_id,time,analyte,value,unit\np,{as_datetime(T0 - days * DAY)},albumin,30,g/L\n"
    )
    intake = Intake(LONG_AFTER)
    (recording,) = read_hospital([tmp_path], Mapping(timezone="UTC"), intake)
    assert any(event.lab for event in recording.events) == taken
    causes = [fault.cause for fault in intake.first_rejections]
    assert causes == ([] if taken else ["the row has no operation within 30 days after it"])
