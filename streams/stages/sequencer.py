"""The sequencer: checks each input and appends it to the journal under its operation's key.

What names no operation goes on to matching.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from aiokafka import ConsumerRecord, TopicPartition

from ...schemas import internal
from ...schemas.checks import MAX_EXTRA_CHANNELS
from ...schemas.dead_letters import DeadLetter
from ...schemas.journal import Fact, JournalEntry, interleave
from ...schemas.record import InvalidInput
from ...schemas.samples import Block, Rows, Samples
from ...schemas.unmatched import Source
from ..kafka.agent import Arrived, yielding_chunks
from ..kafka.cluster import Cluster
from ..publisher import Message, Publisher
from .forwarding import forwarded
from .graph import GraphVersion
from .intake import FactRun, Objects, Run, VitalsRun, read_facts, read_vitals
from .merge import Merge

RECORDS_PER_TURN = 4_096
"""How many are decoded before other tasks run. So few also stay in the processor's cache between passes."""


class _Stall(NamedTuple):
    """Records whose schemas are being fetched. The other partitions go on without them."""

    records: list[ConsumerRecord]
    learning: asyncio.Task[None]
    later: list[ConsumerRecord]


class Sequencer:
    """The stage that turns the two input topics into one sequence of journal entries for each operation.

    It saves no state. A record is finished once Kafka has its entry, its forwarded copy or its dead letter.
    """

    role = "sequencer"

    def __init__(
        self, cluster: Cluster, publisher: Publisher, graph: GraphVersion, key: bytes, now: Callable[[], int]
    ) -> None:
        self._names = cluster.topics
        self.topics: Collection[str] = self._names.read_by()[self.role]
        self._framing = cluster.framing
        self._publisher = publisher
        self._graph = graph
        self._key = key
        self._now = now
        self._merge = Merge((), 0)
        self._stalled: dict[TopicPartition, _Stall] = {}

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        for stall in self._stalled.values():
            stall.learning.cancel()
        self._merge = Merge(partitions, time.monotonic())
        self._stalled = {}

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        """Decode and check a poll, add it to the merge, and publish whatever the merge releases."""
        now = self._now()
        now_s = time.monotonic()
        dead_letters: list[Message] = []

        def refuse(record: ConsumerRecord, fault: InvalidInput) -> None:
            # The arguments are positional because a faulty feed brings every record here.
            letter = DeadLetter(
                record.topic, record.partition, record.offset, now,
                fault.reason, fault.message, record.key, record.value,
            )  # fmt: skip
            headers = [*record.headers, *letter.headers()]
            dead_letters.append(Message(self._names.dead_letters, record.key, record.value, headers=headers))

        for topic, records in self._readable_by_topic(arrived, now_s).items():
            read = read_vitals if topic == self._names.vitals else read_facts
            async for chunk in yielding_chunks(records, RECORDS_PER_TURN):
                run = read(chunk, self._framing, now, self._key, refuse)
                for partition in range(chunk[0].partition, chunk[-1].partition + 1):
                    part = run.of_partition(partition)
                    if part:
                        self._merge.add(TopicPartition(topic, partition), part)
        released = self._merge.release(now_s)
        await self._publisher.deliver(chain(dead_letters, self._messages(released, now)))

    async def flush(self) -> None:
        """Do nothing: what is still waiting to be merged is read again by the next owner."""

    def unfinished(self) -> dict[TopicPartition, int]:
        """The offset of each partition's first record that waits for the merge or for its schema."""
        stalled_from = {tp: stall.records[0].offset for tp, stall in self._stalled.items()}
        return stalled_from | self._merge.waiting_from()

    def full(self) -> Collection[TopicPartition]:
        return [*self._merge.full(), *self._stalled]

    def _readable_by_topic(
        self, arrived: dict[TopicPartition, Arrived], now_s: float
    ) -> dict[str, list[ConsumerRecord]]:
        """Each topic's records that can be decoded now. The merge is told how each partition stands.

        A topic's partitions are decoded together because, live, each has only a few records.
        """
        readable: dict[str, list[ConsumerRecord]] = defaultdict(list)
        for tp in sorted(arrived):
            records = self._readable(tp, arrived[tp].records)
            readable[tp.topic] += records
            behind = arrived[tp].behind or tp in self._stalled
            self._merge.polled(tp, delivered=bool(records), behind=behind, now_s=now_s)
        return readable

    def _readable(self, tp: TopicPartition, records: list[ConsumerRecord]) -> list[ConsumerRecord]:
        """The partition's records that can be decoded now, in order. An unknown schema stalls it."""
        stall = self._stalled.get(tp)
        if stall:
            if not stall.learning.done():
                stall.later.extend(records)
                return []
            stall.learning.result()
            del self._stalled[tp]
            return stall.records + self._readable(tp, stall.later + records)
        if self._framing.knows(record.value for record in records):
            return records
        learning = asyncio.create_task(self._framing.learn([record.value for record in records]))
        self._stalled[tp] = _Stall(records, learning, [])
        return []

    def _messages(self, runs: Sequence[Run], now: int) -> Iterator[Message]:
        """The journal entries of these runs, and then the records that go on to matching."""
        arrived = chain.from_iterable(run.facts for run in runs if isinstance(run, FactRun))
        facts = sorted(arrived, key=lambda fact: fact.event.known_at)
        vitals = [run for run in runs if isinstance(run, VitalsRun)]
        named = {}
        sourced = []
        for owner, packs in by_owner(self._names.vitals, vitals):
            if isinstance(owner, str):
                named[owner] = packs
            else:
                sourced += [(owner, pack.block) for pack in packs]
        for entry in self._entries(named, facts, now):
            yield Message(self._names.journal, entry.operation_id.encode(), internal.encode(entry))
        # Matching sees every fact: any of them may identify a patient, or be corrected without its operation.
        for record in forwarded(self._names.vitals, facts, sourced, now, self._graph.version):
            yield Message(self._names.unmatched, None, internal.encode(record), partition=0)

    def _entries(
        self, samples: dict[str, list[Samples]], arrived: Sequence[Fact], now: int
    ) -> Iterator[JournalEntry]:
        """Each operation's samples and facts as journal entries. Its facts go among its last pack."""
        facts: dict[str, list[Fact]] = defaultdict(list)
        for fact in arrived:
            if fact.event.operation_id is not None:
                facts[fact.event.operation_id].append(fact)
        version = self._graph.version
        no_samples = [Samples(self._names.vitals, 0, 0, b"")]
        for operation_id in samples | facts:
            packs = samples.get(operation_id, no_samples)
            for pack in packs:
                pack_facts = facts.get(operation_id, ()) if pack is packs[-1] else ()
                for part in interleave(pack, pack_facts):
                    if isinstance(part, Samples):
                        yield JournalEntry(operation_id, now, part, (), version)
                    else:
                        yield JournalEntry(operation_id, now, None, part, version)


