"""Checked inputs on their way to matching. Patient ids in them are already hashed."""

from typing import Annotated

from .journal import Fact
from .record import Instant, Record, doc
from .samples import Samples


class Source(Record, frozen=True, array_like=True):
    """What a sample without an operation id says about where it came from."""

    location: str | None = None
    patient_id: str | None = None
    device_id: str | None = None


class Pack(Record, frozen=True, array_like=True):
    """One source's samples, in time order."""

    source: Source
    samples: Samples


class Unmatched(Record, frozen=True, array_like=True):
    """HIS events, and samples that name no operation. With neither, it only says that time has passed."""

    received_at: Annotated[Instant, doc("Wall-clock time.")]
    facts: Annotated[
        tuple[Fact, ...], doc("One that names its operation is a copy of a journalled one.")
    ] = ()
    packs: tuple[Pack, ...] = ()
    graph_version: int = 0
