"""Monitor messages a second through `periop hl7 listen`, pinned to one core, onto Apache Kafka.

    PYTHONPATH=tests python -m bench.hl7 [--connections 100] [--seconds 20]

Each connection is a monitor that waits for its acknowledgement before it sends again. A message is an
IHE PCD-01 report of 16 rows, of which three are a cuff reading that is new in every tenth message.
"""

import argparse
import asyncio
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import quantiles

from periop.feeds.hl7.mllp import END, framed
from periop.feeds.hl7.times import time_text
from periop.streams.kafka.admin import reader
from support.hospital import SENT, listener_process, obx, oru
from support.services.kafka import Kafka
from support.services.workers import lag

from .harness import fresh_cluster

MMHG, RATE, PERCENT = (
    "266016^MDC_DIM_MMHG^MDC",
    "264864^MDC_DIM_BEAT_PER_MIN^MDC",
    "262688^MDC_DIM_PERCENT^MDC",
)
START = 1_700_000_000_000
CUFF_EVERY = 10
READINGS = [
    ("147842^MDC_ECG_HEART_RATE", 72, RATE), ("149530^MDC_PULS_OXIM_PULS_RATE", 71, RATE),
    ("150456^MDC_PULS_OXIM_SAT_O2", 98, PERCENT), ("151562^MDC_RESP_RATE", 14, "264928^^MDC"),
    ("150033^MDC_PRESS_BLD_ART_SYS", 118, MMHG), ("150034^MDC_PRESS_BLD_ART_DIA", 64, MMHG),
    ("150035^MDC_PRESS_BLD_ART_MEAN", 82, MMHG), ("150344^MDC_TEMP", 36.4, "268192^MDC_DIM_DEGC^MDC"),
    ("148065^MDC_ECG_V_P_C_CNT", 0, RATE), ("150448^MDC_PULS_OXIM_PERF_REL", 3.9, PERCENT),
]  # fmt: skip


def template(bed):
    rows = [obx(f"{69965 + n}^MDC_DEV^MDC", "", kind="", path=f"1.{n}.0.0", status="X") for n in range(3)]
    for n, (code, value, unit) in enumerate(READINGS):
        rows.append(obx(f"{code}^MDC", value, unit, path=f"1.1.1.{n + 1}", status="R", time=SENT))
    for n, value in enumerate((121, 70, 87)):
        rows.append(obx(f"{150021 + n}^MDC_PRESS_BLD_NONINV^MDC", value, MMHG, status="R", time="CYCLE"))
    return framed(oru(*rows, time=SENT, patient=f"PID|||P{bed}^^^GENERAL^MR", bed=f"PV1||I|OR^{bed}"))


async def monitor(port, bed, until, waits):
    """Returns how many samples it should have given."""
    replies, writer = await asyncio.open_connection("127.0.0.1", port)
    text, sent = template(bed), 0
    while (began := time.monotonic()) < until:
        now = time_text(START + bed * 10**9 + sent * 1_000).encode()
        if sent % CUFF_EVERY == 0:
            cycle = text.replace(b"CYCLE", now)
        writer.write(cycle.replace(SENT.encode(), now))
        assert b"MSA|AA" in await replies.readuntil(END)
        waits.append(time.monotonic() - began)
        sent += 1
    writer.close()
    return sent + -(-sent // CUFF_EVERY)


def cpu_seconds(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


async def measure(cluster, connections, seconds):
    with listener_process(cluster) as (process, port):
        os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
        waits, cpu, began = [], cpu_seconds(process.pid), time.monotonic()
        samples = await asyncio.gather(
            *(monitor(port, n, began + seconds, waits) for n in range(connections))
        )
        wall, cpu = time.monotonic() - began, cpu_seconds(process.pid) - cpu
    async with reader(cluster, cluster.group("bench")) as consumer:
        assert await lag(consumer, [cluster.topics.vitals]) == sum(samples)
    percentiles = quantiles(waits, n=100)
    print(
        f"{len(waits):,} messages over {connections} connections, all in Kafka: "
        f"{len(waits) / wall:,.0f} a second, {len(waits) / cpu:,.0f} per CPU second of the listener; "
        f"acknowledged in {percentiles[49] * 1e3:.0f} ms (median), {percentiles[98] * 1e3:.0f} ms (p99)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connections", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = os.environ.get("PERIOP_TEST_BROKER") or stack.enter_context(Kafka(folder)).address
        cluster = stack.enter_context(fresh_cluster(broker))
        asyncio.run(measure(cluster, options.connections, options.seconds))
