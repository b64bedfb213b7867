"""Decoding and checking input records."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from aiokafka import ConsumerRecord
from numpy.typing import NDArray

from ...schemas import wire
from ...schemas.checks import (
    EARLIEST,
    MAX_CLOCK_LEAD,
    MAX_EXTRA_CHANNELS,
    channel_name,
    check_id,
    check_time,
    checked,
)
from ...schemas.columns import column_types, decode_columns
from ...schemas.his import HisEvent
from ...schemas.journal import Fact
from ...schemas.patients import pseudonym
from ...schemas.record import InvalidInput
from ...schemas.samples import Rows, row_type
from ...schemas.unmatched import Source
from ...schemas.vitals import CHANNELS, VitalsSample

T = TypeVar("T")
Refuse = Callable[[ConsumerRecord, InvalidInput], None]
Objects = NDArray[np.object_]

_ONE_BY_ONE = 128

_operation_id = lru_cache(maxsize=2**16)(partial(check_id, "operation_id"))


@dataclass(slots=True)
class VitalsRun:
    """Checked samples, by partition and then offset."""

    rows: Rows
    operation_ids: Objects
    """Each sample's operation id or, if it has none, its `Source`."""
    others: Objects
    """Each sample's extra channels by name, or None."""

    @property
    def times(self) -> NDArray[np.int64]:
        return self.rows["at"]

    @property
    def first_offset(self) -> int:
        return int(self.rows["offset"][0])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "VitalsRun":
        return VitalsRun(self.rows[part], self.operation_ids[part], self.others[part])

    @classmethod
    def joined(cls, runs: Sequence["VitalsRun"]) -> "VitalsRun":
        parts = zip(*((run.rows, run.operation_ids, run.others) for run in runs), strict=True)
        return runs[0] if len(runs) == 1 else cls(*map(np.concatenate, parts))

    def of_partition(self, partition: int) -> "VitalsRun":
        return self[slice(*self.rows["partition"].searchsorted([partition, partition + 1]).tolist())]


@dataclass(slots=True)
class FactRun:
    """Checked HIS events, by partition and then offset."""

    facts: list[Fact]

    @property
    def times(self) -> NDArray[np.int64]:
        return np.array([fact.event.known_at for fact in self.facts], np.int64)

    @property
    def first_offset(self) -> int:
        return self.facts[0].offset

    def __len__(self) -> int:
        return len(self.facts)

    def __getitem__(self, part: slice) -> "FactRun":
        return FactRun(self.facts[part])

    def of_partition(self, partition: int) -> "FactRun":
        return FactRun([fact for fact in self.facts if fact.partition == partition])


Run = VitalsRun | FactRun


def read_vitals(
    records: Sequence[ConsumerRecord], framing: wire.Framing, now: int, key: bytes, refuse: Refuse
) -> VitalsRun:
    decoded = _decoded(records, framing, refuse)
    return VitalsRun.joined([_checked(*part, now, key, refuse) for part in decoded])


def _checked(
    records: Sequence[ConsumerRecord], columns: pa.RecordBatch, now: int, key: bytes, refuse: Refuse
) -> VitalsRun:
    rows = np.empty(len(records), row_type())
    rows["at"] = columns["observed_at"].to_numpy()
    rows["partition"], rows["offset"] = [r.partition for r in records], [r.offset for r in records]
    rows["values"] = columns.select(CHANNELS).to_tensor(null_to_nan=True).to_numpy()

    faults: dict[int, InvalidInput] = {}

    def check(rule: Callable[[Any], T], value: Any, concerned: Iterable[int]) -> T | None:
        try:
            return rule(value)
        except InvalidInput as fault:
            faults.update((i, fault) for i in concerned if i not in faults)
            return None

    times = rows["at"]
    for i in np.flatnonzero((times < EARLIEST) | (times > now + MAX_CLOCK_LEAD)).tolist():
        check(lambda at: check_time("observed_at", at, now), int(times[i]), [i])

    ids = columns["operation_id"].dictionary_encode(null_encoding="encode")
    codes, names = ids.indices.to_numpy(), ids.dictionary.to_pylist()
    owners = np.array(names, object)[codes]
    for code, name in enumerate(names):
        if not name:
            unnamed, source = np.flatnonzero(codes == code), cache(partial(_source, key))
            given = zip(
                *(columns[f].take(unnamed).to_pylist() for f in Source.__struct_fields__), strict=True
            )
            for i, fields in zip(unnamed.tolist(), given, strict=True):
                owners[i] = check(source, fields, [i])
        else:
            check(_operation_id, name, _where(codes, code))

    others = np.full(len(rows), None, object)
    if columns["other"].null_count < len(rows):
        for i, pairs in enumerate(columns["other"].to_pylist()):
            others[i] = check(_extra_channels, dict(pairs), [i]) if pairs else None

    if not faults:
        return VitalsRun(rows, owners, others)
    for i, fault in sorted(faults.items()):
        refuse(records[i], fault)
    return VitalsRun(*(np.delete(array, list(faults)) for array in (rows, owners, others)))


