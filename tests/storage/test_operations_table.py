import pytest

from periop.schemas import his
from support.archives import store
from support.theatre import event, facts, minute, numbered, step

PLANNED, MOVED = (event(his.Booking(location=room), at) for room, at in (("or1", -9), ("or2", -5)))
BOOKED = event(his.Booking("hip"), -9, "booking", patient_id="ann")
MISFILED = event(his.DrugDose("morphine", 5, "mg"), 2, "dose", patient_id="bea")
MERGE = event(his.PatientMerge("ann"), 3, "merge", patient_id="bea")


def withdrawal(of):
    return event(his.Withdrawal(), 0, of, revision=1)


@pytest.fixture(params=[1, 9], ids=["one by one", "together"])
def row_after(request, archive):
    def row(*events):
        journal = numbered(map(facts, events))
        for first in range(0, len(journal), request.param):
            store(archive, journal[first : first + request.param])
        (only,) = archive.operations()
        return only

    return row


@pytest.mark.parametrize(
    ("events", "location"),
    [
        ((PLANNED, MOVED), "or2"),
        ((MOVED, PLANNED), "or2"),
        ((PLANNED, step("IN_ROOM", 0, "or3")), "or3"),
        ((step("IN_ROOM", 0, "or3"), PLANNED, step("IN_RECOVERY", 9, "bay")), "or3"),
        ((step("IN_ROOM", 0), PLANNED), "or1"),
    ],
)
def test_the_location_is_the_room_entered_or_else_the_latest_plan(row_after, events, location):
    assert row_after(*events).location == location


def test_a_withdrawn_entry_to_the_room_leaves_the_list(row_after):
    row = row_after(PLANNED, step("IN_ROOM", 0, "or3"), withdrawal("IN_ROOM"))
    assert (row.location, row.began_at) == ("or1", minute(-9))


@pytest.mark.parametrize(
    ("events", "patient"),
    [
        ((BOOKED, MISFILED), "ann"),
        ((MISFILED,), "bea"),
        ((MISFILED, withdrawal("dose")), None),
        ((BOOKED, MERGE), "bea"),
        ((BOOKED, MERGE, withdrawal("merge")), "ann"),
        ((BOOKED, step("IN_ROOM", 0, patient_id="bea")), None),
    ],
)
def test_the_patient_is_the_one_that_the_standing_events_name(row_after, events, patient):
    assert row_after(*events).patient_id == patient
