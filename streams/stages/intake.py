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
"""A batch that does not decode as columns is halved until it has no more records than this."""

_check_operation_id = lru_cache(maxsize=2**16)(partial(check_id, "operation_id"))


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
        """One or more runs, end to end."""
        if len(runs) == 1:
            return runs[0]
        return cls(
            np.concatenate([run.rows for run in runs]),
            np.concatenate([run.operation_ids for run in runs]),
            np.concatenate([run.others for run in runs]),
        )

    def of_partition(self, partition: int) -> "VitalsRun":
        start, end = self.rows["partition"].searchsorted([partition, partition + 1]).tolist()
        return self[start:end]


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
    """Decode and check records of the vitals topic. Each one that fails goes to `refuse` instead."""
    runs = [_checked(part, columns, now, key, refuse) for part, columns in _decoded(records, framing, refuse)]
    return VitalsRun.joined(runs)


class _RowFaults:
    """The first fault found in each row of a batch."""

    def __init__(self) -> None:
        self.by_row: dict[int, InvalidInput] = {}

    def check(self, rule: Callable[[Any], T], value: Any, rows: Iterable[int]) -> T | None:
        """What the rule makes of a value. If it refuses it, that is None, and a fault in each of `rows`."""
        try:
            return rule(value)
        except InvalidInput as fault:
            for row in rows:
                self.by_row.setdefault(row, fault)
            return None


def _checked(
    records: Sequence[ConsumerRecord], columns: pa.RecordBatch, now: int, key: bytes, refuse: Refuse
) -> VitalsRun:
    """The decoded samples that pass every check. Each of the rest is refused for its first fault."""
    rows = np.empty(len(records), row_type())
    rows["at"] = columns["observed_at"].to_numpy()
    rows["partition"] = [record.partition for record in records]
    rows["offset"] = [record.offset for record in records]
    rows["values"] = columns.select(CHANNELS).to_tensor(null_to_nan=True).to_numpy()

    faults = _RowFaults()
    _check_times(rows["at"], now, faults)
    owners = _checked_owners(columns, key, faults)
    others = _checked_others(columns, faults)

    if not faults.by_row:
        return VitalsRun(rows, owners, others)
    for row, fault in sorted(faults.by_row.items()):
        refuse(records[row], fault)
    refused = list(faults.by_row)
    return VitalsRun(np.delete(rows, refused), np.delete(owners, refused), np.delete(others, refused))


def _check_times(times: NDArray[np.int64], now: int, faults: _RowFaults) -> None:
    out_of_range = (times < EARLIEST) | (times > now + MAX_CLOCK_LEAD)
    for row in np.flatnonzero(out_of_range).tolist():
        faults.check(lambda at: check_time("observed_at", at, now), int(times[row]), [row])


def _checked_owners(columns: pa.RecordBatch, key: bytes, faults: _RowFaults) -> Objects:
    """Each sample's operation id or, if it has none, its `Source`. Each distinct id is checked once."""
    encoded = columns["operation_id"].dictionary_encode(null_encoding="encode")
    codes = encoded.indices.to_numpy()
    operation_ids = encoded.dictionary.to_pylist()
    owners: Objects = np.array(operation_ids, object)[codes]
    for code, operation_id in enumerate(operation_ids):
        if operation_id:
            faults.check(_check_operation_id, operation_id, _rows_with(codes, code))
            continue
        unnamed = np.flatnonzero(codes == code)
        source_of = cache(partial(_source, key))
        source_columns = [columns[field].take(unnamed).to_pylist() for field in Source.__struct_fields__]
        for row, given in zip(unnamed.tolist(), zip(*source_columns, strict=True), strict=True):
            owners[row] = faults.check(source_of, given, [row])
    return owners


def _checked_others(columns: pa.RecordBatch, faults: _RowFaults) -> Objects:
    """Each sample's extra channels by name, or None."""
    others = np.full(columns.num_rows, None, object)
    if columns["other"].null_count < columns.num_rows:
        for row, pairs in enumerate(columns["other"].to_pylist()):
            if pairs:
                others[row] = faults.check(_extra_channels, dict(pairs), [row])
    return others


def _decoded(
    records: Sequence[ConsumerRecord], framing: wire.Framing, refuse: Refuse
) -> Iterator[tuple[Sequence[ConsumerRecord], pa.RecordBatch]]:
    """The records that decode, and their fields. Only the neighbours of an oddity go one by one."""
    values = [record.value or b"" for record in records]
    within_limit = max(map(len, values)) <= wire.MAX_MESSAGE_BYTES
    columns = decode_columns(values, VitalsSample, framing) if within_limit else None
    if columns:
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
    """The records that decode, and their fields, found the slow way that can name each fault."""
    sound = []
    samples = []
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


def _rows_with(codes: NDArray[np.int32], code: int) -> Iterator[int]:
    """The rows that have this code. As a generator, it searches only for an id that is refused."""
    yield from np.flatnonzero(codes == code).tolist()


def read_facts(
    records: Sequence[ConsumerRecord], framing: wire.Framing, now: int, key: bytes, refuse: Refuse
) -> FactRun:
    """Decode and check records of the HIS topic. Each one that fails goes to `refuse` instead."""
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
    """The record's value, which is refused if it is empty or too large."""
    value: bytes | None = record.value
    if not value:
        raise InvalidInput("not-avro", "the message is empty")
    if len(value) > wire.MAX_MESSAGE_BYTES:
        raise InvalidInput("too-large", f"{len(value)} bytes is over the limit of {wire.MAX_MESSAGE_BYTES}")
    return value


def _source(key: bytes, given: tuple[str | None, ...]) -> Source:
    """A sample's location, patient and device as a checked `Source`, with the patient id hashed."""
    fields = zip(Source.__struct_fields__, given, strict=True)
    location, patient, device = (
        check_id(field, text) if text and text.strip() else None for field, text in fields
    )
    if not (location or patient):
        raise InvalidInput("no-operation", "the sample names no operation, location or patient")
    return Source(location, patient and pseudonym(patient, key), device)


def _extra_channels(other: dict[str, float]) -> dict[str, float]:
    """A sample's extra channels under normalised names, which must differ from every other channel's."""
    if len(other) > MAX_EXTRA_CHANNELS:
        raise InvalidInput("too-large", f"a sample may have at most {MAX_EXTRA_CHANNELS} other channels")
    named = {channel_name(name): value for name, value in other.items()}
    if len(named) < len(other):
        raise InvalidInput("bad-text", "two channels' names differ only in case or punctuation")
    standard = named.keys() & CHANNELS
    if standard:
        raise InvalidInput("bad-text", f"{min(standard)} has a field of its own: send it there, not in other")
    return named