def _decoded(
    records: Sequence[ConsumerRecord], framing: wire.Framing, refuse: Refuse
) -> Iterator[tuple[Sequence[ConsumerRecord], pa.RecordBatch]]:
    """The records that decode, and their fields. Only the neighbours of an oddity go one by one."""
    values = [record.value or b"" for record in records]
    if max(map(len, values)) <= wire.MAX_MESSAGE_BYTES and (
        columns := decode_columns(values, VitalsSample, framing)
    ):
        yield records, columns
    elif len(records) > _ONE_BY_ONE:
        half = len(records) // 2
        yield from _decoded(records[:half], framing, refuse)
        yield from _decoded(records[half:], framing, refuse)
    else:
        yield _one_by_one(records, framing, refuse)


def _one_by_one(
    records: Sequence[ConsumerRecord], framing: wire.Framing, refuse: Refuse
) -> tuple[Sequence[ConsumerRecord], pa.RecordBatch]:
    sound, samples = [], []
    for record in records:
        try:
            kind, sample = wire.decode_fields(_payload(record), framing)
            if kind is not VitalsSample:
                raise InvalidInput("wrong-record", f"expected a VitalsSample, got a {kind.__name__}")
            if not -(2**63) <= sample["observed_at"] < 2**63:
                raise InvalidInput("corrupt", "observed_at does not fit an Avro long")
        except InvalidInput as fault:
            refuse(record, fault)
        else:
            sound.append(record)
            samples.append(sample)
    return sound, pa.RecordBatch.from_pylist(samples, column_types(VitalsSample))


def _where(codes: NDArray[np.int32], code: int) -> Iterator[int]:
    """A generator, so that the search is made only for an id that is refused."""
    yield from np.flatnonzero(codes == code).tolist()


def read_facts(
    records: Sequence[ConsumerRecord], framing: wire.Framing, now: int, key: bytes, refuse: Refuse
) -> FactRun:
    facts = []
    for record in records:
        try:
            event = checked(wire.decode(_payload(record), HisEvent, framing), now, key)
        except InvalidInput as fault:
            refuse(record, fault)
        else:
            facts.append(Fact(record.topic, record.partition, record.offset, event))
    return FactRun(facts)


def _payload(record: ConsumerRecord) -> bytes:
    value: bytes | None = record.value
    if not value:
        raise InvalidInput("not-avro", "the message is empty")
    if len(value) > wire.MAX_MESSAGE_BYTES:
        raise InvalidInput("too-large", f"{len(value)} bytes is over the limit of {wire.MAX_MESSAGE_BYTES}")
    return value


def _source(key: bytes, given: tuple[str | None, ...]) -> Source:
    fields = zip(Source.__struct_fields__, given, strict=True)
    location, patient, device = (check_id(f, text) if text and text.strip() else None for f, text in fields)
    if not (location or patient):
        raise InvalidInput("no-operation", "the sample names no operation, location or patient")
    return Source(location, patient and pseudonym(patient, key), device)


def _extra_channels(other: dict[str, float]) -> dict[str, float]:
    if len(other) > MAX_EXTRA_CHANNELS:
        raise InvalidInput("too-large", f"a sample may have at most {MAX_EXTRA_CHANNELS} other channels")
    named = {channel_name(name): value for name, value in other.items()}
    if len(named) < len(other):
        raise InvalidInput("bad-text", "two channels' names differ only in case or punctuation")
    if standard := named.keys() & CHANNELS:
        raise InvalidInput("bad-text", f"{min(standard)} has a field of its own: send it there, not in other")
    return named
