"""`periop run` in a child process, wrapped from outside so that it can be stopped at any step."""

import contextvars
import ctypes
import multiprocessing
import os
import sys
from dataclasses import asdict

SESSION_TIMEOUT_S = 3

# Children fork from a process that has done the imports, which would otherwise take most of a run.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "periop.app.cli",
        "periop.app.service.serve",
        "periop.models.gbdt",
        "periop.models.doseformer",
        "psycopg",
    ]
)

_role = contextvars.ContextVar("role", default=None)


class Controls(ctypes.Structure):
    """Shared with every worker. It has no lock, because a worker may die at any moment."""

    _fields_ = (("step", ctypes.c_char * 64), ("signal", ctypes.c_int), ("clock_lead", ctypes.c_int64))


def launch(controls, arguments, environment, log, build):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)

    from periop.app import cli
    from periop.app.service import serve
    from periop.streams.kafka.wall_clock import wall_clock

    def worker_for(*given, real=serve.worker_for):
        worker = real(*given)
        worker.now = lambda: wall_clock() + controls.clock_lead
        _set_traps(controls, {name: field for field, name in asdict(worker.cluster.topics).items()})
        return worker

    serve.worker_for = worker_for
    BUILDS[build]()
    sys.argv = ["periop", "run", *arguments]
    cli.main()


def _set_traps(controls, fields):
    """Steps are named "ROLE before|amid|after TOPIC", with ack, tombstones and database as further topics."""
    from periop.storage.writes import Batch
    from periop.streams.kafka.agent import Agent
    from periop.streams.kafka.hooks.faust_app import App
    from periop.streams.publisher import Publisher

    def armed(when, what):
        return controls.step.decode() in {f"{_role.get()} {when} {one}" for one in what}

    def reach(when, what):
        if armed(when, what):
            controls.step = b""
            os.kill(os.getpid(), controls.signal)

    async def step(self, poll, real=Agent._step):
        _role.set(self.stage.role)
        await real(self, poll)

    async def deliver(self, messages, real=Publisher.deliver):
        messages = list(messages)
        what = {fields[m.topic] if m.value is not None else "tombstones" for m in messages}
        reach("before", what)
        if len(messages) > 1 and armed("amid", what):
            await real(self, messages[: len(messages) // 2])
            reach("amid", what)
            messages = messages[len(messages) // 2 :]
        await real(self, messages)
        reach("after", what)

    async def commit_offsets(self, offsets, real=App.commit_offsets):
        reach("before", ["ack"])
        committed = await real(self, offsets)
        reach("after", ["ack"])
        return committed

    def write(self, connection, real=Batch.write):
        reach("before", ["database"])
        real(self, connection)
        reach("amid", ["database"])

    Agent._step, Publisher.deliver, App.commit_offsets, Batch.write = step, deliver, commit_offsets, write


def _hurried():
    """The product with its timers shortened, so that more happens between two faults."""
    from periop.streams.kafka.hooks import faust_app
    from periop.streams.stages import matcher, scorer

    faust_app.SESSION_TIMEOUT_S, scorer.SAVE_AFTER_S, scorer.SAVE_ALL_IN_S = SESSION_TIMEOUT_S, 2, 0.5
    matcher.MIN_BYTES_BETWEEN_CHECKPOINTS = 20_000


def _saves_singly():
    """Each poll saves one operation and then commits, so that the commit can lie between two."""
    from periop.streams.kafka import agent
    from periop.streams.stages import scorer

    _hurried()
    scorer.SAVE_AFTER_S, scorer.SAVE_ALL_IN_S, scorer.SAVES_AT_ONCE, agent.COMMIT_EVERY_S = 0, 0.001, 1, 0


def _acks_early():
    from periop.streams.kafka.agent import Agent

    async def next_records(self, tp, position, fetch, real=Agent._next_records):
        records, position = await real(self, tp, position, fetch)
        if records:
            await self._app.kafka("commit", {tp: position})
        return records, position

    _hurried()
    Agent._next_records = next_records


def _ignores_repeats():
    from periop.streams.engine.operation import Operation

    def restore(snapshot, real=Operation.restore):
        operation = real(snapshot)
        operation.status.offset = -1
        return operation

    _hurried()
    Operation.restore = restore


def _trips_on_data():
    from periop.streams.stages import sequencer

    _hurried()
    sequencer.read_facts = lambda records, *_: {}[records[0].value]


BUILDS = {
    "released": lambda: None,
    "hurried": _hurried,
    "saves-singly": _saves_singly,
    "trips-on-data": _trips_on_data,
    "acks-early": _acks_early,
    "ignores-repeats": _ignores_repeats,
}
