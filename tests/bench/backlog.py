"""Messages per CPU-second on a backlog. A run counts only if its final scores are the engine's own."""

import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from periop.feeds.recording import Recording
from periop.feeds.simulator import Suite
from periop.feeds.stream import merged
from periop.schemas import wire
from periop.schemas.his import Step
from periop.schemas.outputs import RiskEvent
from periop.schemas.samples import row_type
from periop.schemas.vitals import CHANNELS
from periop.streams.kafka.cluster import Cluster
from periop.streams.publisher import input_message

from .contenders import job
from .harness import cpu_seconds, follower, fresh_cluster, producer, started


@dataclass(frozen=True)
class Shape:
    """Simulated operations, all under way at once."""

    operations: int
    minutes: int = 60
    period_s: int = 1
    one_channel: bool = False

    def recordings(self):
        suite = Suite(
            self.operations, 2027, self.operations, sample_period_s=self.period_s, minutes=self.minutes
        )
        for recording in suite.recordings():
            left = max(
                e.occurred_at
                for e in recording.events
                if e.milestone and e.milestone.step is Step.OUT_OF_ROOM
            )
            given = recording.rows[recording.rows["at"] < left]
            rows = np.zeros(len(given), row_type())
            rows["at"], rows["values"] = given["at"], given["values"][:, : len(CHANNELS)]
            if self.one_channel:
                sample, channel = np.nonzero(~np.isnan(rows["values"]))
                rows = rows[sample]
                rows["values"][channel[:, None] != np.arange(len(CHANNELS))] = np.nan
            yield Recording(
                recording.operation_id, [e for e in recording.events if e.known_at < left + 900_000], rows
            )


class Backlog(NamedTuple):
    cluster: Cluster
    messages: int
    finals: dict


@contextmanager
def backlog(broker, shape):
    recordings, engine, finals = list(shape.recordings()), job.engine(), {}
    for recording in recordings:
        for event in engine.fold(recording.journal("bench", job.KEY, job.FOREVER)):
            if isinstance(event, RiskEvent):
                finals[event.operation_id, event.outcome] = event.probability
    with fresh_cluster(broker) as cluster:
        sender, messages = producer(cluster), 0
        for _, record in merged(recordings):
            topic, key, value, *_ = input_message(cluster, record)
            sender.produce(topic, value, key)
            messages += 1
        assert sender.flush(300) == 0
        yield Backlog(cluster, messages, finals)


def rate(backlog, contender, *arguments, workers=1):
    """Messages per CPU-second, and each worker's CPU seconds."""
    with fresh_cluster(backlog.cluster.broker, backlog.cluster) as cluster, ExitStack() as stack:
        processes = [stack.enter_context(started(contender, cluster, *arguments)) for _ in range(workers)]
        if contender != "decode_only":
            _await_finals(cluster, backlog.finals, processes)
        if contender not in ("decode_only", "bytewax_flow"):  # these end with their input
            for process in processes:
                process.terminate()
        spent = [cpu_seconds(process) for process in processes]
    return backlog.messages / sum(spent), spent


def _await_finals(cluster, finals, processes):
    wrong, heard_at = set(finals), time.monotonic()
    with follower(cluster, "pain_risk", "surgical_risk") as consumer:
        while wrong:
            for message in consumer.consume(1000, 0.1):
                event, heard_at = wire.decode(message.value(), RiskEvent), time.monotonic()
                key, got = (event.operation_id, event.outcome), event.probability
                same = got == finals[key] or (
                    None not in (got, finals[key]) and abs(got - finals[key]) <= 1e-5
                )
                (wrong.discard if same else wrong.add)(key)
            failed = any(process.poll() for process in processes)
            assert not failed and time.monotonic() - heard_at < 90, f"{len(wrong)} final scores differ"
