"""The records that only periop reads, as MessagePack behind a tag and a version.

There is one for every live sample, and fastavro is too slow for that. `formats` keeps the versions.
"""

from typing import Any, NamedTuple, TypeVar

from msgspec import DecodeError, msgpack

from . import formats
from .journal import JournalEntry
from .record import InvalidInput
from .unmatched import Unmatched

R = TypeVar("R", JournalEntry, Unmatched)

_TAG_BYTES = 3


class _Envelope(NamedTuple):
    """How one kind of record is marked, versioned and decoded."""

    tag: bytes
    """It starts with C1, which starts no text and no MessagePack."""
    format: formats.StoredFormat
    decoder: "msgpack.Decoder[Any]"


_ENVELOPES = {
    JournalEntry: _Envelope(b"\xc1pJ", formats.JOURNAL, msgpack.Decoder(JournalEntry)),
    Unmatched: _Envelope(b"\xc1pU", formats.UNMATCHED, msgpack.Decoder(Unmatched)),
}


def encode(record: JournalEntry | Unmatched) -> bytes:
    """The record as a message: its tag, its current format's version, then MessagePack."""
    tag, stored_format, _ = _ENVELOPES[type(record)]
    return tag + stored_format.pack(record)


def decode(message: bytes, kind: type[R]) -> R:
    """Read a record of any known format. Raises `UnknownFormat` for another, and `InvalidInput` for junk."""
    tag, stored_format, decoder = _ENVELOPES[kind]
    if message[:_TAG_BYTES] != tag or len(message) == _TAG_BYTES:
        raise InvalidInput("wrong-record", f"the message is not a {kind.__name__}")
    try:
        record: R = stored_format.unpack(message[_TAG_BYTES:], decoder)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput("corrupt", f"the body is not a valid {kind.__name__}") from error
    return record
