"""`erase` removes the named patient's operations and no others, whatever was misfiled on the way."""

import json

import pytest

from periop.schemas import his
from periop.schemas.record import DAY
from periop.schemas.vitals import VitalsSample
from periop.streams.kafka.cluster import Cluster
from support.archives import store
from support.services.workers import command
from support.theatre import event, minute, numbered
from support.ward import Ward, of_patient, step

BOOKED = (
    event(his.Booking("hernia", location="OR-1"), 0, "booking a", "a", patient_id="patient ann"),
    event(his.Booking("knee"), 0, "booking b", "b", patient_id="patient bea"),
)
MERGE = of_patient("bea", his.PatientMerge("patient ann"), 1, "merge")
MISFILED = event(his.DrugDose("morphine", 5, "mg"), 2, "dose", "a", patient_id="patient bea")
MISTAKES = {
    "a withdrawn merge": (MERGE, of_patient("bea", his.Withdrawal(), 1, "merge", revision=1)),
    "a misfiled dose": (MISFILED,),
    "a withdrawn dose": (
        MISFILED,
        event(his.Withdrawal(), 2, "dose", "a", patient_id="patient bea", revision=1),
    ),
}


@pytest.fixture
def hospital(archive):
    """Call it with what the HIS sent, and any waits. It gives a way to run `erase`."""

    def send(*events):
        ward = Ward()
        for one in events:
            ward.wait(one) if isinstance(one, int) else ward.send(one)
        for journalled in numbered(ward.journal):
            store(archive, [journalled])
        return erase

    def erase(patient, *flags, typed=None):
        """What it said, and the operations that are left."""
        url = archive.engine.url.render_as_string(hide_password=False)
        arguments = "erase", "--patient", f"patient {patient}", *flags
        _, said = command(Cluster("unused"), url, *arguments, typed=typed)
        return said, [row.operation_id for row in archive.operations()]

    return send


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize(("patient", "left"), [("ann", ["b"]), ("bea", ["a"])])
def test_only_the_named_patients_operation_goes(hospital, mistake, patient, left):
    erase = hospital(*BOOKED, *MISTAKES[mistake])
    assert erase(patient, "--yes")[1] == left


@pytest.mark.parametrize("patient", ["ann", "bea"])
def test_a_merge_that_stands_takes_both(hospital, patient):
    assert hospital(*BOOKED, MERGE)(patient, "--yes")[1] == []


def test_the_operations_are_listed_before_the_question(hospital):
    erase = hospital(*BOOKED, step("a", "IN_ROOM", 60, "OR-2", "ann"))
    said, left = erase("ann", typed="n\n")
    assert said.splitlines()[0] == "a  2023-11-14 23:00 UTC  OR-2  hernia"
    assert left == ["b", "a"]


def test_an_operation_that_only_mentions_the_patient_is_named_and_kept(hospital):
    erase = hospital(*BOOKED, MISFILED)
    report = json.loads(erase("bea", "--dry-run", "--json")[0])
    assert (report["operation_ids"], report["kept"]) == (["b"], ["a"])
    assert "keeping a, whose patient is someone else" in erase("bea", "--yes")[0]


def test_an_operation_in_dispute_goes_only_by_its_own_id(hospital):
    erase = hospital(BOOKED[0], step("a", "IN_ROOM", 5, patient="cat"))
    said, left = erase("cat", "--yes")
    assert "It appears only in a" in said and left == ["a"]
    assert erase("cat", "--operation", "a", "--yes")[1] == []


@pytest.mark.parametrize("ending", [his.Withdrawal(), his.Cancellation()], ids=["withdrawn", "replaced"])
def test_a_booking_that_no_longer_stands_is_still_its_patients(hospital, ending):
    erase = hospital(
        *BOOKED, event(his.Cancellation(), 1, operation="a"), event(ending, 0, "booking a", "a", revision=1)
    )
    assert erase("ann", "--yes")[1] == ["b"]


def test_a_withdrawn_dose_does_not_claim_an_operation_that_names_nobody(hospital):
    erase = hospital(BOOKED[1], VitalsSample(minute(1), "a", heart_rate=70), *MISTAKES["a withdrawn dose"])
    assert erase("bea", "--yes")[1] == ["a"]


@pytest.mark.parametrize(("patient", "left"), [("ann", ["b"]), ("bea", ["a"])])
def test_a_merge_is_withdrawn_even_for_an_operation_that_matching_has_forgotten(hospital, patient, left):
    erase = hospital(BOOKED[0], 60 * DAY, BOOKED[1], MERGE, 35 * DAY, MISTAKES["a withdrawn merge"][1])
    assert erase(patient, "--yes")[1] == left


def test_a_merge_still_stands_after_an_operation_is_moved_to_someone_else(hospital):
    misbooked, moved = (
        event(his.Booking("hip"), 0, "booking c", "c", patient_id=f"patient {name}", revision=revision)
        for revision, name in enumerate(["ann", "cat"])
    )
    assert hospital(*BOOKED, misbooked, MERGE, moved)("bea", "--yes")[1] == ["c"]
