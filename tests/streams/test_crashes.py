"""Crashes and limits, in one process."""

from itertools import zip_longest

import numpy as np

from periop.feeds.simulator import Suite
from periop.models.bundle import Bundle
from periop.schemas import his
from periop.schemas.checks import MAX_EXTRA_CHANNELS
from periop.schemas.journal import JournalEntry
from periop.schemas.outputs import AlertEvent, Notice, RiskEvent, Unused
from periop.schemas.record import DAY
from periop.schemas.samples import Samples
from periop.streams.engine import AlertPolicy, AlertRule, Engine
from periop.streams.engine.operation import Operation
from periop.streams.publisher import MAX_RECORD_BYTES
from periop.streams.stages.admission import refused_operations
from support.theatre import KEY, Probe, clock, event, facts, minute, numbered, only, step, vitals


def test_a_crash_at_any_journal_position_changes_nothing():
    """The successor starts from the snapshot taken there, and is handed the last few entries again."""
    models = [Bundle.read(f"shipped:{name}").model() for name in ("pain", "death-30d")]
    policy = AlertPolicy({"pain": AlertRule(threshold=0.01, persistence=1)})
    recordings = Suite(2, seed=5, minutes=15, sample_period_s=30, correction_share=0.2).recordings()
    journals = (
        [entry for _, entry in r.journal("simulator", KEY, minute(0) + 999 * DAY)] for r in recordings
    )
    journal = numbered(filter(None, (entry for turn in zip_longest(*journals) for entry in turn)))
    uninterrupted = Engine(models, policy=policy).fold(journal)
    assert only(AlertEvent, uninterrupted) and any(e.probability for e in only(RiskEvent, uninterrupted))

    doomed, published = Engine(models, policy=policy), []
    for position, entry in enumerate(journal):
        successor = Engine(models, policy=policy)
        successor.operations = {
            name: Operation.restore(op.snapshot()) for name, op in doomed.operations.items()
        }
        assert published + successor.fold(journal[max(position - 3, 0) :]) == uninterrupted, position
        published += doomed.fold([entry])


def test_no_flood_makes_an_operation_too_large_to_save():
    engine, rng = Engine([Probe()]), np.random.default_rng(1)
    names = {f"channel_{i}": 50 for i in range(MAX_EXTRA_CHANNELS)}
    long = his.Assessment(measures={f"{i:0200}": 1 for i in range(250)})
    entries = [vitals(0, 72 * 60, every_s=60, heart_rate=70, **names)]
    entries += (facts(event(long, 1, f"e{i}")) for i in range(60))
    entries += (facts(event(his.Milestone(his.Step.IN_ROOM, "x" * 500), 0, f"m{i}")) for i in range(600))
    template = vitals(72 * 60, 72 * 60 + 1, every_s=60, heart_rate=70, **names).samples
    for _ in range(80):
        rows = template.rows.repeat(700)
        rows["at"] += rng.integers(0, 60_000, len(rows))
        rows["values"][:, 9:] = rng.uniform(1, 99, (len(rows), len(names)))
        entries.append(JournalEntry("op", minute(0), Samples.of("vitals", rows, template.extra_channels)))

    largest, refused = 0, set()
    for entry in numbered(entries):
        notices = only(Notice, engine.fold([entry]))
        refused |= {notice.subject[0] for notice in notices if notice.reason is Unused.OVER_LIMIT}
        if entry.entry.samples:
            largest = max(largest, len(engine.operations["op"].snapshot()))
    assert refused == {"e", "m", "v"}
    assert largest < MAX_RECORD_BYTES * 0.9


def test_made_up_operation_ids_cannot_keep_real_operations_out():
    engine = Engine([Probe()])

    def offer(entries):
        journal = numbered(entries)
        refused = refused_operations(engine.operations, journal, 6)
        engine.fold(j for j in journal if j.entry.operation_id not in refused)
        return refused

    assert offer(vitals(0, 1, operation=f"made-up-{i}") for i in range(5)) == {"made-up-3", "made-up-4"}
    assert offer(facts(step("IN_ROOM", 0, operation=f"real-{i}")) for i in range(4)) == {"real-3"}
    assert offer([vitals(1, 2, operation="real-0"), vitals(1, 2, operation="made-up-0")]) == set()
    engine.fold(numbered([clock(10**5, "made-up-0")], 99))
    assert offer([facts(step("IN_ROOM", 0, operation="real-3"))]) == set()
