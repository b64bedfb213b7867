"""Decoding and checking the records of one input partition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter

import numpy as np
from aiokafka import ConsumerRecord
from numpy.typing import NDArray

from ..schemas import wire
from ..schemas.checks import (
    EARLIEST,
    MAX_CLOCK_LEAD,
    MAX_EXTRA_CHANNELS,
    channel_name,
    check_id,
    check_time,
    checked,
    pseudonym,
)
from ..schemas.his import HisEvent
from ..schemas.journal import Fact, Rows, row_type
from ..schemas.record import InvalidInput
from ..schemas.unmatched import Source
from ..schemas.vitals import CHANNELS, VitalsSample

Refuse = Callable[[ConsumerRecord, InvalidInput], None]
Objects = NDArray[np.object_]

_CHANNEL_VALUES = itemgetter(*CHANNELS)


@dataclass(slots=True)
class VitalsRun:
    """Checked samples, in offset order."""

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


@dataclass(slots=True)
class FactRun:
    """Checked HIS events, in offset order."""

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


Run = VitalsRun | FactRun


def read_vitals(
    records: Sequence[ConsumerRecord], framing: wire.Framing, now: int, key: bytes, refuse: Refuse
) -> VitalsRun:
    times, offsets, values, operation_ids, others = [], [], [], [], []
    known_ids: set[str] = set()
    source = cache(partial(_source, key))
    for record in records:
        try:
            kind, sample = wire.decode_fields(_payload(record), framing)
            if kind is not VitalsSample:
                raise InvalidInput("wrong-record", f"expected a VitalsSample, got a {kind.__name__}")
            at, operation_id, other = sample["observed_at"], sample["operation_id"], sample["other"]
            if not EARLIEST <= at <= now + MAX_CLOCK_LEAD:
                check_time("observed_at", at, now)
            if operation_id not in known_ids:
                if operation_id:
                    known_ids.add(check_id("operation_id", operation_id))
                else:
                    operation_id = source(sample["location"], sample["patient_id"], sample["device_id"])
            others.append(_extra_channels(other) if other else None)
        except InvalidInput as fault:
            refuse(record, fault)
            continue
        times.append(at)
        offsets.append(record.offset)
        operation_ids.append(operation_id)
        values += _CHANNEL_VALUES(sample)
    rows = np.empty(len(times), row_type())
    rows["at"], rows["offset"], rows["partition"] = times, offsets, records[0].partition
    rows["values"] = np.array(values, np.float32).reshape(-1, len(CHANNELS))  # None becomes NaN
    return VitalsRun(rows, np.array(operation_ids, object), np.array(others, object))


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


def _source(key: bytes, *given: str | None) -> Source:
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
