"""Verification, against archives written as the workers write them, crashes included."""

import time
from dataclasses import dataclass

import msgspec
import pytest

from periop.evaluation.replay import verify as verifying
from periop.evaluation.replay.source import ReplaySource
from periop.schemas import his, wire
from periop.schemas.outputs import AlertEvent, Notice, RiskEvent
from periop.storage.archive import Archive
from periop.storage.writes import table_for
from periop.streams.engine import AlertPolicy, AlertRule, Engine
from periop.streams.engine.operation import Operation
from support.archives import store
from support.theatre import HeartRate, Probe, clock, event, facts, numbered, only, step, vitals

OLD, NEW, THIRD = HeartRate(name="old"), Probe(name="new"), Probe(name="third")


@dataclass
class ProbeBundle:
    probe: Probe

    @property
    def digest(self):
        return self.probe.identity.digest

    def model(self):
        return self.probe


def journal(operation="op"):
    entries = [facts(step("IN_ROOM", 0, operation=operation), step("INCISION", 1, operation=operation))]
    for start in range(0, 60, 5):
        entries.append(vitals(start, start + 5, operation=operation, heart_rate=150 if start < 40 else 60))
    dose = facts(event(his.DrugDose("fentanyl", 0.1, "mg"), 61, operation=operation))
    return numbered([*entries, dose, dose, clock(10**5, operation)])


def worked(*stints):
    """What workers publish. A stint is an engine, the entries it checkpoints, and those it loses."""
    outputs, snapshots = [], {}
    for engine, kept, lost in stints:
        engine.operations = {key: Operation.restore(snapshot) for key, snapshot in snapshots.items()}
        outputs += engine.fold(kept)
        snapshots = {key: operation.snapshot() for key, operation in engine.operations.items()}
        outputs += engine.fold(lost)
    return outputs


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr(verifying, "SECOND_LOOK_AFTER_S", 0)

    def check(entries, outputs, models=(OLD, NEW, THIRD), change=None):
        url = f"sqlite:///{tmp_path}/archive.db"
        archive = Archive.open(url, create=True)
        store(archive, entries, outputs)
        if change:
            table = table_for(change)
            with archive.engine.begin() as connection:
                row = table.update().where(table.c.event_id == change.event_id)
                connection.execute(row.values(payload=wire.encode(change)))
        ids = [row.operation_id for row in archive.operations()]
        return verifying.verify(ReplaySource(url, [ProbeBundle(model) for model in models]), ids)

    return check


def test_an_untouched_archive_passes_and_every_event_is_compared(check):
    outputs = Engine([OLD], [NEW]).fold(journal())
    verdict = check(journal(), outputs)
    assert only(AlertEvent, outputs) and only(Notice, outputs)
    assert verdict.passed
    assert (verdict.compared, verdict.pending) == (len(only(RiskEvent | AlertEvent | Notice, outputs)), 0)


@pytest.mark.parametrize(("shift", "mismatched"), [(2e-5, 1), (5e-6, 0)])
def test_one_altered_score_is_caught_and_named(check, shift, mismatched):
    outputs = Engine([OLD]).fold(journal())
    score = only(RiskEvent, outputs)[5]
    altered = msgspec.structs.replace(score, probability=score.probability + shift)
    verdict = check(journal(), outputs, change=altered)
    assert verdict.mismatched == mismatched
    if mismatched:
        assert verdict.first.event_id == score.event_id
        assert f"probability was published as {altered.probability}, and replays as 0.75" in str(
            verdict.first
        )


@pytest.mark.parametrize("kind", [RiskEvent, AlertEvent, Notice])
@pytest.mark.parametrize("place", [0, -1])
def test_a_lost_event_is_missing(check, kind, place):
    outputs = Engine([OLD]).fold(journal())
    lost = only(kind, outputs)[place]
    verdict = check(journal(), [output for output in outputs if output is not lost])
    assert (verdict.kinds, verdict.first.event_id) == ({"missing": 1}, lost.event_id)


