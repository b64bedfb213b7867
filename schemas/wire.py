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

    def header(self, kind: type[Record]) -> bytes: ...

    def split(self, message: bytes) -> tuple[SchemaResolution, bytes]:
        """The message's schema and body. Raises `InvalidInput` if the header is not understood."""

    def knows(self, messages: Iterable[bytes | None]) -> bool:
        """Whether `split` can do these without asking a registry."""

    async def learn(self, messages: Iterable[bytes | None]) -> None:
        """Wait, through any outage, until it knows them."""

    async def ready(self) -> None:
        """Wait, through any outage, until `header` has nothing to ask."""


def _parse(text: str) -> Any:
    # Instants stay integers: building a datetime would cost more than the rest of a sample.
    return fastavro.parse_schema(json.loads(text, object_hook=_without_logical_type))


def _without_logical_type(node: dict[str, Any]) -> Any:
    return node["type"] if "logicalType" in node else node


@cache
def current_schema(kind: type[Record]) -> Any:
    return _parse(current_file(kind).read_text())


def _single_object_header(schema: Any) -> bytes:
    return _marked(to_parsing_canonical_form(schema))


def _apache_python_header(text: str) -> bytes:
    """Against the specification, that library leaves a timestamp as {"type":"long"} in the canonical form."""
    stand_in = json.loads(text, object_hook=lambda node: "int" if "logicalType" in node else node)
    return _marked(to_parsing_canonical_form(stand_in).replace('"int"', '{"type":"long"}'))  # we use no int


def _marked(canonical_form: str) -> bytes:
    return b"\xc3\x01" + bytes.fromhex(fingerprint(canonical_form, "CRC-64-AVRO"))


class SingleObject:
    """C3 01 and the schema's fingerprint. Reads every released version of every contract."""

    def __init__(self) -> None:
        self._headers = {kind: _single_object_header(current_schema(kind)) for kind in CONTRACTS}
        self._readings: dict[bytes, SchemaResolution] = {}
        for kind in CONTRACTS:
            for file in FOLDER.glob(f"{kind.__name__}.v*.avsc"):
                writer = _parse(text := file.read_text())
                reader = None if file == current_file(kind) else current_schema(kind)
                headers = _single_object_header(writer), _apache_python_header(text)
                self._readings |= dict.fromkeys(headers, SchemaResolution(kind, writer, reader))

    def header(self, kind: type[Record]) -> bytes:
        return self._headers[kind]

    def split(self, message: bytes) -> tuple[SchemaResolution, bytes]:
        reading = self._readings.get(message[:10])
        if reading is not None:
            return reading, message[10:]
        if message[:2] == b"\xc3\x01":
            raise UnknownFormat(f"no known schema has the fingerprint {message[2:10].hex()}")
        hint = ": if it has Confluent's framing, name the registry" if message[:1] == b"\0" else ""
        raise InvalidInput(
            "not-avro", f"the message does not start with C3 01, Avro's single-object marker{hint}"
        )

    def knows(self, messages: Iterable[bytes | None]) -> bool:
        return True

    async def learn(self, messages: Iterable[bytes | None]) -> None:
        """Every schema is in the package."""

    async def ready(self) -> None:
        """Every schema is in the package."""


SINGLE_OBJECT = SingleObject()


def encode(record: Record, framing: Framing = SINGLE_OBJECT) -> bytes:
    out = BytesIO()
    out.write(framing.header(type(record)))
    fields = msgspec.to_builtins(record, builtin_types=(bytes,))
    fastavro.schemaless_writer(out, current_schema(type(record)), fields, disable_tuple_notation=True)
    return out.getvalue()


def decode_fields(message: bytes, framing: Framing = SINGLE_OBJECT) -> tuple[type[Record], dict[str, Any]]:
    """The record's kind and its fields, for callers that have no use for the typed record."""
    reading, body = framing.split(message)
    stream = BytesIO(body)
    try:
        fields: Any = fastavro.schemaless_reader(stream, reading.writer, reading.reader)
    except SchemaResolutionError as error:
        raise InvalidInput(
            "bad-schema", f"the writer's schema does not fit ours: {str(error)[:200]}"
        ) from error
    except Exception as error:  # fastavro raises whatever a corrupt body happens to trip
        cause = f"the body is not a valid {reading.kind.__name__} ({type(error).__name__})"
        raise InvalidInput("corrupt", cause) from error
    if stream.tell() != len(body):
        raise InvalidInput("corrupt", f"{len(body) - stream.tell()} bytes follow the {reading.kind.__name__}")
    return reading.kind, reading.convert(fields) if reading.convert else fields


def decode_any(message: bytes, framing: Framing = SINGLE_OBJECT) -> Record:
    kind, fields = decode_fields(message, framing)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput("corrupt", f"the body is not a valid {kind.__name__}: {error}") from error


def decode(message: bytes, kind: type[R], framing: Framing = SINGLE_OBJECT) -> R:
    record = decode_any(message, framing)
    if not isinstance(record, kind):
        raise InvalidInput("wrong-record", f"expected a {kind.__name__}, got a {type(record).__name__}")
    return record
