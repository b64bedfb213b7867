"""The matcher's own cost, without Kafka: `python tests/bench/matching.py`. The input is simulated."""

import gc
import sys
import time
from itertools import groupby
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from periop.feeds.simulator import Suite
from periop.schemas import internal
from periop.schemas.record import SECOND
from periop.schemas.unmatched import Unmatched
from periop.streams.matching import Matcher
from support.ward import Ward


def measure(name, by_location, poll_s):
    """Forty operations in twenty theatres, polled every `poll_s` of theatre time."""
    ward, inputs = Ward(), 0
    ward.engine = None
    stream = Suite(40, theatres=20).stream(0, by_location=by_location)
    for _, poll in groupby(stream, key=lambda timed: timed.known_at // (poll_s * SECOND)):
        records = [record for _, record in poll]
        inputs += len(records)
        ward.now += poll_s * SECOND
        ward.send(*records)
    log, matcher = [internal.encode(record) for record in ward.log], Matcher()
    gc.freeze()  # as a worker does
    began_s = time.process_time()
    for offset, message in enumerate(log):
        for entry in matcher.fold(offset, internal.decode(message, Unmatched)).entries:
            internal.encode(entry)
    cpu_s = time.process_time() - began_s
    state_mb = len(matcher.snapshot()) / 2**20
    print(f"{name}: {inputs / cpu_s:,.0f} inputs per CPU-second, {state_mb:.1f} MB of state")


if __name__ == "__main__":
    measure("by location, one sample a monitor in each poll", True, 5)
    measure("by location, from a backlog", True, 1_800)
    measure("with operation ids, from a backlog", False, 1_800)
