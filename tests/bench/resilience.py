"""Recovery, overload and a simulated month, on Apache Kafka and PostgreSQL.

PYTHONPATH=tests python -m bench.resilience recovery [SECONDS BETWEEN SAMPLES] | month
"""

import asyncio
import os
import sys
import tempfile
import threading
import time
from dataclasses import replace
from itertools import count, groupby, pairwise, takewhile
from pathlib import Path

import msgspec
from aiokafka.partitioner import murmur2

from chaos import checker
from chaos.fleet import Fleet
from chaos.load import Input, Sender
from chaos.run import chaotic_kafka
from periop.feeds.simulator import Suite
from periop.feeds.stream import first_known_at, merged
from periop.schemas import his, wire
from periop.schemas.record import DAY, HOUR, MINUTE
from periop.streams.kafka.admin import create_topics
from periop.streams.kafka.cluster import Cluster
from periop.streams.kafka.wall_clock import wall_clock
from periop.streams.publisher import Message, input_message
from support.services.postgres import Postgres
from support.services.workers import publish, recreate, total_lag
from support.theatre import KEY

BOTH = ["--model", "shipped:pain", "--model", "shipped:death-30d"]
PROBES = {murmur2(f"probe-{i}".encode()) % 2**31 % 6: f"probe-{i}" for i in range(99)}.values()
"""One operation in each partition."""
RSS, CPU = ("process_resident_memory_bytes",), ("process_cpu_seconds_total",)


class Theatres(threading.Thread):
    """1,000 operations, joined 30 to 45 minutes in. A few more are rescored five times a second."""

    def __init__(self, cluster, sample_period_s):
        super().__init__(daemon=True)
        self.cluster, self.speed, self.sent = cluster, 1, 0
        suite = Suite(1_000, theatres=1_000, minutes=90, sample_period_s=sample_period_s)
        self._joined_at, self._past, self._rest = suite.start + 45 * MINUTE, [], []
        for recording in suite.recordings():
            cut = recording.rows["at"].searchsorted(self._joined_at)
            early = [e for e in recording.events if e.known_at < self._joined_at]
            past = replace(recording, events=early, rows=recording.rows[:cut]).journal(
                "bench", KEY, wall_clock()
            )
            self._past += (msgspec.structs.replace(entry, received_at=wall_clock()) for _, entry in past[:-1])
            self._rest.append(
                replace(recording, events=recording.events[len(early) :], rows=recording.rows[cut:])
            )

    def journal_the_past(self):
        journal = self.cluster.topics.journal
        publish(self.cluster, (Message(journal, e.operation_id.encode(), wire.encode(e)) for e in self._past))

    def run(self):
        stream = merged(sorted(self._rest, key=first_known_at))
        sender, upcoming, due_s = Sender(self.cluster), next(stream), time.monotonic()
        for tick in count(1):
            records = []
            while upcoming.known_at < self._joined_at + tick * 200:
                records.append(upcoming.record)
                upcoming = next(stream)
            if self.speed == 1:
                asa = his.Assessment(asa=1 + tick % 4)
                records += (
                    his.HisEvent.of(asa, "asa", self._joined_at, operation_id=name, revision=tick)
                    for name in PROBES
                )
            for record in records:
                topic, key, value, *_ = input_message(self.cluster, record)
                sender.send(Input(topic.rpartition(".")[2], key, value, "named"))
            sender.acknowledged.clear()
            self.sent += len(records)
            due_s += 0.2 / self.speed
            time.sleep(max(due_s - time.monotonic(), 0))


def longest_pause_s(cluster, since_s, until_s):
    """Between two scores of any one partition."""
    times = [[since_s, until_s] for _ in PROBES]
    for record in checker.records(cluster.broker, cluster.topics.surgical_risk):
        if since_s < (at_s := record.timestamp()[1] / 1000) < until_s:
            times[record.partition()].append(at_s)
    return max(b - a for moments in times for a, b in pairwise(sorted(moments)))