def test_an_event_from_nowhere_is_extra(check):
    outputs = Engine([OLD]).fold(journal())
    forged = msgspec.structs.replace(only(AlertEvent, outputs)[0], event_id="forged")
    assert check(journal(), [*outputs, forged]).kinds == {"extra": 1}


def strict():
    return Engine([OLD], policy=AlertPolicy({"pain": AlertRule(threshold=0.9)}))


HISTORIES = {
    "new bundle": lambda j: [(Engine([OLD]), j[:6], []), (Engine([NEW]), j[6:], [])],
    "new policy": lambda j: [(Engine([OLD]), j[:2], []), (strict(), j[2:], [])],
    "and back": lambda j: [
        (Engine([OLD]), j[:4], []),
        (Engine([NEW]), j[4:8], []),
        (Engine([OLD]), j[8:], []),
    ],
    "crash, new bundle": lambda j: [(Engine([OLD]), j[:4], j[4:12]), (Engine([NEW]), j[4:], [])],
    "crash, new policy": lambda j: [(Engine([OLD]), j[:2], j[2:12]), (strict(), j[2:], [])],
    "crash before any checkpoint": lambda j: [(Engine([OLD]), [], j[:9]), (Engine([NEW]), j, [])],
    "dead end": lambda j: [
        (Engine([OLD]), j[:3], []),
        (Engine([NEW]), [], j[3:8]),
        (Engine([OLD]), j[3:10], []),
        (Engine([THIRD]), j[10:], []),
    ],
}


@pytest.mark.parametrize("history", HISTORIES)
def test_every_branch_of_a_history_passes(check, history):
    outputs = worked(*HISTORIES[history](journal()))
    verdict = check(journal(), outputs)
    assert verdict.passed
    assert verdict.compared == len({e.event_id for e in only(RiskEvent | AlertEvent | Notice, outputs)})


def test_a_branch_hides_neither_an_altered_score_nor_a_lost_one(check):
    outputs = worked(*HISTORIES["crash, new bundle"](journal()))
    old, new = ([e for e in only(RiskEvent, outputs) if e.bundle == m.identity.digest] for m in (OLD, NEW))
    altered = msgspec.structs.replace(old[-1], probability=0.123)
    verdict = check(journal(), [output for output in outputs if output is not new[3]], change=altered)
    assert verdict.kinds == {"different": 1, "missing": 1}


def test_a_missing_bundle_is_named(check):
    verdict = check(journal(), worked(*HISTORIES["new bundle"](journal())), models=[OLD])
    assert not verdict.passed
    assert verdict.missing_bundles == {NEW.identity.digest: 1}


def test_operations_from_another_revision_of_the_engine_are_counted(check, monkeypatch):
    outputs = Engine([OLD]).fold(journal())
    assert check(journal(), outputs).other_revision == 0
    monkeypatch.setattr(verifying, "REVISION", verifying.REVISION + 1)
    assert check(journal(), outputs).other_revision == 1


def test_imported_operations_have_nothing_to_compare(check):
    verdict = check(journal() + journal("imported"), Engine([OLD]).fold(journal()))
    assert (verdict.verified, verdict.operations, verdict.never_scored) == (True, 1, 1)


def just_now():
    now = round(time.time() * 1000)
    return [j._replace(entry=msgspec.structs.replace(j.entry, received_at=now)) for j in journal()[:-1]]


@pytest.mark.parametrize(("journalled", "scored"), [(15, 8), (8, 15)])
def test_what_is_on_its_way_to_the_archive_is_pending(check, journalled, scored):
    entries = just_now()
    verdict = check(entries[:journalled], Engine([OLD]).fold(entries[:scored]))
    assert verdict.passed
    assert verdict.pending == len([e for e in Engine([OLD]).fold(entries) if e.journal_offset >= 8])


def test_a_gap_is_missing_however_recent(check):
    entries = just_now()
    outputs = Engine([OLD]).fold(entries)
    outputs.remove(only(RiskEvent, outputs)[3])
    assert check(entries, outputs).kinds == {"missing": 1}
