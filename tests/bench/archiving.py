"""Rows archived per second by the sink, against a bare COPY of the same rows into the same table."""

import asyncio
import time

import numpy as np
import psycopg
import uvloop

from periop.schemas import internal
from periop.schemas.journal import JournalEntry
from periop.schemas.samples import Samples, row_type
from periop.storage.archive import Archive
from periop.streams.worker import Worker
from support.services.postgres import new_database

from .harness import fresh_cluster, producer

START = 1_700_000_000_000
_TYPES = ["text", "bigint", "timestamptz", "integer", "integer", "bytea"]


def rates(broker, postgres, operations=2_000, seconds=150):
    """The journal of live operations at 1 Hz, which is one sample to a row."""
    with fresh_cluster(broker) as cluster, new_database(postgres) as ours, new_database(postgres) as bare:
        sender, row = producer(cluster), np.zeros(1, row_type())
        for second in range(seconds):
            row["at"] = at = START + second * 1000
            samples = Samples.of(cluster.topics.vitals, row)
            for i in range(operations):
                entry = JournalEntry(f"op-{i:06}", at + i // 20, samples)
                sender.produce(cluster.topics.journal, internal.encode(entry), entry.operation_id)
        sender.flush()
        count = operations * seconds
        sink_s = uvloop.run(_sink(cluster, ours, count))
        Archive.open(bare).engine.dispose()
        with psycopg.connect(ours) as connection:
            rows = connection.execute("SELECT * FROM journal").fetchall()
        assert len(rows) == count
        with psycopg.connect(bare) as connection:
            began = time.perf_counter()
            with connection.cursor().copy("COPY journal FROM STDIN (FORMAT BINARY)") as copy:
                copy.set_types(_TYPES)
                for values in rows:
                    copy.write_row(values)
            connection.commit()
            return count / sink_s, count / (time.perf_counter() - began)


async def _sink(cluster, url, count):
    worker, stop = Worker(cluster, archive=Archive.open(url)), asyncio.Event()
    running = asyncio.create_task(worker.run(stop))

    async def until(condition):
        while not (running.done() or condition()):
            await asyncio.sleep(0.005)
        return time.perf_counter()

    began = await until(lambda: worker.agents and worker.agents[0].ready)
    (agent,) = worker.agents
    ended = await until(lambda: sum((agent.positions | agent.stage.unfinished()).values()) >= count)
    stop.set()
    await running
    worker.archive.engine.dispose()
    return ended - began
