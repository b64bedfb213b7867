"""MLLP's framing, and the acknowledgement that answers a frame. No I/O."""

import re
from enum import Enum
from typing import NamedTuple

from .message import Segment, escape, segment_text
from .times import time_text

START = b"\x0b"
END = b"\x1c\r"
MAX_FRAME_BYTES = 2**20
SOURCE = "mllp"
"""A dead letter's source, in place of a topic."""
TEST_DATA = "skipped: this listener does not take test data"

_MARK = re.compile(rb"[\x0b\x1c]")
_FILLER = b" \t\r\n\x00"


class Frame(NamedTuple):
    """The bytes of one frame without its start and end marks, or bytes that failed to make a frame."""

    data: bytes
    fault: str | None = None
    """A key of `FAULTS`."""


FAULTS = {
    "unframed": "bytes came outside a frame, which must start with 0B",
    "unterminated": "the frame did not end with 1C 0D",
    "too-large": "the frame is over the size limit",
}


class _FramingState(Enum):
    """Where in the byte stream a `Deframer` is."""

    BETWEEN = "between frames"
    INSIDE = "inside a frame"
    TRAILER = "after a frame's 1C"
    DISCARDING = "in the rest of something too large"


class Deframer:
    """Splits one connection's bytes into frames.

    It gives the same frames however the bytes are cut up. After a bad one, the next 0B starts afresh.
    """

    def __init__(self, max_bytes: int = MAX_FRAME_BYTES) -> None:
        self._max_bytes = max_bytes
        self._state = _FramingState.BETWEEN
        self._buffer = bytearray()

    @property
    def in_mid_frame(self) -> bool:
        """Whether it holds bytes that are waiting for the end of a frame."""
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[Frame]:
        """Take in the next bytes, and return the frames that they complete."""
        frames: list[Frame] = []
        position = 0
        while position < len(data):
            if self._state is _FramingState.TRAILER:
                closed = data[position] == END[1]
                frames += self._release(None if closed else "unterminated")
                if closed:
                    position += 1
                continue
            mark = _MARK.search(data, position)
            stop = mark.start() if mark else len(data)
            if self._state is _FramingState.BETWEEN and not self._buffer:
                self._buffer += data[position:stop].lstrip(_FILLER)
            elif self._state is not _FramingState.DISCARDING:
                self._buffer += data[position:stop]
            if len(self._buffer) > self._max_bytes:
                del self._buffer[self._max_bytes :]
                frames += self._release("too-large", _FramingState.DISCARDING)
            if mark and mark[0] == START:
                frames += self.flush()
                self._state = _FramingState.INSIDE
            elif mark and self._state is _FramingState.INSIDE:
                self._state = _FramingState.TRAILER
            elif mark:
                frames += self.flush()
            position = stop + 1
        return frames

    def flush(self) -> list[Frame]:
        """Give up waiting for the rest of a frame, and return any bytes held as a faulty one."""
        return self._release("unframed" if self._state is _FramingState.BETWEEN else "unterminated")

    def _release(self, fault: str | None, then: _FramingState = _FramingState.BETWEEN) -> list[Frame]:
        """Empty the buffer into a frame, if it holds anything, and move to the state `then`."""
        data = bytes(self._buffer)
        self._state = then
        self._buffer.clear()
        return [Frame(data, fault)] if data else []  # some senders keep a link alive with empty frames


def framed(message: bytes) -> bytes:
    """The message between MLLP's start and end marks, ready to send."""
    return START + message + END


class AckCode(Enum):
    """How a message is answered. Each value is MSA-1 in original mode and in enhanced mode, then ERR-3."""

    ACCEPTED = "AA", "CA", ""
    REFUSED = "AE", "CR", "102^Data type error^HL70357"
    """Sending it again will not help."""
    TRY_AGAIN = "AR", "CE", "207^Application internal error^HL70357"


def acknowledgement(header: Segment, verdict: AckCode, text: str, control_id: str, now: int) -> bytes:
    """The framed ACK for the message with this header.

    A sender that asks for an accept acknowledgement in MSH-15 gets enhanced mode's code.
    """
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
    msa = {1: code, 2: echo(10)}
    if text:
        msa[3] = escape(text[:80])
    reply += segment_text("MSA", msa)
    if error:
        reply += segment_text("ERR", {3: error, 4: "E", 8: escape(text[:250])})
    return framed(reply.encode())