def recovery(cluster, database, folder, sample_period_s=5):
    asyncio.run(create_topics(cluster))
    theatres = Theatres(cluster, float(sample_period_s))
    theatres.journal_the_past()
    with Fleet(cluster, database, folder, BOTH, "released", engine__silent_after_s=3_600) as fleet:

        def total(*name):
            return sum(
                v for w in fleet.workers for k, v in fleet.metrics(w).items() if k[: len(name)] == name
            )

        def observe(what, action=lambda: None):
            began_s = time.time()
            action()
            time.sleep(15 if "SIGKILL" in what else 5)
            fleet.wait_ready()
            time.sleep(3)
            pause_s = longest_pause_s(cluster, began_s, time.time() - 1)
            print(
                f"{what}: scores paused {pause_s:.1f} s at most, "
                f"{total('periop_open_operations'):.0f} open, load {os.getloadavg()[0]:.0f}"
            )

        fleet.start(), fleet.start()
        fleet.drain(1_200)
        theatres.start()
        fleet.wait_for(lambda: theatres.sent > 3_000 and total("periop_lag_records") < 2_000, "live input")
        observe("no fault")
        for _ in range(2):
            observe("SIGKILL", lambda: fleet.kill(fleet.workers[0]))
            observe("a worker joins", fleet.start)
            observe("SIGTERM", lambda: fleet.stop(fleet.workers[0]))
            observe("a worker joins", fleet.start)

        fleet.stop(fleet.workers[0])
        fleet.wait_ready()
        began_s, sent, cpu_s, theatres.speed = time.monotonic(), theatres.sent, total(*CPU), 10
        while (lag := total("periop_lag_records")) > 2_000 or theatres.speed > 1:
            elapsed_s = time.monotonic() - began_s
            print(
                f"{theatres.speed}x, {elapsed_s:.0f} s: lag {lag:,.0f}, {total(*RSS) / 1e6:.0f} MB, "
                f"{total(*CPU) - cpu_s:.0f} CPU s, {theatres.sent - sent:,} sent"
            )
            time.sleep(10)
            theatres.speed = 10 if elapsed_s < 50 else 1
        print(f"drained after {time.monotonic() - began_s:.0f} s, {total(*RSS) / 1e6:.0f} MB")


def month(cluster, database, folder):
    """Kafka compacts by the wall clock, so the changelogs are told to do it within seconds."""
    asyncio.run(create_topics(cluster, 2))
    quick = {"segment_ms": 2_000, "min_cleanable_dirty_ratio": 0.01, "delete_retention_ms": 2_000}
    for topic, partitions in ((cluster.topics.changelog, 2), (cluster.topics.matching, 1)):
        recreate(cluster, topic, partitions, cleanup_policy="compact", **quick)
    suite = Suite(2_000, theatres=3, sample_period_s=60)
    stream = takewhile(
        lambda t: t.known_at < suite.start + 30 * DAY, merged(suite.recordings(), by_location=True)
    )

    def on_disk(topic):
        return sum(file.stat().st_size for file in folder.glob(f"kafka/0/data/{topic}-?/*.log")) / 1000

    with Fleet(cluster, database, folder, BOTH) as fleet:
        worker = fleet.start()
        for step, batch in groupby(
            stream, lambda timed: max(timed.known_at - suite.start, 0) // (6 * HOUR) + 1
        ):
            fleet.controls.clock_lead = suite.start + step * 6 * HOUR - wall_clock()
            publish(cluster, [record for _, record in batch])
            fleet.wait_for(lambda: not total_lag(cluster, ["sequencer", "matcher"]), "the journal")
            if step % 20 == 0:
                fleet.drain()
                time.sleep(3)
                state = {
                    r.key(): r.value() for r in checker.records(cluster.broker, cluster.topics.changelog)
                }
                live = [value for value in state.values() if value]
                print(
                    f"day {step // 4}: {checker.query(database, 'SELECT count(*) FROM operations')[0][0]} "
                    f"operations, {fleet.metrics(worker)[RSS] / 1e6:.0f} MB resident; "
                    f"changelog {len(live)} snapshots, "
                    f"{sum(map(len, live)) / 1000:.0f} kB live, "
                    f"{on_disk(cluster.topics.changelog):.0f} kB on disk; "
                    f"matching {on_disk(cluster.topics.matching):.0f} kB on disk"
                )


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with (
        tempfile.TemporaryDirectory() as name,
        chaotic_kafka(Path(name, "kafka"), 1) as kafka,
        Postgres() as postgres,
    ):
        {"recovery": recovery, "month": month}[sys.argv[1]](
            Cluster(kafka.address), postgres.url, Path(name), *sys.argv[2:]
        )
