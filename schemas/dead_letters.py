"""A refused input: its original bytes, with the cause in Kafka Connect's error headers."""

from collections.abc import Sequence
from typing import NamedTuple

from .record import InvalidInput

Headers = Sequence[tuple[str, bytes]]

_PREFIX = "__connect.errors."
_MAX_MESSAGE = 1_000


class DeadLetter(NamedTuple):
    """An input that was refused: where it was, why it failed, and its key and value.

    It holds raw input, patient ids included.
    """

    topic: str
    partition: int
    source_offset: int
    failed_at: int
    reason: str
    message: str
    key: bytes | None
    value: bytes | None

    def headers(self, stage: str = "sequencer") -> list[tuple[str, bytes]]:
        """The Kafka headers that give its source and cause. `stage` names what refused it."""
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
        """Rebuild a letter from a record of the dead-letter topic. Raises `InvalidInput` without headers."""
        # Ours come after the input's own headers, so they win.
        ours = {name.removeprefix(_PREFIX): text for name, text in headers if name.startswith(_PREFIX)}
        try:
            return cls(
                topic=ours["topic"].decode(),
                partition=int(ours["partition"]),
                source_offset=int(ours["offset"]),
                failed_at=failed_at,
                reason=ours["exception.class.name"].decode(),
                message=ours["exception.message"].decode(),
                key=key,
                value=value,
            )
        except (KeyError, ValueError) as error:
            raise InvalidInput("wrong-record", "a dead letter lacks its error headers") from error
