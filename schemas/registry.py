"""Confluent's framing: a zero byte and the id of a schema in a registry."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from .avsc import current_file
from .record import InvalidInput, Record
from .wire import SINGLE_OBJECT, SchemaResolution
from .writers import resolution_for

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 5
RETRY_S = 1.0
ASK_AGAIN_S = 30.0
"""How long to believe that the registry has no schema with some id."""
MAX_REFERENCES = 32
COMPATIBILITY = "FULL_TRANSITIVE"

_HEADER = 5
_NO_SUBJECT, _NO_VERSION, _NO_SCHEMA = 40401, 40402, 40403


class RegistryAway(InvalidInput):
    """The registry gave no usable answer. `learn` and `ready` wait this out, so it makes no dead letter."""

    def __init__(self, message: str) -> None:
        super().__init__("registry-away", message)


class Registry:
    """It also reads single-object messages, so that a topic's senders can change over one by one."""

    def __init__(
        self,
        client_options: Mapping[str, Any],
        subjects: Mapping[type[Record], Sequence[str]],
        *,
        auto_register: bool = False,
    ) -> None:
        self._client = SchemaRegistryClient({"timeout": TIMEOUT_S, "max.retries": 0, **client_options})
        self.url, self.subjects, self._auto_register = client_options["url"], subjects, auto_register
        self._headers: dict[type[Record], bytes] = {}
        self._readings: dict[bytes, SchemaResolution] = {}
        self._refused: dict[bytes, tuple[float, str, str]] = {}
        """When, the reason and the message."""

    def header(self, kind: type[Record]) -> bytes:
        if kind not in self._headers:
            self.check()
        return self._headers[kind]

    def split(self, message: bytes) -> tuple[SchemaResolution, bytes]:
        header = message[:_HEADER]
        if (reading := self._readings.get(header)) is not None:
            return reading, message[_HEADER:]
        if message[:2] == b"\xc3\x01":
            return SINGLE_OBJECT.split(message)
        if len(header) < _HEADER or header[0]:
            raise InvalidInput(
                "not-avro", "the message starts with neither 00 and a schema id nor C3 01 and a fingerprint"
            )
        if header not in self._refused:
            self._fetch(header)
            return self.split(message)
        raise InvalidInput(*self._refused[header][1:])

    def knows(self, messages: Iterable[bytes | None]) -> bool:
        return not self._unknown(messages)

    async def learn(self, messages: Iterable[bytes | None]) -> None:
        for header in self._unknown(messages):
            await self._retry_while_away(partial(self._fetch, header))

    async def ready(self) -> None:
        if self._headers.keys() != self.subjects.keys():
            await self._retry_while_away(self.check)

    def check(self) -> dict[str, int]:
        """Each subject's id for the schema that periop writes. It blocks."""
        return self._resolve(self._register if self._auto_register else self._look_up)

    def register(self) -> dict[str, int]:
        """Register the schemas, and hold their subjects compatible in both directions with all versions."""
        ids = self._resolve(self._register)
        for subject in ids:
            self._ask(partial(self._client.set_compatibility, subject, COMPATIBILITY))
        return ids

    def _resolve(self, find: Callable[[str, Schema], int]) -> dict[str, int]:
        ids: dict[str, int] = {}
        for kind, subjects in self.subjects.items():
            text = current_file(kind).read_text().strip()  # as Confluent's serializer sends it
            ids |= {subject: find(subject, Schema(text, "AVRO")) for subject in subjects}
            header = self._headers[kind] = b"\0" + ids[subjects[0]].to_bytes(4)
            self._readings[header] = resolution_for(text)
        return ids

    def _look_up(self, subject: str, schema: Schema) -> int:
        try:
            found = self._ask(
                partial(self._client.lookup_schema, subject, schema), _NO_SUBJECT, _NO_VERSION, _NO_SCHEMA
            )
        except SchemaRegistryError:
            raise InvalidInput(
                "bad-setting",
                f"the registry lacks periop's schema for {subject}: run periop registry register",
            ) from None
        return int(found.schema_id or 0)

    def _register(self, subject: str, schema: Schema) -> int:
        register = partial(self._client.register_schema, subject, schema)
        with suppress(SchemaRegistryError):  # of two workers making a subject at once, one may be refused
            return self._ask(register, 409, 422)
        try:
            return self._ask(register, 409, 422)
        except SchemaRegistryError as error:
            why = f"the registry refused periop's schema for {subject}: {error.error_message}"
            raise InvalidInput("bad-setting", why) from None

    def _unknown(self, messages: Iterable[bytes | None]) -> set[bytes]:
        headers = {message[:_HEADER] for message in messages if message} - self._readings.keys()
        since = time.monotonic() - ASK_AGAIN_S
        return {
            h
            for h in headers
            if len(h) == _HEADER and not h[0] and self._refused.get(h, (since,))[0] <= since
        }

    def _fetch(self, header: bytes) -> None:
        schema_id, now_s = int.from_bytes(header), time.monotonic()
        try:
            # Ids are signed, and a registry answers one past its range as it would a wrong address.
            if schema_id >= 2**31:
                raise SchemaRegistryError(404, _NO_SCHEMA, "")
            schema = self._ask(partial(self._client.get_schema, schema_id), _NO_SCHEMA)
            if schema.schema_type not in (None, "AVRO"):
                raise InvalidInput("not-avro", f"schema {schema_id} is {schema.schema_type}, not Avro")
            self._readings[header] = resolution_for(schema.schema_str or "", self._referenced(schema, {}))
        except SchemaRegistryError:
            self._refused[header] = now_s, "unknown-schema", f"the registry has no whole schema {schema_id}"
        except RegistryAway:
            raise
        except InvalidInput as fault:
            self._refused[header] = now_s, fault.reason, fault.message
        if len(self._refused) % 1024 == 1023:  # forged ids must not pile up
            self._refused = {h: why for h, why in list(self._refused.items()) if why[0] > now_s - 3_600}

    def _referenced(self, schema: Schema, seen: dict[tuple[Any, Any], None]) -> list[str]:
        texts = []
        for reference in schema.references or ():
            if (where := (reference.subject, reference.version)) not in seen:
                seen[where] = None
                if len(seen) > MAX_REFERENCES:
                    raise InvalidInput(
                        "bad-schema", f"the writer's schema has over {MAX_REFERENCES} references"
                    )
                ask = partial(self._client.get_version, str(where[0]), where[1] or "latest", deleted=True)
                used = self._ask(ask, _NO_SUBJECT, _NO_VERSION, _NO_SCHEMA).schema
                texts += [*self._referenced(used, seen), used.schema_str or ""]
        return texts

    def _ask(self, question: Callable[[], T], *answers: int) -> T:
        """`answers` are the error codes that say something about the question rather than the registry."""
        try:
            return question()
        except SchemaRegistryError as error:
            if error.error_code in answers or error.http_status_code in answers:
                raise
            hint = ": check its username, password or token" if error.http_status_code in (401, 403) else ""
            raise RegistryAway(
                f"the registry at {self.url} answered {error.http_status_code}{hint}"
            ) from None
        except Exception as error:  # the client lets out its HTTP library's errors, and those of bad JSON
            raise RegistryAway(f"the registry at {self.url} gave no answer: {error or type(error)}") from None

    async def _retry_while_away(self, work: Callable[[], object]) -> None:
        warned = False
        while True:
            try:
                await asyncio.to_thread(work)
                return
            except RegistryAway as away:
                if not warned:
                    log.warning("%s; waiting for it", away)
                warned = True
                await asyncio.sleep(RETRY_S)
