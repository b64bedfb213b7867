"""The engine's invariants, on generated operations."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from periop.feeds.recording import Recording
from periop.schemas import his, internal
from periop.schemas.journal import JournalEntry
from periop.schemas.outputs import Notice, Unused
from periop.schemas.record import MINUTE, SECOND
from periop.schemas.samples import Samples
from periop.streams.engine import Engine
from periop.streams.engine.medians import grouped_medians
from periop.streams.engine.operation import Operation
from support.theatre import FACTS, Probe, clock, event, facts, minute, numbered, only, risks, step

seeds = st.integers(0, 2**32)


def engine():
    return Engine([Probe(), Probe(FACTS, "death-30d")], [Probe(outcome="icu-stay")])


def recording(seed, operation="op"):
    rng = np.random.default_rng(seed)
    length, count = rng.integers(8, 50), rng.integers(5, 150)

    def channel(*values):
        return rng.choice([*values, np.nan], count)

    def at():
        return float(rng.uniform(-5, length + 5))

    bodies = [
        *(his.DrugDose("fentanyl", int(rng.integers(1, 9)) / 100, "mg") for _ in range(4)),
        *(his.LabResult("lactate", float(rng.integers(1, 9)), "mmol/L") for _ in range(4)),
        *(his.Assessment(asa=int(rng.integers(1, 5))) for _ in range(3)),
        his.Withdrawal(),
    ]
    events = [
        event(body, at(), f"e{rng.integers(8)}", operation, revision=int(rng.integers(2))) for body in bodies
    ]
    steps = {"IN_ROOM": rng.uniform(0, 4), "INCISION": 6, "AWAKE": length - 2.5, "OUT_OF_ROOM": length - 1}
    events += [
        step(name, float(when), operation=operation) for name, when in steps.items() if rng.random() < 0.8
    ]
    times = minute(0) + rng.integers(0, length * 4, count) * 15 * SECOND
    channels = {"heart_rate": channel(0, *range(50, 60)), "nibp_sys": channel(110, 120), "etco2": channel(35)}
    return Recording.of(operation, events, times, channels)


def arrival(operation, seed, repeats=0.2):
    """Any order within the allowed lateness, with repeats, packed anyhow."""
    rng = np.random.default_rng(seed)
    rows = np.concatenate([operation.rows, operation.rows[rng.random(len(operation.rows)) < repeats]])
    rows = rows[np.argsort(rows["at"] + rng.integers(0, 10 * MINUTE, len(rows)))]
    packs = np.split(rows, np.flatnonzero(rng.random(len(rows)) < rng.random()))
    entries = [
        JournalEntry(operation.operation_id, 0, Samples.of("vitals", pack, operation.extra_channels))
        for pack in packs
        if len(pack)
    ]
    for one in operation.events:
        for _ in range(1 + (rng.random() < repeats)):
            entries.insert(rng.integers(len(entries) + 1), facts(one))
    return [*entries, clock(10**6, operation.operation_id)]


@given(seeds, seeds, st.floats(0, 1))
def test_no_later_entry_changes_an_earlier_event(seed, order, share):
    journal = numbered(arrival(recording(seed), order))
    cut = int(share * len(journal))
    earlier = [output for output in engine().fold(journal) if output.journal_offset < cut]
    assert engine().fold(journal[:cut]) == earlier


@given(seeds, seeds)
def test_events_do_not_depend_on_batches_company_restarts_or_redelivery(seed, order):
    rng = np.random.default_rng(order)
    queues = [arrival(recording(seed + i, f"op{i}"), order) for i in range(3)]
    turns = rng.permutation([i for i, queue in enumerate(queues) for _ in queue])
    journal = numbered([queues[i].pop(0) for i in turns])

    live, outputs, done = engine(), [], 0
    while done < len(journal):
        again, done = max(done - rng.integers(3), 0), done + rng.integers(1, 12)
        outputs += live.fold(journal[again:done])
        if rng.random() < 0.5:
            snapshots, live = {key: op.snapshot() for key, op in live.operations.items()}, engine()
            live.operations = {key: Operation.restore(snapshot) for key, snapshot in snapshots.items()}

    for name in ("op0", "op1", "op2"):
        own = [j._replace(entry=internal.decode(internal.encode(j.entry), JournalEntry)) for j in journal]
        alone = engine().fold(j for j in own if j.entry.operation_id == name)
        assert [output for output in outputs if output.operation_id == name] == alone
    assert len({output.event_id for output in outputs}) == len(outputs)


@given(seeds, seeds, seeds)
def test_order_and_repeats_do_not_change_the_final_scores(seed, one, other):
    def final(order):
        outputs = risks(engine().fold(numbered(arrival(recording(seed), order))))
        return {e.outcome: (e.probability, e.reason, e.event_time, e.missing, e.stale) for e in outputs}

    assert final(one) == final(other)


@given(seeds, seeds)
def test_sequence_numbers_rise(seed, order):
    outputs = risks(engine().fold(numbered(arrival(recording(seed), order))))
    for outcome in ("pain", "death-30d"):
        sequences = [e.sequence for e in outputs if e.outcome == outcome]
        assert sequences == sorted(set(sequences))


@given(seeds, seeds)
def test_every_repeated_sample_is_reported(seed, order):
    entries = arrival(recording(seed), order)
    rows = np.concatenate([entry.samples.rows for entry in entries if entry.samples])
    rows["values"][rows["values"] == 0] = np.nan
    distinct = {(row["at"], row["values"].tobytes()) for row in rows}
    reported = only(Notice, engine().fold(numbered(entries)))
    repeats = sum(n.count for n in reported if n.reason is Unused.REPEAT and n.subject == "vitals")
    assert repeats == len(rows) - len(distinct)


@given(seeds)
def test_grouped_medians_equal_numpy(seed):
    rng = np.random.default_rng(seed)
    groups = np.sort(rng.integers(0, 9, 40))
    values = np.where(rng.random((40, 3)) < 0.4, np.nan, rng.normal(0, 50, (40, 3))).astype(np.float32)
    for group, medians in zip(*grouped_medians(groups, values), strict=True):
        expected = np.ma.median(np.ma.masked_invalid(values[groups == group]), axis=0).filled(np.nan)
        np.testing.assert_allclose(medians, expected, rtol=1e-6)
