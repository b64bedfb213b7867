"""The alert policy, through the whole engine."""

from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from periop.app.settings import read_toml
from periop.schemas import his, internal
from periop.schemas.journal import JournalEntry
from periop.schemas.outputs import MONITOR, AlertCause, AlertEvent, AlertState, NoScore, Provenance, Trigger
from periop.schemas.record import HOUR, SECOND, InvalidInput
from periop.schemas.samples import Span
from periop.schemas.timeline import Phase
from periop.streams.engine import AlertPolicy, AlertRule, Engine
from periop.streams.engine.operation import Operation
from periop.streams.kafka.cluster import Topics
from support.theatre import (
    FACTS,
    HeartRate,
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

LOW, BAND, HIGH, VERY_HIGH = 60, 90, 120, 180
"""Heart rates, which `HeartRate` reads as 30%, 45%, 60% and 90% against a threshold of 50%."""


class Asa(Probe):
    def risk(self, inputs):
        return inputs.facts["asa"] / 10


def surgical(**changes):
    return Asa(FACTS, "death-30d", **{"threshold": 0.35} | changes)


def begun():
    return [facts(step("IN_ROOM", 0, "OR-1"), step("INCISION", 0))]


def bins(*rates, first=0):
    """One bin for each rate. A bin is scored when the next one's samples come."""
    return [vitals(5 * i, 5 * i + 5, heart_rate=rate) for i, rate in enumerate(rates, first)]


def alerts(entries, *models, **rule):
    engine = Engine(models or [HeartRate()], policy=AlertPolicy({"pain": AlertRule(**rule)}))
    return only(AlertEvent, engine.fold(numbered(entries)))


def told(changes):
    return [(e.state, e.cause, (e.event_time - minute(0)) // 60_000) for e in changes]


def asa(value, at_min, revision=0):
    return facts(event(his.Assessment(asa=value), at_min, "asa", revision=revision))


def test_persistence_hysteresis_and_escalation():
    rates = HIGH, LOW, HIGH, HIGH, BAND, BAND, BAND, VERY_HIGH, VERY_HIGH, VERY_HIGH, LOW, LOW, LOW
    outputs = Engine([HeartRate()]).fold(numbered(begun() + bins(*rates)))
    changes = only(AlertEvent, outputs)
    assert told(changes) == [
        ("RAISED", "RISK_HIGH", 20),
        ("ESCALATED", "RISK_HIGH", 45),
        ("CLEARED", "RISK_FELL", 60),
    ]
    scores = {score.event_id: score.probability for score in risks(outputs)}
    assert [(scores[e.risk_event_id], e.probability, e.threshold) for e in changes] == [
        (0.6, 0.6, 0.5),
        (0.9, 0.9, 0.8),
        (0.3, 0.3, 0.4),
    ]


def test_a_risk_that_returns_in_the_quiet_period_is_raised_when_it_ends():
    changes = alerts(begun() + bins(HIGH, LOW, *[HIGH] * 5), persistence=1)
    assert [at for _, _, at in told(changes)] == [5, 10, 25]


def test_a_burst_of_charting_is_not_persistence():
    doses = [facts(event(his.DrugDose("fentanyl", 0.05, "mg"), 3 + i / 10)) for i in range(4)]
    assert alerts([*begun(), vitals(0, 3, heart_rate=HIGH), *doses]) == []


def test_pain_alerts_only_while_there_is_time_to_treat_it():
    entries = [facts(step("IN_ROOM", 0)), *bins(*[HIGH] * 4), facts(step("INCISION", 19.9))]
    entries += [*bins(HIGH, HIGH, first=4), facts(step("OUT_OF_ROOM", 30))]
    changes = alerts(entries)
    assert told(changes) == [("RAISED", "RISK_HIGH", 20), ("CLEARED", "PHASE_ENDED", 30)]
    assert {(e.bundle, e.provenance) for e in changes} == {("probe-pain", Provenance.SIMULATED)}


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (facts(event(his.Cancellation(), 2)), AlertCause.OPERATION_CANCELLED),
        (facts(step("OUT_OF_RECOVERY", 2)), AlertCause.OPERATION_CLOSED),
        (clock(10**6), AlertCause.OPERATION_CLOSED),
        (asa(1, 0, revision=1), AlertCause.CORRECTED),
        (facts(event(his.Withdrawal(), 0, "asa", revision=1)), AlertCause.CORRECTED),
    ],
)
def test_how_an_alert_ends(ending, cause):
    raised, cleared = alerts([asa(4, 0), ending], surgical())
    assert (cleared.alert_id, cleared.state, cleared.cause) == (raised.alert_id, AlertState.CLEARED, cause)


def test_a_booking_waits_for_the_assessment_but_not_past_the_door():
    class Age(Probe):
        def risk(self, inputs):
            return inputs.facts["age_years"] / 100

    old, model = facts(event(his.PatientFacts(age_years=90), -60)), Age(FACTS, "death-30d")
    assert alerts([old], model) == []
    assert told(alerts([old, asa(3, -30)], model)) == [("RAISED", "RISK_HIGH", -30)]
    assert told(alerts([old, *begun()], model)) == [("RAISED", "RISK_HIGH", 0)]


def test_a_correction_starts_no_quiet_period():
    policy = AlertPolicy({"death-30d": AlertRule(quiet_s=3_600)})
    outputs = Engine([surgical()], policy=policy).fold(numbered([asa(4, 0), asa(1, 0, 1), asa(4, 0, 2)]))
    assert [e.state for e in only(AlertEvent, outputs)] == ["RAISED", "CLEARED", "RAISED"]


def test_a_mistyped_time_cannot_stretch_the_quiet_period():
    wrong = facts(event(his.Assessment(asa=1), 24 * 60, "tomorrow"))
    withdrawn = facts(event(his.Withdrawal(), 1, "tomorrow", revision=1))
    policy = AlertPolicy({"death-30d": AlertRule(quiet_s=900)})
    outputs = Engine([surgical()], policy=policy).fold(numbered([asa(4, 0), wrong, withdrawn]))
    assert [e.cause for e in only(AlertEvent, outputs)] == ["RISK_HIGH", "RISK_FELL", "RISK_HIGH"]


def test_a_silent_monitor_is_an_alert_and_never_low_risk():
    entries = [*begun(), asa(2, 0), *bins(HIGH, HIGH, HIGH), clock(19), asa(3, 0, revision=1)]
    outputs = Engine([HeartRate()]).fold(numbered([*entries, vitals(20, 21, heart_rate=HIGH)]))
    assert [(e.subject, e.cause) for e in only(AlertEvent, outputs)] == [
        ("pain", "RISK_HIGH"),
        (MONITOR, "MONITOR_SILENT"),
        (MONITOR, "MONITOR_RESUMED"),
    ]
    assert [e.reason for e in risks(outputs) if e.trigger is Trigger.CORRECTION] == [NoScore.MONITOR_SILENT]


def test_an_alert_from_a_backlog_says_how_old_its_data_is():
    late = [replace(entry, received_at=minute(10) + 3 * HOUR) for entry in begun() + bins(HIGH, HIGH, HIGH)]
    assert [e.data_age_s for e in alerts(late)] == [3 * 3_600]


def handed_over(old, new, before, after):
    outputs = old.fold(numbered(before))
    new.operations = {key: Operation.restore(held.snapshot()) for key, held in old.operations.items()}
    return outputs, new.fold(numbered(after, len(before)))


def test_a_new_bundle_recomputes_from_the_bins_and_takes_the_alert_over():
    before, after = begun() + bins(HIGH, HIGH, HIGH), bins(LOW, LOW, LOW, first=3)
    successor = HeartRate(name="next")
    earlier, later = handed_over(Engine([HeartRate()]), Engine([successor]), before, after)
    throughout = HeartRate(name="next")
    Engine([throughout]).fold(numbered(before + after))
    assert risks(later)[0].trigger is Trigger.SETUP_CHANGED
    np.testing.assert_array_equal(successor.seen[-1].bins, throughout.seen[-1].bins)
    (raised,), (cleared,) = only(AlertEvent, earlier), only(AlertEvent, later)
    assert (cleared.alert_id, cleared.cause, cleared.bundle) == (raised.alert_id, "RISK_FELL", "next-pain")


def test_an_outcome_that_is_no_longer_scored_ends_its_alert():
    _, later = handed_over(Engine([surgical()]), Engine([], [surgical()]), [asa(4, 0)], begun())
    assert [e.cause for e in only(AlertEvent, later)] == [AlertCause.NO_LONGER_SCORED]


def test_a_promoted_shadow_scores_at_once():
    trial = surgical(name="trial", threshold=0.25)
    unrelated = facts(event(his.Fluid(his.FluidKind.URINE, 50), 1))
    _, later = handed_over(Engine([surgical()], [trial]), Engine([trial]), [asa(3, 0)], [unrelated])
    assert [(e.state, e.bundle) for e in only(AlertEvent, later)] == [("RAISED", "trial-death-30d")]


def test_the_example_policy_loads():
    policy = read_toml(Path(__file__).parents[2] / "examples/policy.toml", AlertPolicy)
    assert policy.levels("pain", 0.3).phases == (Phase.INCISION, Phase.CLOSURE)
    assert policy.levels("death-30d", 0.3).threshold == 0.05
    assert policy.levels("in-hospital-death", 0.3).threshold == 0.3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[outcomes.pain]\nthreshold = 60", "<= 1.0.*threshold"),
        ("[outcomes.pain]\nquiet = 60", "unknown field `quiet`"),
        ("[outcomes.nausea]", "nausea"),
        ("[outcomes.pain]\nphases = ['closed']", "'closed' is not one of the phases booked, in_room"),
        ("[outcomes.pain]\nclear_below = 0.7", "clear_below <= threshold <= escalate_at, but has 0.7, 0.5"),
    ],
)
def test_a_bad_policy_names_its_fault(tmp_path, text, message):
    (file := tmp_path / "policy.toml").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        Engine([HeartRate()], policy=read_toml(file, AlertPolicy))


