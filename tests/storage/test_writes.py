from sqlalchemy import select

from periop.schemas import his
from periop.schemas.outputs import RiskEvent
from periop.storage import tables
from periop.storage.archive import OperationRow, Selection
from periop.streams.engine import Engine
from support.archives import store
from support.theatre import Probe, event, facts, minute, numbered, risks, step, vitals

JOURNAL = numbered(
    [
        facts(event(his.Booking("Robert'); DROP TABLE journal;--", location="planned"), -60, patient_id="p")),
        facts(step("IN_ROOM", 0, "OR 2")),
        vitals(0, 16),
    ]
)
OUTPUTS = Engine([Probe()]).fold(JOURNAL)


def test_what_is_written_reads_back_once_however_often_it_comes(archive):
    store(archive, JOURNAL[:2], OUTPUTS[:3])
    store(archive, JOURNAL * 2, OUTPUTS * 2)
    assert list(archive.journals(["op"])) == [JOURNAL]
    assert archive.events(tables.pain_risk, RiskEvent, ["op"]) == risks(OUTPUTS)


def test_sql_users_see_each_event_in_columns(archive):
    store(archive, JOURNAL, OUTPUTS)
    column = tables.pain_risk.c
    query = select(column.event_time, column.probability, column.reason).order_by(column.sequence)
    with archive.engine.connect() as connection:
        assert connection.execute(query).all() == [
            (e.event_time, e.probability, e.reason) for e in risks(OUTPUTS)
        ]


def test_operations_are_selected_by_where_and_when_they_took_place(archive):
    for journalled in JOURNAL:
        store(archive, [journalled])
    row = OperationRow("op", "p", "OR 2", "Robert'); DROP TABLE journal;--", minute(0))
    assert archive.operations(Selection(since=minute(0), locations=["or 2"])) == [row]
    assert archive.operations(Selection(until=minute(0))) == []
