"""What the engine holds for each open operation, an hour and a quarter in at 1 Hz."""

import gc
import tracemalloc

from periop.schemas import internal
from periop.schemas.journal import JournalEntry, Journalled
from periop.schemas.samples import Samples

from .backlog import Shape
from .contenders import job


def kilobytes_per_operation(operations=100):
    engine, journal = job.engine(), []
    for i, recording in enumerate(Shape(operations, minutes=120).recordings()):
        until = recording.rows["at"][0] + 75 * 60_000 + i * 3_000  # at every point in a bin
        for _, entry in recording.journal("bench", job.KEY, job.FOREVER):
            rows = entry.samples.rows[entry.samples.rows["at"] < until] if entry.samples else ()
            packs = (Samples.of("bench", rows[start : start + 30]) for start in range(0, len(rows), 30))
            journal += (internal.encode(JournalEntry(entry.operation_id, 0, pack)) for pack in packs)
            if entry.facts and entry.received_at < until:
                journal.append(internal.encode(entry))
    tracemalloc.start()
    for offset, encoded in enumerate(journal):
        engine.fold([Journalled(offset, internal.decode(encoded, JournalEntry))])
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    engine.operations.clear()
    gc.collect()
    freed = held - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return freed / operations / 1000