def eventful_journal(seed):
    """Swinging risks, silences, milestones out of order, corrections, withdrawals and cancellations."""
    rng, entries, at, rate = np.random.default_rng(seed), begun(), 0, HIGH
    names = ["CLOSURE", "CLOSURE", "INCISION", "AWAKE", "OUT_OF_ROOM", "OUT_OF_RECOVERY"]
    for revision in range(1, rng.integers(10, 90)):
        kind = rng.choice(7, p=[0.62, 0.08, 0.12, 0.03, 0.1, 0.01, 0.04])
        when = at - int(rng.integers(-3, 12))
        if kind == 0:
            rate = rng.choice([LOW, LOW, BAND, HIGH, VERY_HIGH]) if rng.random() < 0.5 else rate
            entries.append(vitals(at, at := at + int(rng.integers(2, 9)), every_s=60, heart_rate=rate))
        elif kind == 1:
            entries.append(clock(at := at + int(rng.integers(1, 25))))
        elif kind == 2:
            body = his.Assessment(asa=int(rng.integers(1, 7)))
            entries.append(facts(event(body, when, f"asa{rng.integers(6)}", revision=revision)))
        elif kind == 3:
            entries.append(
                facts(event(his.Milestone(his.Step[rng.choice(names)]), when, "step", revision=revision))
            )
        elif kind == 4:
            name = str(rng.choice(["step", "step", "cancel", "asa0", "asa1"]))
            entries.append(facts(event(his.Withdrawal(), when, name, revision=revision)))
        elif kind == 5:
            entries.append(facts(event(his.Cancellation(), when, "cancel", revision=revision)))
        elif at >= 5:
            entries.append(vitals(at - 5, at, replaces=Span(minute(at - 5), minute(at)), heart_rate=LOW))
    return numbered([*entries, clock(10**6)])


