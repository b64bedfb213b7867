"""A refused input: its original bytes, with the cause in Kafka Connect's error headers."""

from collections.abc import Sequence
from typing import NamedTuple

from .record import InvalidInput

Headers = Sequence[tuple[str, bytes]]

_PREFIX = "__connect.errors."
_MAX_MESSAGE = 1_000


class DeadLetter(NamedTuple):
    """It holds raw input, patient ids included."""

    topic: str
    partition: int
    source_offset: int
    failed_at: int
    reason: str
    message: str
    key: bytes | None
    value: bytes | None

    def headers(self, stage: str = "sequencer") -> list[tuple[str, bytes]]:
        # The message may quote the input, and PostgreSQL takes no NUL in text.
        message = self.message[:_MAX_MESSAGE].replace("\0", "\\0")
        fields = {
            "topic": self.topic,
            "partition": self.partition,
            "offset": self.source_offset,
            "connector.name": "periop",
            "stage": stage,
            "exception.class.name": self.reason,
            "exception.message": message,
        }
        return [(_PREFIX + name, str(value).encode()) for name, value in fields.items()]

    @classmethod
    def read(cls, key: bytes | None, value: bytes | None, headers: Headers, failed_at: int) -> "DeadLetter":
        # Ours come after the input's own headers, so they win.
        ours = {name.removeprefix(_PREFIX): text for name, text in headers if name.startswith(_PREFIX)}
        try:
            source = ours["topic"].decode(), int(ours["partition"]), int(ours["offset"])
            cause = ours["exception.class.name"].decode(), ours["exception.message"].decode()
        except (KeyError, ValueError) as error:
            raise InvalidInput("wrong-record", "a dead letter lacks its error headers") from error
        return cls(*source, failed_at, *cause, key, value)
