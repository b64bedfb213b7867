"""Simulated operations with repeats, disorder and bad records, and a list of all that Kafka acknowledged."""

import heapq
import random
import threading
import time
from itertools import islice, takewhile
from typing import NamedTuple

from confluent_kafka import Producer

from periop.feeds.simulator import Suite
from periop.feeds.stream import merged
from periop.schemas import wire
from periop.schemas.record import DAY, MINUTE
from periop.schemas.vitals import VitalsSample
from periop.streams.publisher import input_message

from .checker import records

SPEED = 100
"""Times real time."""


class Input(NamedTuple):
    field: str
    """Of `Topics`."""
    key: bytes | None
    value: bytes
    kind: str
    """named, located, or bad."""


class Acknowledged(NamedTuple):
    topic: str
    partition: int
    offset: int
    input: Input


class Sender:
    """It uses another Kafka client than the workers do."""

    def __init__(self, cluster):
        self._broker, self.topics, self.acknowledged = cluster.broker, cluster.topics, []
        options = {"enable.idempotence": True, "message.timeout.ms": 0, "log_level": 0}
        self._producer = Producer({"bootstrap.servers": cluster.broker, **options})

    def send(self, item):
        def delivered(error, message):
            if not error:
                self.acknowledged.append(
                    Acknowledged(message.topic(), message.partition(), message.offset(), item)
                )

        self._producer.produce(getattr(self.topics, item.field), item.value, item.key, on_delivery=delivered)
        self._producer.poll(0)

    def flush(self):
        assert self._producer.flush(300) == 0
        # A retry of what a broker already had is acknowledged without an offset.
        for i, (topic, partition, offset, item) in enumerate(self.acknowledged):
            if offset is None:
                taken = {known[:3] for known in self.acknowledged}
                offsets = [
                    r.offset()
                    for r in records(self._broker, topic)
                    if (r.partition(), r.key(), r.value() or b"") == (partition, item.key, item.value)
                    and (topic, partition, r.offset()) not in taken
                ]
                self.acknowledged[i] = Acknowledged(topic, partition, min(offsets, default=None), item)


class Load(threading.Thread):
    """New operations keep starting until `finish`. In every second one, samples name only their location."""

    def __init__(self, cluster, seed):
        super().__init__(daemon=True)
        self.sender, self._cluster, self._rng = Sender(cluster), cluster, random.Random(seed)
        self._suite = Suite(5_000, seed, theatres=4, minutes=25, sample_period_s=20)
        self.operations = set()
        self.sample_header = None
        """If set, samples go out under this header, as if their sender had changed its schema."""
        self._last = None

    def finish(self):
        """Send the rest of the operations under way at once."""
        self._last = len(self.operations) + 2
        self.join()
        self.sender.flush()

    def run(self):
        began_s = time.monotonic()
        for at, item in self._disordered():
            if self._last is None:
                time.sleep(max(began_s + (at - self._suite.start) / 1000 / SPEED - time.monotonic(), 0))
            self.sender.send(item)

    def _recordings(self, parity):
        numbered = islice(enumerate(self._suite.recordings()), parity, None, 2)
        for _, recording in takewhile(lambda n: self._last is None or n[0] < self._last, numbered):
            self.operations.add(recording.operation_id)
            yield recording

    def _disordered(self):
        halves = (merged(self._recordings(parity), by_location=bool(parity)) for parity in (0, 1))
        rng, waiting = self._rng, []
        for at, record in heapq.merge(*halves, key=lambda timed: timed.known_at):
            while waiting and waiting[0][0] <= at:
                yield heapq.heappop(waiting)[::2]
            item = self._input(record)
            items = [item] * (1 + (rng.random() < 0.05)) + [self._spoilt(item)] * (rng.random() < 0.01)
            for one in items:
                delay = rng.uniform(0, 3 * MINUTE) if rng.random() < 0.2 else 0
                heapq.heappush(waiting, (at + delay, rng.random(), one))
        yield from (entry[::2] for entry in sorted(waiting))

    def _input(self, record):
        _, key, value, *_ = input_message(self._cluster, record)
        if not isinstance(record, VitalsSample):
            return Input("his", key, value, "named")
        if header := self.sample_header:
            value = header + value[len(header) :]
        return Input("vitals", key, value, "named" if record.operation_id else "located")

    def _spoilt(self, item):
        future = VitalsSample(time.time_ns() // 1_000_000 + 9_999 * DAY, "op", heart_rate=70)
        values = item.value[:-2], b"\xff" + item.value, b"", wire.encode(future), item.value + bytes(70_000)
        return item._replace(value=self._rng.choice(values), kind="bad")
