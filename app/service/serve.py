"""Running a worker as a process."""

import asyncio
import logging
import os
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

import uvloop
from sqlalchemy.exc import DBAPIError

from ...models.bundle import Bundle
from ...schemas.record import InvalidInput
from ...storage.archive import Archive
from ...storage.database import connect
from ...storage.pins import pinned_in, refuse_changes
from ...streams.engine import AlertPolicy
from ...streams.kafka.admin import is_transient, reader
from ...streams.kafka.hooks.metadata import ClusterLayout, layout_of
from ...streams.operating.fingerprints import pin, present_pins
from ...streams.operating.health import Health, TopicsChanged
from ...streams.operating.topic_checks import inspect_topics
from ...streams.worker import Scoring, Worker
from ..display.errors import explain
from ..settings import Settings, read_toml
from .logs import log_as_json, waiting_at
from .probes import serve_probes
from .signals import stop_on_signals

log = logging.getLogger(__name__)

RESTART_AFTER_S = 2.0
STOP_WITHIN_S = 25.0
"""Below the 30 s after which Kubernetes kills a process. Stopping unfinished loses nothing."""


def worker_for(
    settings: Settings,
    roles: Collection[str],
    models: Sequence[str],
    shadows: Sequence[str],
    policy: Path | None,
    max_open_operations: int | None = None,
) -> Worker:
    """A worker for these roles, not yet running. Each role asks only for the settings that it needs."""
    worker = Worker(settings.cluster())
    if "scorer" in roles:
        if not models:
            raise InvalidInput(
                "bad-setting", "name the bundles to score with: --model FOLDER or shipped:NAME"
            )
        worker.scoring = Scoring(
            models=[Bundle.read(path) for path in models],
            shadows=[Bundle.read(path) for path in shadows],
            settings=settings.engine_settings(),
            policy=read_toml(policy, AlertPolicy) if policy else AlertPolicy(),
            max_open_operations=max_open_operations or Scoring.max_open_operations,
        )
    if "sequencer" in roles:
        worker.key = settings.key()
        worker.matching = settings.matching_settings()
    if "sink" in roles:
        worker.archive = Archive(connect(settings.database_url(), create=True))  # the sink migrates it
    return worker


def serve(worker: Worker, http: str | None = None) -> None:
    """Run the worker and its probes until SIGINT or SIGTERM.

    A failure is logged here, because a plain traceback could quote a patient.
    """
    log_as_json()
    try:
        uvloop.run(_until_signalled(worker, http))
    except Exception as error:
        message = explain(error)
        if message:
            log.critical("%s", message)
        else:
            log.critical("stopped by a fault in periop; nothing was committed past it", exc_info=error)
        raise SystemExit(1) from None


async def _until_signalled(worker: Worker, http: str | None) -> None:
    """Work until a signal comes, and then give the worker `STOP_WITHIN_S` to hand over."""
    stop = stop_on_signals()
    health = Health(worker)
    async with serve_probes(health, http):
        working = asyncio.create_task(_work(worker, health, stop))
        stopping = asyncio.create_task(stop.wait())
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
        if stop.is_set():
            timer = threading.Timer(STOP_WITHIN_S, _give_up, [asyncio.get_running_loop()])
            timer.daemon = True
            timer.start()
        if stop.is_set() and not worker.agents:  # it is waiting to start, and has nothing to hand over
            working.cancel()
            await asyncio.wait([working])
        else:
            await working
    log.info("stopped")


async def _work(worker: Worker, health: Health, stop: asyncio.Event) -> None:
    """Check the setup and run the worker. Do both again after a transient error or a change of topics."""
    async with reader(worker.cluster):
        pass  # an address that has never answered is more likely mistyped than down, so this is not retried
    while not stop.is_set():
        try:
            worker.agents = []
            layout = await _check_setup(worker)
            async with asyncio.TaskGroup() as group:
                watching = group.create_task(health.watch(layout))
                await worker.run(stop)
                watching.cancel()
        except* TopicsChanged as changes:
            log.warning("%s: checking the setup again", str(changes.exceptions[0]))
        except* Exception as errors:
            if not is_transient(errors):
                raise
            log.warning("starting again from the last commit, after this: %s", explain(errors))
            await asyncio.sleep(RESTART_AFTER_S)


async def _check_setup(worker: Worker) -> ClusterLayout:
    """Refuse a setup that would corrupt state, and pin what must not change from here on."""
    cluster = worker.cluster
    async with reader(cluster) as consumer:
        layout = await layout_of(consumer, astuple(cluster.topics))
    findings = await inspect_topics(cluster, layout)
    faults = [f"{finding.detail}: {finding.fix}" for finding in findings if finding.level == "fault"]
    if faults:
        raise InvalidInput("bad-setup", "; ".join(faults))
    for finding in findings:
        log.warning("%s: %s", finding.detail, finding.fix)
    present = present_pins(cluster, layout, worker.key)
    if worker.archive:
        # First, so that a wrong key is not pinned in Kafka. If the archive is away, the sink asks it later.
        with suppress(DBAPIError):
            pinned = await asyncio.to_thread(pinned_in, worker.archive.engine)
            refuse_changes(pinned, present, "the archive")
    worker.pins = await pin(cluster, present)
    return layout


def _give_up(loop: asyncio.AbstractEventLoop) -> None:
    """End the process at once, from the timer's thread, whatever the event loop is doing."""
    try:
        for place in sorted({waiting_at(task) for task in asyncio.all_tasks(loop)}):
            log.warning("still waiting at %s", place)
        log.error("could not hand over within %d s: the next owner will redo the rest", STOP_WITHIN_S)
    finally:
        os._exit(1)