def by_owner(topic: str, runs: Sequence[VitalsRun]) -> Iterator[tuple[str | Source, list[Samples]]]:
    """Each operation's or source's samples, in time order."""
    if not runs:
        return
    run = VitalsRun.joined(runs)
    # Number the owners as they first appear, then sort by owner and time.
    owners = run.operation_ids.tolist()
    number_of = {owner: number for number, owner in enumerate(dict.fromkeys(owners))}
    numbers = np.fromiter(map(number_of.__getitem__, owners), np.intp, len(owners))
    order = np.lexsort([run.rows["at"], numbers])
    rows = run.rows.take(order)
    others = run.others[order]

    # Each owner now has one stretch of rows. These have one item for each.
    counts = np.bincount(numbers)
    ends = counts.cumsum()
    starts = ends - counts
    first_times = rows["at"][starts]
    last_times = rows["at"][ends - 1]
    with_extra_channels = np.logical_or.reduceat(others.astype(bool), starts)
    stretches = zip(
        number_of,
        starts.tolist(),
        ends.tolist(),
        first_times.tolist(),
        last_times.tolist(),
        with_extra_channels.tolist(),
        strict=True,
    )

    packed = rows.tobytes()
    row_bytes = rows.itemsize
    for owner, start, end, first_at, last_at, has_extra_channels in stretches:
        if has_extra_channels:
            yield owner, list(_widened(topic, rows[start:end], others[start:end]))
        else:
            yield owner, [Samples(topic, first_at, last_at, packed[start * row_bytes : end * row_bytes])]


def _widened(topic: str, rows: Rows, others: Objects) -> Iterator[Samples]:
    """The rows with a column for each extra channel, split up if they name too many between them."""
    names = tuple(sorted({name for other in others if other for name in other}))
    if len(names) > MAX_EXTRA_CHANNELS:
        half = len(rows) // 2
        yield from _widened(topic, rows[:half], others[:half])
        yield from _widened(topic, rows[half:], others[half:])
        return
    values = np.array([[(other or {}).get(name) for name in names] for other in others], np.float32)
    yield Samples.of(topic, Block(rows).widened(names, values).rows, names)