journals = st.integers(0, 2**32).map(eventful_journal)
rules = st.builds(
    AlertRule,
    persistence=st.integers(1, 3),
    quiet_s=st.sampled_from([0, 600, 1_800]),
    phases=st.sampled_from([None, None, ("incision",), ("in_room", "incision", "closure", "recovery")]),
)
policies = st.builds(lambda a, b: AlertPolicy({"pain": a, "death-30d": b}), rules, rules)
often = settings(max_examples=100)


def engine(policy, shadows=()):
    return Engine([HeartRate(), surgical(threshold=0.25)], shadows, policy=policy)


def by_subject(outputs):
    found = defaultdict(list)
    for change in only(AlertEvent, outputs):
        found[change.subject].append(change)
    return found


@often
@given(journals, policies)
def test_alerts_alternate_and_all_end(journal, policy):
    for changes in by_subject(engine(policy).fold(journal)).values():
        lives = defaultdict(list)
        for change in changes:
            lives[change.alert_id].append(change)
        assert [change for life in lives.values() for change in life] == changes, "two alerts overlapped"
        for life in lives.values():
            assert [e.state for e in life] in (["RAISED", "CLEARED"], ["RAISED", "ESCALATED", "CLEARED"])
        assert all(a.sequence < b.sequence for a, b in pairwise(changes))


