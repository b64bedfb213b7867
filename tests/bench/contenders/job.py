"""What the contenders share. The peers bin and score with periop's engine, so all do the same arithmetic."""

import gc
import json
import os
import struct
import sys
import time
from contextlib import contextmanager
from math import nan

import pyarrow

from periop.models.bundle import Bundle
from periop.schemas import wire
from periop.schemas.checks import checked
from periop.schemas.his import HisEvent
from periop.schemas.journal import Fact, JournalEntry, Journalled
from periop.schemas.outputs import AlertEvent, RiskEvent
from periop.schemas.samples import Samples
from periop.schemas.vitals import CHANNELS
from periop.streams.engine import Engine
from periop.streams.engine.operation import Operation
from periop.streams.kafka.cluster import Cluster

BUNDLES = "shipped:pain", "shipped:death-30d"
KEY = b"a key for the benchmark"
FOREVER = 2**50
BIN_MS = 300_000
ROW = struct.Struct("<qqi9f")


def cluster():
    return Cluster(*json.loads(os.environ["BENCH_CLUSTER"]))


def bundles():
    return [Bundle.read(name) for name in BUNDLES]


def engine():
    return Engine([bundle.model() for bundle in bundles()])


@contextmanager
def measured():
    """Prints the CPU time of every thread, leaving out imports and the loading of bundles."""
    pyarrow.array([0]).to_numpy()  # pyarrow imports pandas on first use, if it is installed
    gc.freeze()  # periop's worker tunes the collector too
    gc.set_threshold(50_000)
    began = time.process_time()
    try:
        yield
    finally:
        print(json.dumps({"cpu_s": time.process_time() - began}), file=sys.__stdout__, flush=True)


def fact(topic, partition, offset, value):
    return Fact(topic, partition, offset, checked(wire.decode(value, HisEvent), FOREVER, KEY))


def fold(engine, parts_by_operation):
    """Risks and alerts for these operations' samples and facts, scored in one batch."""
    entries = []
    for name, parts in parts_by_operation.items():
        first = engine.operations[name].status.offset + 1 if name in engine.operations else 0
        for offset, part in enumerate(parts, first):
            content = {"samples": part} if isinstance(part, Samples) else {"facts": part}
            entries.append(Journalled(offset, JournalEntry(name, 0, **content)))
    return [output for output in engine.fold(entries) if isinstance(output, RiskEvent | AlertEvent)]


class PerMessage:
    """For frameworks that hand over one message at a time.

    A sample costs one decode and one small write of state. The engine runs only when a bin closes or a fact
    comes, and stays in memory in between.
    """

    def __init__(self, his_topic):
        self.engine, self.his_topic = engine(), his_topic

    def __call__(self, name, topic, partition, offset, value, get, put):
        if name not in self.engine.operations and (saved := get("operation")):
            self.engine.operations[name] = Operation.restore(saved)
        operation = self.engine.operations.get(name)
        if topic == self.his_topic:
            return self._fold(name, get, put, (fact(topic, partition, offset, value),))
        _, sample = wire.decode_fields(value)
        at, values = sample["observed_at"], [nan if (v := sample[c]) is None else v for c in CHANNELS]
        slot = f"minute-{at // 60_000 % 5}"
        put(slot, (get(slot) or b"") + ROW.pack(at, offset, partition, *values))
        if operation is None or at >= self._next_score_at(operation):
            return self._fold(name, get, put)
        return []

    def _next_score_at(self, operation):
        reach, horizon = operation.monitor.latest_sample_at, operation.horizons["pain"]
        closes = operation.bin_start(reach, BIN_MS) + BIN_MS
        return min(closes, horizon) if reach < horizon else closes

    def _fold(self, name, get, put, *facts):
        slots = [f"minute-{minute}" for minute in range(5)]
        packed = b"".join(get(slot) or b"" for slot in slots)
        samples = [Samples.of("vitals", Samples("", 0, 0, packed).rows)] if packed else []
        outputs = fold(self.engine, {name: [*samples, *facts]})
        if name in self.engine.operations:
            put("operation", self.engine.operations[name].snapshot())
        for slot in slots:
            if get(slot):
                put(slot, b"")
        return outputs
