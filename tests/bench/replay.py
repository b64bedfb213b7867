"""How long `periop replay` takes on three-hour operations sampled every 2 s, from PostgreSQL.

    PYTHONPATH=tests python -m bench.replay [--operations 1000] [--times 10] [--entry-s 2]

A few simulated operations are archived and then copied under new ids, because simulating them all would take
longer than replaying them. Without --entry-s, samples are packed as an import or a backlog packs them.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import numpy as np
from sqlalchemy import text

from periop.feeds.simulator.suite import Suite
from periop.schemas.samples import Samples
from periop.storage.archive import Archive
from support.archives import store
from support.services.postgres import Postgres, new_database
from support.theatre import KEY, numbered

ORIGINALS = 50


def entries(recording, entry_s):
    for _, entry in recording.journal("simulator", KEY, 2**50):
        if entry_s and entry.samples:
            rows, extra = entry.samples.rows, entry.samples.extra_channels
            for part in np.split(rows, np.flatnonzero(np.diff(rows["at"] // (entry_s * 1000))) + 1):
                samples = Samples.of("simulator", part, extra)
                yield msgspec.structs.replace(entry, received_at=samples.last_at, samples=samples)
        else:
            yield entry


def fill(archive, copies, entry_s):
    """Copy 100000 is the original. An id has one length in every copy, so the Avro around it holds."""
    if copies.start == 0:
        for recording in Suite(ORIGINALS, seed=9, sample_period_s=2, minutes=180).recordings():
            recording.operation_id += "-copy100000"
            store(archive, numbered(entries(recording, entry_s)))
    name = "replace(operation_id, 'copy100000', :name)"
    payload = (
        "overlay(payload placing convert_to(:name, 'UTF8') from position('copy100000'::bytea in payload))"
    )
    statements = (
        f"INSERT INTO journal (operation_id, journal_offset, received_at, samples, facts, payload) SELECT "
        f"{name}, journal_offset, received_at, samples, facts, {payload} FROM journal "
        "WHERE operation_id = ANY(:originals)",
        f"INSERT INTO operations (operation_id, in_room_at, first_at, last_at) SELECT {name}, "
        "in_room_at + :copy * interval '30 days', first_at, last_at FROM operations "
        "WHERE operation_id = ANY(:originals)",
    )
    originals = [row.operation_id for row in archive.operations() if row.operation_id.endswith("100000")]
    with archive.engine.begin() as connection:
        for copy in filter(None, copies):
            for statement in statements:
                values = {"name": f"copy{100_000 + copy}", "copy": copy, "originals": originals}
                connection.execute(text(statement), values)
        connection.execute(text("ANALYZE"))


def memory_mb(pid):
    """Of the process and its children, with each shared page counted once."""
    with suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        own = (
            sum(map(int, re.findall(r"\nPss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text()))) / 1024
        )
        return own + sum(map(memory_mb, children))
    return 0


def measure(url, models):
    command = [sys.executable, "-m", "periop.app", "replay", "--json", "--database", url]
    before, began, peak = os.times(), time.perf_counter(), 0
    with subprocess.Popen([*command, *(f"--model={m}" for m in models)], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, memory_mb(process.pid))
            time.sleep(0.25)
        found = json.load(process.stdout)
    wall, after = time.perf_counter() - began, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    scores = sum(bundle["scores"] for bundle in found["bundles"])
    print(
        f"{found['operations']:,} operations, {scores:,} scores: {wall:.1f} s, "
        f"{cpu:.1f} CPU s without PostgreSQL's, {peak:,.0f} MB over all processes",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000)
    parser.add_argument("--times", type=int, help="then again with this many times as many")
    parser.add_argument("--entry-s", type=int, help="one journal entry for this many seconds of samples")
    parser.add_argument("--model", action="append", help="default: shipped:pain and shipped:death-30d")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        server = os.environ.get("PERIOP_TEST_DATABASE") or stack.enter_context(Postgres()).url
        url = stack.enter_context(new_database(server))
        archive, done = Archive.open(url), 0
        for times in filter(None, (1, arguments.times)):
            copies = times * arguments.operations // ORIGINALS
            fill(archive, range(done, copies), arguments.entry_s)
            done = copies
            measure(url, arguments.model or ["shipped:pain", "shipped:death-30d"])


if __name__ == "__main__":
    main()
