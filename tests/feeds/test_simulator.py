"""The simulator keeps its promises: seeded, consistent, true in the end, and honest about its risks."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from typer.testing import CliRunner

from periop.app.cli import app
from periop.evaluation.labels import label
from periop.feeds.simulator import Suite
from periop.models.metrics import auroc
from periop.schemas.his import Step
from periop.schemas.record import DAY, MINUTE, InvalidInput
from periop.schemas.timeline import standing
from periop.storage.archive import Archive
from periop.streams.engine.chart import Chart
from support.theatre import KEY, T0


def content(operation):
    """What is true of it, wherever and whenever it took place."""
    start, recording = operation.slot.in_room_at, operation.recording
    events = [(e.occurred_at - start, e.dose, e.lab, e.pain, e.death) for e in standing(recording.events)]
    return events, operation.true_risk


def test_an_operation_depends_on_its_seed_and_index_alone():
    few = list(Suite(3, seed=4))
    many = list(Suite(9, seed=4, theatres=1, start=T0, sample_period_s=60, late_share=1, correction_share=1))
    assert list(map(content, few)) == list(map(content, many[:3]))
    again, other = (next(Suite(1, seed=seed).recordings()) for seed in (4, 5))
    assert again.journal("s", KEY, T0) == few[0].recording.journal("s", KEY, T0)
    assert other.operation_id != again.operation_id
    assert other.events[0].patient_id != again.events[0].patient_id


def test_no_two_patients_share_a_theatre_or_a_bay():
    stays = defaultdict(list)
    for operation in Suite(150, theatres=5, sample_period_s=60, correction_share=0.5):
        at = {e.milestone.step: e for e in standing(operation.recording.events) if e.milestone}
        assert list(at) == list(Step)[1:]
        for came, left in ((Step.IN_ROOM, Step.OUT_OF_ROOM), (Step.IN_RECOVERY, Step.OUT_OF_RECOVERY)):
            stays[at[came].milestone.location].append((at[came].occurred_at, at[left].occurred_at))
    assert sum(place.startswith("OR-") for place in stays) == 5
    assert all(a[1] + 10 * MINUTE < b[0] for held in stays.values() for a, b in pairwise(sorted(held)))


def test_mistakes_of_every_kind_are_put_right_within_ten_minutes():
    events = [e for r in Suite(20, sample_period_s=60, correction_share=0.5).recordings() for e in r.events]
    first = {e.event_id: e for e in events if e.revision == 0}
    fixes = [(first[e.event_id], e) for e in events if e.revision]
    assert any(new.withdrawal for _, new in fixes)
    assert any(new.dose and new.dose != old.dose for old, new in fixes)
    assert any(new.milestone != old.milestone for old, new in fixes)
    assert any(new.occurred_at != old.occurred_at for old, new in fixes)
    assert all(old.known_at < new.known_at for old, new in fixes)
    assert max(e.known_at - e.occurred_at for e in events) <= 10 * MINUTE


def test_length_and_sample_period_are_as_set():
    (operation,) = Suite(1, minutes=180, sample_period_s=2, dropout_share=0)
    times = operation.recording.rows["at"]
    in_room = times[times < operation.slot.in_room_at + 180 * MINUTE]
    assert len(in_room) == 5_399
    assert set(np.diff(in_room)) == {2_000}


@pytest.fixture(scope="module")
def cohort():
    return list(Suite(1_500, seed=7, sample_period_s=60))


@pytest.mark.parametrize("outcome", ["pain", "death-30d", "in-hospital-death", "icu-stay"])
def test_labels_follow_the_true_risk(cohort, outcome):
    labels = [label(outcome, standing(o.recording.events), o.slot.in_room_at) for o in cohort]
    risks = np.array([o.true_risk[outcome] for o in cohort])
    assert None not in labels
    assert abs(sum(labels) - risks.sum()) < 4 * np.sqrt(risks @ (1 - risks))
    assert auroc(labels, risks) > 0.75


def test_every_event_passes_the_checks_and_the_usual_factors_are_charted(cohort):
    seen = set()
    for operation in cohort[:200]:
        journal = operation.recording.journal("simulator", KEY, T0)
        seen |= Chart.of(standing(f.event for _, entry in journal for f in entry.facts)).facts.keys()
    labs = {f"lab:{name}" for name in ("haemoglobin", "rdw", "egfr", "creatinine")}
    assert seen >= labs | {"asa", "urgency", "magnitude", "has:stroke", "dose:opioid", "fluid:blood_loss"}


@pytest.mark.parametrize("speed", [1, 60, float("inf")])
def test_a_timed_suite_never_overtakes_the_wall_clock(speed):
    suite = Suite(3, start=T0, sample_period_s=60).timed_for(speed, T0)
    stream = list(suite.stream(T0))
    assert all(at <= T0 + max(at - suite.start, 0) / speed + 1 for at, _ in stream)
    assert sum(bool(getattr(record, "pain", None)) for _, record in stream) == 9
    assert not any(getattr(record, "follow_up", None) for _, record in stream)


def test_at_full_speed_a_suite_of_the_past_keeps_its_dates():
    assert Suite(3).timed_for(float("inf"), T0) == Suite(3)


def test_an_archive_gets_nothing_from_the_future():
    suite = Suite(5, start=T0, sample_period_s=60)
    assert max(e.known_at for r in suite.finished(T0 + DAY) for e in r.events) <= T0 + DAY
    with pytest.raises(InvalidInput, match="in the future"):
        suite.finished(T0)


def test_simulating_into_an_archive_can_be_repeated_but_not_contradicted(database):
    def run(*flags):
        command = ["simulate", "--operations", "4", "--database", database, *flags]
        return CliRunner().invoke(app, command, env={"PERIOP_PSEUDONYM_KEY": KEY.decode()})

    assert run().output == "4 operations archived, 0 already there\n"
    assert run().output == "0 operations archived, 4 already there\n"
    assert "4 operations were refused" in str(run("--sample-period", "60").exception)
    archive = Archive.open(database)
    (journal,) = archive.journals(["sim1-0001"])
    archive.engine.dispose()
    assert journal == next(Suite().recordings()).journal("simulator", KEY, T0)
