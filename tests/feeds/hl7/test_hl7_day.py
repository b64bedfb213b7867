"""A simulated day that only HL7 tells of. PERIOP_TEST_DAY=20x100 runs 100 operations in 20 theatres."""

import os
import subprocess
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from periop.feeds.hl7.simulated_messages import MessageWriter, hospital_stream
from periop.feeds.simulator import Suite
from periop.models.bundle import Bundle
from periop.schemas import internal, wire
from periop.schemas.checks import checked
from periop.schemas.journal import JournalEntry
from periop.schemas.outputs import RiskEvent
from periop.schemas.patients import Ownership
from periop.schemas.record import HOUR
from periop.schemas.timeline import Timeline, standing
from periop.streams.engine import Engine
from periop.streams.engine.artefacts import plausible
from periop.streams.engine.chart import Chart
from periop.streams.kafka.wall_clock import wall_clock
from periop.streams.publisher import Message
from support.hospital import cuff, heart_rate, listener, obx, oru, read, siu
from support.services.workers import PERIOP, WorkerProcess, publish, read_topic, total_lag
from support.theatre import KEY, numbered, risks

THEATRES, OPERATIONS = map(int, os.environ.get("PERIOP_TEST_DAY", "3x6").split("x"))
DAY = Suite(OPERATIONS, 1, THEATRES, sample_period_s=30, late_share=0.6, correction_share=0.25)
ROLES = ("sequencer", "matcher", "scorer")
BUNDLES = ("shipped:pain", "shipped:death-30d")


def test_every_simulated_fact_survives_being_spoken():
    suite, writer, now = replace(DAY, operations=40, sample_period_s=60), MessageWriter(), wall_clock()
    heard = defaultdict(list)
    for _, record in hospital_stream(suite, now):
        if not hasattr(record, "observed_at"):
            conversion = read(writer.message(record))
            assert conversion.skipped == conversion.cautions == []
            heard[record.patient_id] += conversion.events.values()

    def chart(events):
        events = standing(checked(event, now, KEY) for event in events)
        chart = Chart.of(events)
        # Of doses given at one instant, which is added first depends on their ids.
        totals = {
            name: dict(zip(times, np.round(values, 9), strict=True))
            for name, (times, values) in chart.series.items()
        }
        timeline = Timeline.of(events)
        course = timeline.phase, timeline.location, timeline.reached_at, timeline.in_room_at
        return (
            course,
            Ownership.of(events).patient(),
            {name: v for name, v in chart.facts.items() if name not in totals},
            totals,
        )

    for operation in suite:
        assert chart(heard[operation.patient_id]) == chart(operation.recording.events)


def readings(entries):
    """By operation: each plausible reading that its journal ends up holding, as (time, channel, value)."""
    held = defaultdict(set)
    for entry in entries:
        if samples := entry.samples:
            ours, rows = held[entry.operation_id], samples.rows
            if span := samples.replaces:
                ours -= {reading for reading in ours if span.start <= reading[0] < span.end}
            row, channel = np.nonzero(plausible(rows["values"].T, samples.extra_channels).T)
            ours |= set(
                zip(
                    rows["at"][row].tolist(),
                    channel.tolist(),
                    rows["values"][row, channel].tolist(),
                    strict=True,
                )
            )
    return held


def journal(cluster):
    return [
        internal.decode(record.value, JournalEntry) for record in read_topic(cluster, cluster.topics.journal)
    ]


def last_scores(events):
    ordered = sorted(events, key=lambda event: event.sequence)
    return {(event.operation_id, event.outcome): event.probability for event in ordered}


def published_scores(cluster):
    topics = cluster.topics.pain_risk, cluster.topics.surgical_risk
    return last_scores(
        wire.decode(r.value, RiskEvent) for topic in topics for r in read_topic(cluster, topic)
    )