@often
@given(journals, policies)
def test_alerts_respect_the_quiet_period_persistence_and_phases(journal, policy):
    outputs = engine(policy).fold(journal)
    found = by_subject(outputs)
    for outcome, threshold in (("pain", 0.5), ("death-30d", 0.25)):
        levels, scores = (
            policy.levels(outcome, threshold),
            [e for e in risks(outputs) if e.outcome == outcome],
        )
        for cleared, raised in pairwise(found[outcome]):
            if cleared.cause is AlertCause.RISK_FELL:
                assert abs(raised.event_time - cleared.event_time) >= levels.quiet_s * SECOND
        for change in found[outcome]:
            run = [score.probability for score in scores if score.sequence <= change.sequence]
            run = run[-levels.persistence :]
            if change.cause is AlertCause.RISK_HIGH:
                assert change.phase in levels.phases
                assert len(run) == levels.persistence and min(run) >= change.threshold >= threshold
            elif change.cause is AlertCause.RISK_FELL:
                assert max(run) < levels.clear_below


@often
@given(journals)
def test_a_high_score_never_goes_without_an_alert(journal):
    eager = AlertRule(persistence=1, quiet_s=0, phases=("incision", "closure"))
    outputs = engine(AlertPolicy({"pain": eager})).fold(journal)
    for score in risks(outputs):
        if (
            score.outcome == "pain"
            and score.phase.lower() in eager.phases
            and (score.probability or 0) >= 0.5
        ):
            so_far = [e for e in by_subject(outputs)["pain"] if e.sequence <= score.sequence]
            assert so_far[-1].state is not AlertState.CLEARED


@given(journals, policies, st.randoms(use_true_random=False))
def test_alerts_equal_their_replay(journal, policy, random):
    live, outputs, done = engine(policy), [], 0
    while done < len(journal):
        again, done = max(done - random.randrange(3), 0), done + random.randrange(1, 8)
        outputs += live.fold(journal[again:done])
        snapshots, live = {key: held.snapshot() for key, held in live.operations.items()}, engine(policy)
        live.operations = {key: Operation.restore(snapshot) for key, snapshot in snapshots.items()}
    archived = [
        item._replace(entry=internal.decode(internal.encode(item.entry), JournalEntry)) for item in journal
    ]
    assert only(AlertEvent, outputs) == only(AlertEvent, engine(policy).fold(archived))


@given(journals, policies)
def test_shadows_change_nothing_that_consumers_see(journal, policy):
    topics = Topics.named()
    shadows = [HeartRate(name="trial", threshold=0.01), Probe(outcome="icu-stay", threshold=0.01)]
    with_shadows = engine(policy, shadows).fold(journal)

    def public(outputs):
        return [event for event in outputs if topics.of(event) != topics.audit]

    assert public(with_shadows) == public(engine(policy).fold(journal))
    assert {e.bundle for e in risks(with_shadows) if e.shadow} == {"trial-pain", "probe-icu-stay"}


def test_the_generated_journals_reach_every_cause():
    seen = {
        e.cause for seed in range(40) for e in only(AlertEvent, engine(None).fold(eventful_journal(seed)))
    }
    assert seen == set(AlertCause) - {AlertCause.UNKNOWN, AlertCause.NO_LONGER_SCORED}
