"""Messages under other people's schemas, and damaged ones."""

import io
import json
import random
import resource
import sys
import time
from collections import Counter

import fastavro
import msgspec

from periop.feeds.simulator import Suite
from periop.schemas import wire
from periop.schemas.avsc import avro_schema
from periop.schemas.his import HisEvent
from periop.schemas.record import DAY, MINUTE
from periop.schemas.vitals import VitalsSample
from periop.schemas.writers import resolution_for
from periop.streams.kafka.cluster import Cluster
from periop.streams.matching import MatchingSettings
from periop.streams.publisher import Message, input_message
from support.ward import Ward

MEMORY_CAP = 2**30
CPU_CAP_S = 600


class Written(wire.SingleObject):
    """A framing that also knows one more schema, as a registry would hand it over."""

    def __init__(self, schema, references=()):
        super().__init__()
        self.schema, self.reading = schema, resolution_for(json.dumps(schema), references)

    def split(self, message):
        return (self.reading, message[1:]) if message[:1] == b"\0" else super().split(message)

    def message(self, fields):
        fastavro.schemaless_writer(body := io.BytesIO(), self.schema, fields)
        return b"\0" + body.getvalue()


def long(number):
    fastavro.schemaless_writer(out := io.BytesIO(), "long", number)
    return out.getvalue()


FORGED = [long(n) for n in (-1, -2, 2**16, 2**31 - 1, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63))]
FORGED += [b"\xff" * 20, b"\0\0\xc0\x7f", b"\0\0\x80\x7f", b"\0" * 6 + b"\xf8\x7f", b"\xed\xa0\x80", b"\0"]


def mutated(rng, message, others):
    data = bytearray(message)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        match rng.randrange(8):
            case 0 | 1:
                data[at : at + 1] = rng.randbytes(1)
            case 2 | 3:
                data[at : at + rng.choice([1, 1, 4, 6, 8])] = rng.choice(FORGED)
            case 4 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 5:
                del data[at : at + rng.choice([1, 3, 999])]
            case 6:
                data[at:] = rng.choice(others)[at:]
            case 7:
                data[at:at] = data[at : at + 9] * rng.choice([1] * 50 + [1_000, 9_000])
    return bytes(data)


def fuzz(count, seed=1):
    """Send damaged inputs through the sequencer, the matcher and the engine, and account for each."""
    rng, suite = random.Random(seed), Suite(3, seed, sample_period_s=60)
    foreign = avro_schema(VitalsSample)
    foreign["fields"][0]["type"] = {"type": "long", "logicalType": "timestamp-micros"}
    waves = {"type": "array", "items": {"type": "map", "values": {"type": "array", "items": "bytes"}}}
    foreign["fields"].insert(1, {"name": "waves", "type": waves})
    written = Written(foreign)
    cluster = Cluster("", framing=written)

    records = [record for by in (False, True) for _, record in suite.stream(0, by_location=by)]
    events = [r for r in records if isinstance(r, HisEvent)]
    events += [msgspec.structs.replace(e, operation_id=None) for e in events]
    samples = [r for r in records if isinstance(r, VitalsSample)]
    samples += [msgspec.structs.replace(s, other={"etco2": 35}, patient_id="p") for s in samples[::3]]
    theirs = [
        msgspec.to_builtins(s) | {"observed_at": s.observed_at * 1_000, "waves": [{"ecg": [b"ab", b"c"]}]}
        for s in samples[::5]
    ]
    pools = [[input_message(cluster, r) for r in group] for group in (events, samples)]
    pools.append([Message(cluster.topics.vitals, None, written.message(fields)) for fields in theirs])
    values = [message.value for pool in pools for message in pool]

    fates, slowest_s = Counter(), 0
    for start in range(0, count, 2_000):
        ward, sent = Ward(cluster=cluster), set()
        for first in range(start, min(start + 2_000, count), 100):
            chosen = [rng.choice(rng.choice(pools)) for _ in range(min(100, count - first))]
            began_s = time.process_time()
            sent |= ward.send_messages(m._replace(value=mutated(rng, m.value, values)) for m in chosen)
            slowest_s = max(slowest_s, time.process_time() - began_s)
        ward.matcher.state.settings = MatchingSettings(hold_s=2)
        ward.wait(MINUTE)
        ward.now += 100 * DAY
        ward.wait(MINUTE)
        used = {(f.topic, f.offset) for entry in ward.journal for f in entry.facts}
        packs = (entry.samples for entry in ward.journal if entry.samples)
        used |= {(samples.topic, offset) for samples in packs for offset in samples.rows["offset"].tolist()}
        refused = {(x.topic, x.source_offset): x.reason for x in ward.letters}
        refused |= {(x.topic, x.offset): x.reason for x in ward.refusals}
        fates.update("journalled" if place in used else refused.get(place, "LOST") for place in sent)
    return {"fates": fates, "slowest_100_cpu_s": round(slowest_s, 2), "cpu_s": round(time.process_time())}


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_CAP_S, CPU_CAP_S))
    report = fuzz(int(sys.argv[1]))
    print(json.dumps(report | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}))