def scores(entries):
    """The last scores that these entries give, and those when the operations are then closed."""
    clocks = [JournalEntry(name, wall_clock() + 10_000 * HOUR) for name in {e.operation_id for e in entries}]
    engine = Engine([Bundle.read(name).model() for name in BUNDLES])
    return last_scores(risks(engine.fold(numbered(entries)))), last_scores(
        risks(engine.fold(numbered(clocks, len(entries))))
    )


@pytest.fixture(scope="module")
def truth():
    """The day's readings, last live scores and closing scores, had every record named its operation."""
    entries = [
        e for r in DAY.recordings() for _, e in r.journal("truth", KEY, wall_clock()) if not e.is_clock
    ]
    live, closing = scores(entries)
    assert len(closing) == 2 * OPERATIONS and None not in closing.values()
    return readings(entries), pytest.approx(live, abs=1e-5), pytest.approx(closing, abs=1e-5)


def send_as_hl7(cluster):
    options = {
        "operations": OPERATIONS, "theatres": THEATRES, "sample-period": DAY.sample_period_s, "speed": "max",
        "late-share": DAY.late_share, "correction-share": DAY.correction_share,
    }  # fmt: skip
    with listener(cluster, accept_test_data=True) as served:
        flags = [f"--{name}={value}" for name, value in (options | {"port": served.port}).items()]
        subprocess.run([*PERIOP, "hl7", "simulate", *flags], check=True)


def workers(cluster):
    models = (f"--model={name}" for name in BUNDLES)
    return WorkerProcess(
        cluster, None, "--role=sequencer", "--role=scorer", *models, engine__silent_after_s=3
    )


@pytest.mark.parametrize("way", ["as Avro", "as HL7", "as HL7, with the workers started afterwards"])
def test_the_day_ends_with_every_sample_in_its_operation_and_the_same_scores(cluster, truth, way):
    if way.endswith("afterwards"):
        send_as_hl7(cluster)
    with workers(cluster) as worker:
        if way == "as Avro":
            publish(cluster, (record for _, record in DAY.stream(wall_clock())))
        elif way == "as HL7":
            worker.wait_for(lambda: joined(cluster), "the workers to start")
            send_as_hl7(cluster)
        worker.wait_for(lambda: total_lag(cluster, ROLES) == 0, "the lag to drain", 800)
        with suppress(
            TimeoutError
        ):  # late samples are scored after a silence; the assertion says what differs
            worker.wait_for(lambda: published_scores(cluster) == truth[1], "the last scores", 60)
    entries = journal(cluster)
    held = readings(entries)
    assert held.keys() == truth[0].keys()
    for operation in DAY:
        name, events = operation.recording.operation_id, standing(operation.recording.events)
        # A stay includes the instant of entering, but not that of leaving.
        exits = {e.occurred_at for e in events if e.milestone and e.milestone.step.startswith("OUT_OF")}
        assert held[name] <= truth[0][name]
        assert {time for time, _, _ in truth[0][name] - held[name]} <= exits
    assert scores(entries)[1] == truth[2]
    assert published_scores(cluster) == truth[1]


def joined(cluster):
    """Whether the sequencer is reading: it then refuses a record that is not Avro."""
    publish(cluster, [Message(cluster.topics.his, None, b"hello")])
    return read_topic(cluster, cluster.topics.dead_letters)


def test_the_last_patients_cuff_reading_does_not_reach_the_next(cluster):
    old_cuff = cuff(180, 100, time="20240101095000")
    messages = [
        siu("S14", obx("In Room", "202401011000", kind="DTM")),
        oru(heart_rate(61), *old_cuff, time="202401011001"),
        oru(heart_rate(62), *old_cuff, time="202401011002", patient="PID"),
    ]
    publish(cluster, [record for data in messages for record in read(data).records])
    with WorkerProcess(cluster, None, "--role=sequencer") as worker:
        worker.wait_for(
            lambda: total_lag(cluster, ROLES[:2]) == 0 and len(readings(journal(cluster))["C1"]) >= 2,
            "both heart rates",
        )
    assert sorted(value for _, _, value in readings(journal(cluster))["C1"]) == [61, 62]
