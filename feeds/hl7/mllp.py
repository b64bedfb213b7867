"""MLLP's framing, and the acknowledgement that answers a frame. No I/O."""

import re
from enum import Enum
from typing import NamedTuple

from .message import Segment, escape, segment_text
from .times import time_text

START, END = b"\x0b", b"\x1c\r"
MAX_FRAME_BYTES = 2**20
SOURCE = "mllp"
"""A dead letter's source, in place of a topic."""
TEST_DATA = "skipped: this listener does not take test data"

_MARK = re.compile(rb"[\x0b\x1c]")
_FILLER = b" \t\r\n\x00"


class Frame(NamedTuple):
    data: bytes
    fault: str | None = None
    """A key of `FAULTS`."""


FAULTS = {
    "unframed": "bytes came outside a frame, which must start with 0B",
    "unterminated": "the frame did not end with 1C 0D",
    "too-large": "the frame is over the size limit",
}


class _At(Enum):
    BETWEEN = "between frames"
    INSIDE = "inside a frame"
    TRAILER = "after a frame's 1C"
    DISCARDING = "in the rest of something too large"


class Deframer:
    """Gives the same frames however the bytes are cut up. After a bad one, the next 0B starts afresh."""

    def __init__(self, max_bytes: int = MAX_FRAME_BYTES) -> None:
        self._max_bytes, self._at, self._held = max_bytes, _At.BETWEEN, bytearray()

    @property
    def in_mid_frame(self) -> bool:
        return bool(self._held)

    def feed(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        position = 0
        while position < len(data):
            if self._at is _At.TRAILER:
                closed = data[position] == END[1]
                frames += self._release(None if closed else "unterminated")
                position += closed
                continue
            mark = _MARK.search(data, position)
            stop = mark.start() if mark else len(data)
            if self._at is _At.BETWEEN and not self._held:
                self._held += data[position:stop].lstrip(_FILLER)
            elif self._at is not _At.DISCARDING:
                self._held += data[position:stop]
            if len(self._held) > self._max_bytes:
                del self._held[self._max_bytes :]
                frames += self._release("too-large", _At.DISCARDING)
            if mark and mark[0] == START:
                frames += self.flush()
                self._at = _At.INSIDE
            elif mark and self._at is _At.INSIDE:
                self._at = _At.TRAILER
            elif mark:
                frames += self.flush()
            position = stop + 1
        return frames

    def flush(self) -> list[Frame]:
        """Give up waiting for the rest of a frame."""
        return self._release("unframed" if self._at is _At.BETWEEN else "unterminated")

    def _release(self, fault: str | None, then: _At = _At.BETWEEN) -> list[Frame]:
        data, self._at = bytes(self._held), then
        self._held.clear()
        return [Frame(data, fault)] if data else []  # some senders keep a link alive with empty frames


def framed(message: bytes) -> bytes:
    return START + message + END


class AckCode(Enum):
    """MSA-1 in original mode and in enhanced mode, then ERR-3."""

    ACCEPTED = "AA", "CA", ""
    REFUSED = "AE", "CR", "102^Data type error^HL70357"
    """Sending it again will not help."""
    TRY_AGAIN = "AR", "CE", "207^Application internal error^HL70357"


def acknowledgement(header: Segment, verdict: AckCode, text: str, control_id: str, now: int) -> bytes:
    """A sender that asks for an accept acknowledgement in MSH-15 gets enhanced mode's code."""
    original, enhanced, error = verdict.value
    code = enhanced if header.text(15) in ("AL", "SU", "ER") else original

    def echo(field: int) -> str:
        return "".join(filter(str.isprintable, header.raw(field)[:250]))

    fields: dict[int, object] = {
        3: echo(5) or "periop", 4: echo(6), 5: echo(3), 6: echo(4), 7: time_text(now // 1000 * 1000),
        9: f"ACK^{escape(header.text(9, 2)[:8])}^ACK", 10: control_id,
        11: echo(11) or "P", 12: echo(12) or "2.6",
    }  # fmt: skip
    reply = segment_text("MSH", fields)
    reply += segment_text("MSA", {1: code, 2: echo(10)} | ({3: escape(text[:80])} if text else {}))
    if error:
        reply += segment_text("ERR", {3: error, 4: "E", 8: escape(text[:250])})
    return framed(reply.encode())
