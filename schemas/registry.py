"""Confluent's framing: a zero byte and the id of a schema in a registry."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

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

_HEADER_BYTES = 5

# The registry's error codes for what it does not have.
_NO_SUBJECT = 40401
_NO_VERSION = 40402
_NO_SCHEMA = 40403
_NOT_FOUND = (_NO_SUBJECT, _NO_VERSION, _NO_SCHEMA)


class RegistryUnavailable(InvalidInput):
    """The registry gave no usable answer. `learn` and `ready` wait this out, so it makes no dead letter."""

    def __init__(self, message: str) -> None:
        super().__init__("registry-away", message)


class _RefusedSchema(NamedTuple):
    """Why messages with some schema id cannot be read, and when the registry was last asked about it."""

    asked_at_s: float
    reason: str
    message: str


class Registry:
    """The `wire.Framing` that names each schema by its id in a Confluent Schema Registry.

    It also reads single-object messages, so that a topic's senders can change over one by one.
    """

    def __init__(
        self,
        client_options: Mapping[str, Any],
        subjects: Mapping[type[Record], Sequence[str]],
        *,
        auto_register: bool = False,
    ) -> None:
        self._client = SchemaRegistryClient({"timeout": TIMEOUT_S, "max.retries": 0, **client_options})
        self.url = client_options["url"]
        self.subjects = subjects
        self._auto_register = auto_register
        self._headers: dict[type[Record], bytes] = {}
        self._resolutions: dict[bytes, SchemaResolution] = {}
        self._refused: dict[bytes, _RefusedSchema] = {}

    def header(self, kind: type[Record]) -> bytes:
        """The bytes to put before a record of this kind. Before `ready`, it may block on the registry."""
        if kind not in self._headers:
            self.check()
        return self._headers[kind]

    def split(self, message: bytes) -> tuple[SchemaResolution, bytes]:
        """The message's schema and body. It blocks on the registry for an id that it has not met."""
        header = message[:_HEADER_BYTES]
        resolution = self._resolutions.get(header)
        if resolution is not None:
            return resolution, message[_HEADER_BYTES:]
        if message[:2] == b"\xc3\x01":
            return SINGLE_OBJECT.split(message)
        if len(header) < _HEADER_BYTES or header[0]:
            raise InvalidInput(
                "not-avro", "the message starts with neither 00 and a schema id nor C3 01 and a fingerprint"
            )
        if header not in self._refused:
            self._fetch(header)
            return self.split(message)
        refused = self._refused[header]
        raise InvalidInput(refused.reason, refused.message)

    def knows(self, messages: Iterable[bytes | None]) -> bool:
        """Whether the registry has nothing to be asked about these messages."""
        return not self._unknown(messages)

    async def learn(self, messages: Iterable[bytes | None]) -> None:
        """Fetch the schemas that these messages name, waiting through any outage."""
        for header in self._unknown(messages):
            await self._retry_while_away(partial(self._fetch, header))

    async def ready(self) -> None:
        """Find the ids of the schemas that periop writes, waiting through any outage."""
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
        """Get each subject's id from `find`, and remember each kind's header: that of its first subject."""
        ids: dict[str, int] = {}
        for kind, subjects in self.subjects.items():
            text = current_file(kind).read_text().strip()  # as Confluent's serializer sends it
            ids |= {subject: find(subject, Schema(text, "AVRO")) for subject in subjects}
            header = b"\0" + ids[subjects[0]].to_bytes(4)
            self._headers[kind] = header
            self._resolutions[header] = resolution_for(text)
        return ids

    def _look_up(self, subject: str, schema: Schema) -> int:
        """The id of a schema that must already be registered under the subject."""
        try:
            found = self._ask(partial(self._client.lookup_schema, subject, schema), *_NOT_FOUND)
        except SchemaRegistryError:
            raise InvalidInput(
                "bad-setting",
                f"the registry lacks periop's schema for {subject}: run periop registry register",
            ) from None
        return int(found.schema_id or 0)

    def _register(self, subject: str, schema: Schema) -> int:
        """The id of the schema under the subject, registering it if it is new."""
        register = partial(self._client.register_schema, subject, schema)
        with suppress(SchemaRegistryError):  # of two workers making a subject at once, one may be refused
            return self._ask(register, 409, 422)
        try:
            return self._ask(register, 409, 422)
        except SchemaRegistryError as error:
            why = f"the registry refused periop's schema for {subject}: {error.error_message}"
            raise InvalidInput("bad-setting", why) from None

    def _unknown(self, messages: Iterable[bytes | None]) -> set[bytes]:
        """The headers to ask about: those with a new schema id, or with one refused `ASK_AGAIN_S` ago."""
        headers = {message[:_HEADER_BYTES] for message in messages if message} - self._resolutions.keys()
        stale_at_s = time.monotonic() - ASK_AGAIN_S
        unknown = set()
        for header in headers:
            if len(header) < _HEADER_BYTES or header[0]:
                continue
            refused = self._refused.get(header)
            if refused is None or refused.asked_at_s <= stale_at_s:
                unknown.add(header)
        return unknown

    def _fetch(self, header: bytes) -> None:
        """Ask for the schema that a header names, and remember how to read it or why it is refused."""
        schema_id = int.from_bytes(header)
        now_s = time.monotonic()
        try:
            self._resolutions[header] = self._resolution_of(schema_id)
        except SchemaRegistryError:
            why = f"the registry has no whole schema {schema_id}"
            self._refused[header] = _RefusedSchema(now_s, "unknown-schema", why)
        except RegistryUnavailable:
            raise
        except InvalidInput as fault:
            self._refused[header] = _RefusedSchema(now_s, fault.reason, fault.message)
        if len(self._refused) % 1024 == 1023:  # forged ids must not pile up
            self._forget_refusals(until_s=now_s - 3_600)

    def _resolution_of(self, schema_id: int) -> SchemaResolution:
        """How to read the schema with this id. Raises `SchemaRegistryError` if any part of it is missing."""
        # Ids are signed, and a registry answers one past its range as it would a wrong address.
        if schema_id >= 2**31:
            raise SchemaRegistryError(404, _NO_SCHEMA, "")
        schema = self._ask(partial(self._client.get_schema, schema_id), _NO_SCHEMA)
        if schema.schema_type not in (None, "AVRO"):
            raise InvalidInput("not-avro", f"schema {schema_id} is {schema.schema_type}, not Avro")
        return resolution_for(schema.schema_str or "", self._referenced(schema, set()))

    def _forget_refusals(self, until_s: float) -> None:
        refusals = list(self._refused.items())  # a copy, since another thread may add one
        self._refused = {header: refused for header, refused in refusals if refused.asked_at_s > until_s}

    def _referenced(self, schema: Schema, seen: set[tuple[Any, Any]]) -> list[str]:
        """The text of every schema that this one refers to, each after those that it refers to itself.

        `seen` gathers the subjects and versions already fetched.
        """
        texts = []
        for reference in schema.references or ():
            subject_version = (reference.subject, reference.version)
            if subject_version in seen:
                continue
            seen.add(subject_version)
            if len(seen) > MAX_REFERENCES:
                raise InvalidInput("bad-schema", f"the writer's schema has over {MAX_REFERENCES} references")
            subject = str(reference.subject)
            request = partial(self._client.get_version, subject, reference.version or "latest", deleted=True)
            referenced = self._ask(request, *_NOT_FOUND).schema
            texts += self._referenced(referenced, seen)
            texts.append(referenced.schema_str or "")
        return texts

    def _ask(self, request: Callable[[], T], *expected_codes: int) -> T:
        """Make one request of the registry, and raise `RegistryUnavailable` if it fails.

        An error with one of the `expected_codes` says something about the request rather than the registry,
        and is raised as it is.
        """
        try:
            return request()
        except SchemaRegistryError as error:
            if error.error_code in expected_codes or error.http_status_code in expected_codes:
                raise
            hint = ": check its username, password or token" if error.http_status_code in (401, 403) else ""
            raise RegistryUnavailable(
                f"the registry at {self.url} answered {error.http_status_code}{hint}"
            ) from None
        except Exception as error:  # the client lets out its HTTP library's errors, and those of bad JSON
            cause = str(error) or type(error).__name__
            raise RegistryUnavailable(f"the registry at {self.url} gave no answer: {cause}") from None

    async def _retry_while_away(self, work: Callable[[], object]) -> None:
        """Run blocking work in a thread until the registry answers, and warn only once."""
        warned = False
        while True:
            try:
                await asyncio.to_thread(work)
                return
            except RegistryUnavailable as away:
                if not warned:
                    log.warning("%s; waiting for it", away)
                warned = True
                await asyncio.sleep(RETRY_S)
