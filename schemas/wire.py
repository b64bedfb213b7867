"""Records to bytes and back. The default framing is Avro's single-object encoding."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from typing import Any, Protocol, TypeVar

import fastavro
import msgspec
from fastavro.read import SchemaResolutionError
from fastavro.schema import fingerprint, to_parsing_canonical_form

from .avsc import CONTRACTS, FOLDER, current_file
from .formats import UnknownFormat
from .record import InvalidInput, Record

R = TypeVar("R", bound=Record)

MAX_MESSAGE_BYTES = 65_536
"""For inputs. A full vitals sample is about 100 bytes."""


@dataclass(frozen=True)
class SchemaResolution:
    """How to read what one writer's schema wrote. `reader` is None if that is the current schema."""

    kind: type[Record]
    writer: Any
    reader: Any
    convert: Callable[[Any], Any] | None = None
    """Brings the fields' times to milliseconds."""


class Framing(Protocol):
    """The bytes before an Avro body, which say what schema wrote it."""

    def header(self, kind: type[Record]) -> bytes:
        """The bytes to put before a record of this kind, written under its current schema."""

    def split(self, message: bytes) -> tuple[SchemaResolution, bytes]:
        """The message's schema and body. Raises `InvalidInput` if the header is not understood."""

    def knows(self, messages: Iterable[bytes | None]) -> bool:
        """Whether `split` can do these without asking a registry."""

    async def learn(self, messages: Iterable[bytes | None]) -> None:
        """Fetch the schemas that these messages name, waiting through any outage of the registry."""

    async def ready(self) -> None:
        """Wait, through any outage, until `header` has nothing to ask."""


def _parse(text: str) -> Any:
    """A schema's JSON, parsed for fastavro without its logical types."""
    # Instants stay integers: building a datetime would cost more than the rest of a sample.
    return fastavro.parse_schema(json.loads(text, object_hook=_without_logical_type))


def _without_logical_type(node: dict[str, Any]) -> Any:
    return node["type"] if "logicalType" in node else node


@cache
def current_schema(kind: type[Record]) -> Any:
    """The parsed schema that periop writes this kind of record with."""
    return _parse(current_file(kind).read_text())


def _single_object_header(schema: Any) -> bytes:
    return _header_for(to_parsing_canonical_form(schema))


def _apache_python_header(text: str) -> bytes:
    """The header that Apache's Python library gives a schema.

    Against the specification, that library leaves a timestamp as {"type":"long"} in the canonical form.
    """
    stand_in = json.loads(text, object_hook=lambda node: "int" if "logicalType" in node else node)
    canonical_form = to_parsing_canonical_form(stand_in).replace('"int"', '{"type":"long"}')  # we use no int
    return _header_for(canonical_form)


def _header_for(canonical_form: str) -> bytes:
    """The single-object marker, then the fingerprint of a schema in canonical form."""
    return b"\xc3\x01" + bytes.fromhex(fingerprint(canonical_form, "CRC-64-AVRO"))


class SingleObject:
    """The framing that needs no registry: C3 01 and the schema's fingerprint.

    It reads every released version of every contract.
    """

    def __init__(self) -> None:
        self._headers = {kind: _single_object_header(current_schema(kind)) for kind in CONTRACTS}
        self._resolutions: dict[bytes, SchemaResolution] = {}
        for kind in CONTRACTS:
            for file in FOLDER.glob(f"{kind.__name__}.v*.avsc"):
                text = file.read_text()
                writer = _parse(text)
                reader = None if file == current_file(kind) else current_schema(kind)
                headers = _single_object_header(writer), _apache_python_header(text)
                self._resolutions |= dict.fromkeys(headers, SchemaResolution(kind, writer, reader))

    def header(self, kind: type[Record]) -> bytes:
        return self._headers[kind]

    def split(self, message: bytes) -> tuple[SchemaResolution, bytes]:
        resolution = self._resolutions.get(message[:10])
        if resolution is not None:
            return resolution, message[10:]
        if message[:2] == b"\xc3\x01":
            raise UnknownFormat(f"no known schema has the fingerprint {message[2:10].hex()}")
        hint = ": if it has Confluent's framing, name the registry" if message[:1] == b"\0" else ""
        raise InvalidInput(
            "not-avro", f"the message does not start with C3 01, Avro's single-object marker{hint}"
        )

    def knows(self, messages: Iterable[bytes | None]) -> bool:
        return True

    async def learn(self, messages: Iterable[bytes | None]) -> None:
        """Return at once, since every schema is in the package."""

    async def ready(self) -> None:
        """Return at once, since every schema is in the package."""


SINGLE_OBJECT = SingleObject()


def encode(record: Record, framing: Framing = SINGLE_OBJECT) -> bytes:
    """The record as a message: the framing's header, then its Avro body under the current schema."""
    out = BytesIO()
    out.write(framing.header(type(record)))
    fields = msgspec.to_builtins(record, builtin_types=(bytes,))
    fastavro.schemaless_writer(out, current_schema(type(record)), fields, disable_tuple_notation=True)
    return out.getvalue()


def decode_fields(message: bytes, framing: Framing = SINGLE_OBJECT) -> tuple[type[Record], dict[str, Any]]:
    """The record's kind and its fields, for callers that have no use for the typed record."""
    resolution, body = framing.split(message)
    stream = BytesIO(body)
    try:
        fields: Any = fastavro.schemaless_reader(stream, resolution.writer, resolution.reader)
    except SchemaResolutionError as error:
        raise InvalidInput(
            "bad-schema", f"the writer's schema does not fit ours: {str(error)[:200]}"
        ) from error
    except Exception as error:  # fastavro raises whatever a corrupt body happens to trip
        cause = f"the body is not a valid {resolution.kind.__name__} ({type(error).__name__})"
        raise InvalidInput("corrupt", cause) from error
    if stream.tell() != len(body):
        surplus = len(body) - stream.tell()
        raise InvalidInput("corrupt", f"{surplus} bytes follow the {resolution.kind.__name__}")
    if resolution.convert:
        fields = resolution.convert(fields)
    return resolution.kind, fields


def decode_any(message: bytes, framing: Framing = SINGLE_OBJECT) -> Record:
    """The record in a message, of whichever kind its header names. Raises `InvalidInput` if unreadable."""
    kind, fields = decode_fields(message, framing)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput("corrupt", f"the body is not a valid {kind.__name__}: {error}") from error


def decode(message: bytes, kind: type[R], framing: Framing = SINGLE_OBJECT) -> R:
    """The record in a message. Raises `InvalidInput` if it is unreadable, or is of another kind."""
    record = decode_any(message, framing)
    if not isinstance(record, kind):
        raise InvalidInput("wrong-record", f"expected a {kind.__name__}, got a {type(record).__name__}")
    return record
