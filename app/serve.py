"""Running a worker as a process."""

import asyncio
import logging
import signal
from collections.abc import Collection, Sequence
from pathlib import Path

import uvloop

from ..models.bundle import Bundle
from ..schemas.record import InvalidInput
from ..storage.archive import Archive
from ..storage.database import connect
from ..streams.engine import AlertPolicy
from ..streams.worker import Scoring, Worker
from .settings import Settings, read_toml


def worker_for(
    settings: Settings,
    roles: Collection[str],
    models: Sequence[str],
    shadows: Sequence[str],
    policy: Path | None,
) -> Worker:
    worker = Worker(settings.cluster())
    if "scorer" in roles:
        if not models:
            raise InvalidInput(
                "bad-setting", "name the bundles to score with: --model FOLDER or shipped:NAME"
            )
        worker.scoring = Scoring(
            [Bundle.read(path) for path in models],
            [Bundle.read(path) for path in shadows],
            settings.engine_settings(),
            read_toml(policy, AlertPolicy) if policy else AlertPolicy(),
        )
    if "sequencer" in roles:
        worker.key = settings.key()
    if "sink" in roles:
        worker.archive = Archive(connect(settings.database_url(), create=True))  # the sink migrates it
    return worker


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def serve(worker: Worker) -> None:
    # Faust logs payloads below WARNING.
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("periop").setLevel(logging.INFO)

    async def until_signalled() -> None:
        await worker.run(stop_on_signals())

    uvloop.run(until_signalled())
