"""The records that only periop reads, as MessagePack. There is one for every live sample, and fastavro is
too slow for that.

Each begins with its tag and its format. Any change to a record's fields, or to those of a HIS event, needs a
new format, and `decode` must go on reading the old ones: archives hold them for years.
"""

from typing import TypeVar

from msgspec import DecodeError, msgpack

from .journal import JournalEntry
from .record import InvalidInput
from .unmatched import Unmatched

R = TypeVar("R", JournalEntry, Unmatched)

FORMAT = 1
_TAGS = {JournalEntry: b"\xc1pJ", Unmatched: b"\xc1pU"}  # C1 starts no text and no MessagePack
_HEADERS = {kind: tag + bytes([FORMAT]) for kind, tag in _TAGS.items()}
_DECODERS = {kind: msgpack.Decoder(kind).decode for kind in _TAGS}


def encode(record: JournalEntry | Unmatched) -> bytes:
    return _HEADERS[type(record)] + msgpack.encode(record)


def decode(message: bytes, kind: type[R]) -> R:
    header = message[:4]
    if header != _HEADERS[kind]:
        if header[:3] == _TAGS[kind] and header > _HEADERS[kind]:
            raise InvalidInput(
                "unknown-schema", f"format {header[3]} is from a later periop: upgrade this one"
            )
        raise InvalidInput("wrong-record", f"the message is not a {kind.__name__}")
    try:
        record: R = _DECODERS[kind](message[4:])
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput("corrupt", f"the body is not a valid {kind.__name__}") from error
    return record
