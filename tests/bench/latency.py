"""Live operations at 1 Hz: the time from the sample that closes a bin to a consumer holding the score."""

import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from periop.schemas import his, wire
from periop.schemas.outputs import RiskEvent, Trigger
from periop.schemas.record import HOUR, MINUTE, SECOND
from periop.schemas.vitals import VitalsSample
from periop.streams.publisher import input_message

from .harness import follower, fresh_cluster, producer, started

HISTORY_S = 600
LEAD_S = 5
MEASURED_S = 2 * 60 + 2 * LEAD_S
"""Three turns of the minute, at each of which a fifth of the operations close a bin."""
_TICKS = 100


class Latency(NamedTuple):
    p50_ms: float
    p99_ms: float
    resident_mb: float


def measure(broker, contender, operations, measured_s=MEASURED_S):
    now = (time.time_ns() // 1_000_000 - HOUR) // MINUTE * MINUTE
    names = [f"op-{i:06}" for i in range(operations)]
    in_room = [now - HISTORY_S * SECOND - i % 5 * MINUTE for i in range(operations)]
    sent, held, noise = {}, {}, np.random.default_rng(1).integers(0, 20, 4096).tolist()
    with fresh_cluster(broker) as cluster, started(contender, cluster) as process:
        sender = producer(cluster, **{"linger.ms": 0})

        def send(i, at, *, timed=False):
            x = noise[(i + at // SECOND) % len(noise)]
            sample = VitalsSample(at, names[i], art_sys=110 + x, art_dia=60 + x, heart_rate=60 + x, spo2=98)
            closes = timed and (at - in_room[i]) % (5 * MINUTE) == 0
            topic, key, value, *_ = input_message(cluster, sample)
            if closes:
                sent[names[i], at] = time.perf_counter()
            sender.produce(topic, value, key, headers={"closes": b""} if closes else None)

        for name, at in zip(names, in_room, strict=True):
            for body in (
                his.PatientFacts(60, his.Sex.MALE, 175, 80),
                his.Assessment(2),
                his.Milestone(his.Step.IN_ROOM),
            ):
                event = his.HisEvent.of(body, type(body).__name__, at, operation_id=name)
                topic, key, value, *_ = input_message(cluster, event)
                sender.produce(topic, value, key)
        # History is sent every 10 s, apart from the last minute, to keep the set-up short.
        for second in [*range(-HISTORY_S, -60, 10), *range(-60, -LEAD_S)]:
            for i in range(operations):
                send(i, now + second * SECOND)
        sender.flush()
        _wait_until_idle(process)

        stop = threading.Event()
        listener = threading.Thread(target=_listen, args=(cluster, held, stop))
        listener.start()
        began = time.perf_counter()
        for tick in range(measured_s * _TICKS):
            time.sleep(max(began + tick / _TICKS - time.perf_counter(), 0))
            second, part = divmod(tick, _TICKS)
            for i in range(operations * part // _TICKS, operations * (part + 1) // _TICKS):
                send(i, now + (second - LEAD_S) * SECOND, timed=True)
        sender.flush()
        _wait_until_idle(process)
        stop.set()
        listener.join()
        resident_pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    delays = [(held[key] - at) * 1000 for key, at in sent.items()]
    return Latency(*np.percentile(delays, [50, 99]).tolist(), resident_pages * 4096 / 1e6)


def _listen(cluster, held, stop):
    with follower(cluster, "pain_risk") as consumer:
        while not stop.is_set():
            if message := consumer.poll(0.1):
                event = wire.decode_any(message.value())
                if not isinstance(event, RiskEvent):
                    held[event.operation_id, event.observed_at] = time.perf_counter()
                elif event.trigger is Trigger.BIN_CLOSED and event.probability is not None:
                    held[event.operation_id, event.event_time] = time.perf_counter()


def _wait_until_idle(process):
    def ticks():
        assert process.poll() is None, "the contender stopped"
        return sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    quiet = 0
    while quiet < 3:
        before = ticks()
        time.sleep(1)
        quiet = quiet + 1 if ticks() - before < 15 else 0
