"""The sequencer, the matcher and the engine, joined by lists instead of Kafka."""

import asyncio
from collections import Counter, defaultdict
from itertools import count
from types import SimpleNamespace

import numpy as np
from aiokafka import TopicPartition

from periop.schemas import his, internal
from periop.schemas.dead_letters import DeadLetter
from periop.schemas.journal import JournalEntry, Journalled
from periop.schemas.record import MINUTE
from periop.schemas.timeline import standing
from periop.schemas.unmatched import Unmatched
from periop.schemas.vitals import CHANNELS, VitalsSample
from periop.streams.engine import Engine
from periop.streams.kafka.agent import Arrived
from periop.streams.kafka.cluster import Cluster
from periop.streams.matching import Matcher
from periop.streams.publisher import input_message
from periop.streams.stages.sequencer import Sequencer
from support.theatre import KEY, T0, Probe, event, minute, risks

HEART_RATE = CHANNELS.index("heart_rate")


def monitor(from_min, to_min, location="OR-1", patient=None, rate=70):
    patient_id = patient and f"patient {patient}"
    halves = range(2 * from_min, 2 * to_min)
    return [VitalsSample(minute(i / 2), None, patient_id, location, heart_rate=rate) for i in halves]


def step(operation, name, at_min, location=None, patient=None, **envelope):
    body, patient_id = his.Milestone(his.Step[name], location), f"patient {patient or operation}"
    return event(body, at_min, f"{operation}-{name}", operation, patient_id=patient_id, **envelope)


def of_patient(patient, body, at_min, event_id, **envelope):
    return event(body, at_min, event_id, None, patient_id=f"patient {patient}", **envelope)


def simulated(suite, by_location):
    """Without the samples taken at the very instant that a patient left, which belong to nobody."""
    named, located = ([record for _, record in suite.stream(0, by_location=b)] for b in (False, True))
    leaving = (his.Step.OUT_OF_ROOM, his.Step.OUT_OF_RECOVERY)
    events = standing(record for record in named if isinstance(record, his.HisEvent))
    exits = {(e.operation_id, e.occurred_at) for e in events if e.milestone and e.milestone.step in leaving}
    return [
        pair[by_location]
        for pair in zip(named, located, strict=True)
        if (pair[0].operation_id, getattr(pair[0], "observed_at", None)) not in exits
    ]


class Ward:
    def __init__(self, settings=None, cluster=None):
        self.cluster, self.now = cluster or Cluster(""), minute(10_000)
        self.matcher = Matcher(settings)
        self.engine = Engine([Probe()])
        self.log, self.journal, self.refusals, self.outputs = [], [], [], []
        self.letters = []
        """The sequencer's. The matcher's are `refusals`."""
        self._offsets = defaultdict(count)
        self._sequencer = Sequencer(self.cluster, self, SimpleNamespace(version=0), KEY, lambda: self.now)

    def send(self, *records):
        """As one poll."""
        self.send_messages(input_message(self.cluster, record) for record in records)
        assert self.letters == []
        return self

    def send_messages(self, messages):
        """Returns each one's topic and offset."""
        polled = defaultdict(list)
        for topic, key, value, *_ in messages:
            where = {"topic": topic, "partition": 0, "offset": next(self._offsets[topic]), "headers": ()}
            polled[TopicPartition(topic, 0)].append(SimpleNamespace(key=key, value=value, **where))

        async def poll():
            await self._sequencer.assigned(polled)
            await self._sequencer.handle({tp: Arrived(got, behind=False) for tp, got in polled.items()})

        asyncio.run(poll())
        return {(record.topic, record.offset) for got in polled.values() for record in got}

    def wait(self, duration):
        until = self.now + duration
        while (due := self.matcher.tick_due_at()) <= until:
            self.now = max(due, self.now)
            self._match(Unmatched(self.now))
        self.now = until
        return self

    def live_until(self, until):
        """Let the wall clock run for the engine too, which frees what has been idle."""
        while True:
            due = min(
                ((self.engine.clock_due_at(op), name) for name, op in self.engine.operations.items()),
                default=None,
            )
            if due is None or due[0] > until:
                return self.wait(max(until - self.now, 0))
            self.wait(max(due[0] - self.now, 0))
            self._score(JournalEntry(due[1], self.now))

    async def deliver(self, messages):
        for message in messages:
            if message.topic == self.cluster.topics.dead_letters:
                self.letters.append(DeadLetter.read(message.key, message.value, message.headers, self.now))
                continue
            assert len(message.value) < 1_000_000
            if message.topic == self.cluster.topics.unmatched:
                self._match(internal.decode(message.value, Unmatched))
            else:
                self._score(internal.decode(message.value, JournalEntry))

    def _match(self, record):
        entries, refusals = self.matcher.fold(len(self.log), record)
        self.log.append(record)
        self.refusals += refusals
        for entry in entries:
            self._score(entry)

    def _score(self, entry):
        if self.engine:
            self.outputs += self.engine.fold([Journalled(len(self.journal), entry)])
            self.journal.append(entry)

    def _monitor(self, name):
        held = self.engine.operations[name].monitor
        held.update_medians()
        return held

    def minutes(self, name):
        """Those that the operation has readings for."""
        return ((self._monitor(name).minutes - T0) // MINUTE).tolist()

    def rates(self, name):
        return set(self._monitor(name).medians[:, HEART_RATE].tolist())

    def ever(self, name):
        """Every heart rate that was journalled for it, taken back or not."""
        packs = (e.samples for e in self.journal if e.operation_id == name and e.samples)
        return {rate for samples in packs for rate in samples.rows["values"][:, HEART_RATE].tolist()}

    def _standing(self, name):
        return standing(self.engine.operations[name].status.events.values())

    def events(self, name):
        return {e.event_id for e in self._standing(name)}

    def refused(self):
        return Counter(refusal.reason for refusal in self.refusals)

    def outcome(self):
        """All that a score could depend on."""
        return {
            name: (
                self.minutes(name),
                np.nan_to_num(self._monitor(name).medians, nan=-1).tolist(),
                [(e.event_id, e.occurred_at, e.body) for e in self._standing(name)],
            )
            for name in self.engine.operations
        }

    def last_scores(self):
        return {e.operation_id: (e.probability, e.reason) for e in risks(self.outputs)}
