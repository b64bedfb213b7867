"""Sharing operations out among the cores, a few at a time so that memory stays bounded."""

import gc
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from ...models.cohort import cores

T = TypeVar("T")
Job = Callable[[Sequence[str]], T]
OnOperationsDone = Callable[[int], None]
"""Told how many more operations are done."""

CHUNK = 25
"""Enough operations to batch a model's work, and few enough to hold their whole journals."""
_CHUNKS_PER_PROCESS = 4  # fewer would not repay loading the models once more

_job: Job[Any]


def map_chunks(
    job: Job[T],
    operation_ids: Sequence[str],
    processes: int | None = None,
    progress: OnOperationsDone | None = None,
) -> Iterator[T]:
    """The job's result for each chunk of operations, in order. Each process gets one copy of the job."""
    chunks = chunked(operation_ids)
    if not processes:
        processes = min(cores(), len(chunks) // _CHUNKS_PER_PROCESS)
    processes = min(processes, len(chunks))
    if processes > 1:
        results = _in_processes(job, chunks, processes)
    else:
        results = (_uncollected(job, chunk) for chunk in chunks)
    for chunk, result in zip(chunks, results, strict=True):
        if progress:
            progress(len(chunk))
        yield result


def chunked(operation_ids: Sequence[str]) -> list[Sequence[str]]:
    """The ids in order, cut into runs of at most `CHUNK`."""
    return [operation_ids[first : first + CHUNK] for first in range(0, len(operation_ids), CHUNK)]


def _in_processes(job: Job[T], chunks: list[Sequence[str]], processes: int) -> Iterator[T]:
    """Each chunk's result in order, with only about two chunks for each process under way at once."""
    # Spawned, because neither a database connection nor OpenMP survives a fork.
    with ProcessPoolExecutor(processes, get_context("spawn"), initializer=_adopt, initargs=(job,)) as pool:
        running: deque[Future[T]] = deque()
        for chunk in chunks:
            running.append(pool.submit(_run, chunk))
            if len(running) > 2 * processes:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _adopt(job: Job[Any]) -> None:
    """Set up a new process: keep its copy of the job, and hold it to one thread."""
    global _job
    _job = job
    os.environ["OMP_NUM_THREADS"] = "1"  # for torch and LightGBM, which are yet to be loaded
    threadpool_limits(1)


def _run(chunk: Sequence[str]) -> Any:
    return _uncollected(_job, chunk)


def _uncollected(job: Job[T], chunk: Sequence[str]) -> T:
    """Run the job on one chunk with the garbage collector off."""
    # Journals are many small objects with no cycles. Searching them for garbage takes a quarter of the time.
    gc.disable()
    try:
        return job(chunk)
    finally:
        gc.enable()
