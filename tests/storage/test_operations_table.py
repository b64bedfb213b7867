import pytest
from sqlalchemy import select

from periop.schemas import his
from periop.storage import tables
from periop.storage.archive import Archive
from support.archives import store
from support.theatre import event, facts, numbered, step

PLANNED, MOVED = (event(his.Booking(location=room), at) for room, at in (("or1", -9), ("or2", -5)))


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(
    ("events", "location"),
    [
        ((PLANNED, MOVED), "or2"),
        ((PLANNED, step("IN_ROOM", 0, "or3")), "or3"),
        ((step("IN_ROOM", 0, "or3"), PLANNED), "or3"),
        ((step("IN_ROOM", 0), PLANNED), "or1"),
    ],
)
def test_the_location_is_the_room_entered_or_else_the_latest_plan(tmp_path, events, location, batch_size):
    archive = Archive.open(f"sqlite:///{tmp_path}/archive.db", create=True)
    journal = numbered(map(facts, events))
    for first in range(0, len(journal), batch_size):
        store(archive, journal[first : first + batch_size])
    with archive.engine.connect() as connection:
        assert connection.scalar(select(tables.operations.c.location)) == location
    archive.engine.dispose()
