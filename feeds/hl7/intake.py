"""What becomes of a frame: its events reach Kafka, or its bytes do, before the sender is answered."""

import asyncio
import logging
from collections import Counter, OrderedDict
from hashlib import blake2b
from itertools import count
from time import time_ns
from typing import NamedTuple, TypeVar

from ...schemas.dead_letters import DeadLetter
from ...schemas.his import HisEvent
from ...schemas.record import SECOND, InvalidInput
from ...schemas.vitals import VitalsSample
from ...streams import publisher
from ...streams.kafka.cluster import Cluster
from ...streams.kafka.wall_clock import wall_clock
from .conversion import Conversion, Remark
from .convert import convert
from .message import ABSENT, Hl7Message, Segment, split_messages
from .mllp import FAULTS, SOURCE, TEST_DATA, AckCode, Frame, acknowledgement
from .site import Site

log = logging.getLogger(__name__)

K = TypeVar("K")
V = TypeVar("V")

RETRY_WINDOW = 30 * SECOND
"""The same bytes again within this time are a retry, if the message has no time of its own."""
_REMEMBERED = 20_000


class Outbox:
    """A Kafka producer that comes back by itself, and never keeps a sender waiting for long."""

    def __init__(self, cluster: Cluster, timeout_s: float) -> None:
        self.cluster = cluster
        self._timeout_s = timeout_s
        self._publisher: publisher.Publisher | None = None
        self._open = asyncio.Event()
        self._broken = asyncio.Event()
        self._failing = False

    async def keep_open(self) -> None:
        """Hold a producer open until cancelled, and open another whenever it fails."""
        while True:
            try:
                async with publisher.Publisher.open(self.cluster) as self._publisher:
                    self._broken.clear()
                    self._open.set()
                    await self._broken.wait()
            except Exception as error:
                self._report(error)
                await asyncio.sleep(1)

    async def deliver(self, records: list[VitalsSample | HisEvent], letters: list[DeadLetter]) -> bool:
        """Publish the records and dead letters, and say whether Kafka has them all.

        If not, some may still arrive, and their retry is then a repeat.
        """
        topic = self.cluster.topics.dead_letters
        try:
            async with asyncio.timeout(self._timeout_s):
                messages = [publisher.input_message(self.cluster, record) for record in records]
                messages += [
                    publisher.Message(
                        topic=topic, key=letter.key, value=letter.value, headers=letter.headers("hl7")
                    )
                    for letter in letters
                ]
                await self._open.wait()
                assert self._publisher
                await self._publisher.deliver(messages)
        except Exception as error:  # whatever went wrong, the sender must keep the message
            if not isinstance(error, TimeoutError):  # an idempotent producer may not outlive a refusal
                self._open.clear()
                self._broken.set()
            self._report(error)
            return False
        if self._failing:
            self._failing = False
            log.warning("Kafka is back")
        return True

    def _report(self, error: Exception) -> None:
        """Log that Kafka is away, once for each outage."""
        if not self._failing:
            self._failing = True
            log.warning(
                "Kafka is away (%s), so senders are told to retry. Is --broker right, and do the topics "
                "exist (periop topics create)?",
                type(error).__name__,
            )


class _FrameOutcome(NamedTuple):
    """What one frame gave, before Kafka has been asked to take it."""

    header: Segment
    records: list[VitalsSample | HisEvent]
    fault: Remark | None = None
    """Why the frame's bytes are kept."""
    note: str = ""
    """The text for an acknowledgement that has no fault to report."""
    refused: bool = False
    """Nothing in it could be used, so that a fault is answered with a refusal."""


class MessageIntake:
    """Converts frames, delivers what they give, and writes their acknowledgements. Connections share one."""

    def __init__(self, site: Site, outbox: Outbox, *, accept_test_data: bool = False) -> None:
        self._site = site
        self._outbox = outbox
        self._accept_test_data = accept_test_data
        self.counts: Counter[tuple[str, str]] = Counter()
        """By what was counted, and its outcome or reason."""
        self._control_ids = count(time_ns() // 1_000)
        self._delivered_cuffs: OrderedDict[VitalsSample | HisEvent, None] = OrderedDict()
        self._receipts: OrderedDict[int, tuple[int, int]] = OrderedDict()
        """By digest, for frames with no time of their own: when each first came, and its retry deadline."""

    async def answer(self, frames: list[Frame], peer: str) -> bytes:
        """Take one connection's frames in. Returns their acknowledgements, in order."""
        now = wall_clock()
        outcomes = [self._outcome(frame, peer, now) for frame in frames]
        records = [record for outcome in outcomes for record in outcome.records]
        letters = [
            _dead_letter(frame, outcome.fault, peer, now)
            for frame, outcome in zip(frames, outcomes, strict=True)
            if outcome.fault
        ]
        delivered = True
        if records or letters:
            delivered = await self._outbox.deliver(records, letters)
        if delivered:
            for record in records:
                self.counts["events", type(record).__name__] += 1
                if _is_cuff(record):
                    _remember(self._delivered_cuffs, record, None)
        elif self._receipts:
            self._extend_retry_windows(frames, peer)
        return b"".join(self._reply(outcome, delivered, now) for outcome in outcomes)

    def _extend_retry_windows(self, frames: list[Frame], peer: str) -> None:
        """Let each frame that was timed by its receipt keep that time for as long as it keeps coming back."""
        for frame in frames:
            digest = _digest(frame, peer)
            if digest in self._receipts:
                first_at, _ = self._receipts[digest]
                self._receipts[digest] = first_at, wall_clock() + RETRY_WINDOW

    def _reply(self, outcome: _FrameOutcome, delivered: bool, now: int) -> bytes:
        """Count one frame and return its acknowledgement. Stray bytes and a sender's own ACK get none."""
        if not delivered and (outcome.records or outcome.fault):
            verdict = AckCode.TRY_AGAIN
            text = "Kafka did not take the message: send it again"
        elif outcome.fault:
            verdict = AckCode.REFUSED if outcome.refused else AckCode.ACCEPTED
            text = _fault_text(outcome.fault)
        else:
            verdict = AckCode.ACCEPTED
            text = outcome.note
        self.counts["messages", verdict.name.lower()] += 1
        noise = outcome.header is ABSENT and outcome.fault and outcome.fault.reason == "unframed"
        if noise or outcome.header.text(9) == "ACK":  # an answer would be taken for the next message's
            return b""
        return acknowledgement(outcome.header, verdict, text, str(next(self._control_ids)), now)

    def _outcome(self, frame: Frame, peer: str, now: int) -> _FrameOutcome:
        """Convert one frame, and count what it left out. Any error becomes a fault in the outcome."""
        try:
            if frame.fault:
                raise InvalidInput(frame.fault, FAULTS[frame.fault])
            messages = list(split_messages(frame.data))
            if len(messages) > 1:
                raise InvalidInput("batch", f"the frame holds {len(messages)} messages: send one in each")
            conversion = self._convert(messages[0] if messages else b"", _digest(frame, peer), peer, now)
        except Exception as error:
            why = error if isinstance(error, InvalidInput) else _internal_error()
            self.counts["bad_frames", why.reason] += 1
            return _FrameOutcome(
                _header(frame), [], Remark("the frame", why.reason, why.message), refused=True
            )
        header = conversion.message.header
        if conversion.is_test and not self._accept_test_data:
            self.counts["skipped", "test-data"] += 1
            return _FrameOutcome(header, [], note=TEST_DATA)
        self.counts.update(("skipped", remark.reason) for remark in conversion.skipped)
        self.counts.update(("cautions", remark.reason) for remark in conversion.cautions)
        records = conversion.records
        # Monitors send their last cuff reading again with every heart rate, for hours.
        fresh = [record for record in records if not (_is_cuff(record) and record in self._delivered_cuffs)]
        resent = len(records) - len(fresh)
        if resent:
            self.counts["skipped", "cuff-resent"] += resent
        first_fault = next(iter(conversion.faults), None)
        return _FrameOutcome(header, fresh, first_fault, refused=not records)

    def _convert(self, message: bytes, digest: int, peer: str, now: int) -> Conversion:
        """Convert a message. A retry keeps its first time of receipt, so that it gives the same events."""
        first_at, expires_at = self._receipts.get(digest, (now, 0))
        is_retry = now < expires_at
        conversion = convert(message, self._site, first_at if is_retry else now, peer)
        if conversion.timed_by_receipt and not is_retry:
            _remember(self._receipts, digest, (now, now + RETRY_WINDOW))
        return conversion


def _internal_error() -> InvalidInput:
    """Log the exception that is being handled, and return the fault to refuse its message with.

    Left unanswered, the message would be sent for ever, and hold up all that is queued behind it.
    """
    log.exception("a message could not be converted, and is kept as a dead letter")
    return InvalidInput("internal-error", "periop could not convert it: its log has the traceback")


def _is_cuff(record: VitalsSample | HisEvent) -> bool:
    return isinstance(record, VitalsSample) and bool(record.nibp_sys or record.nibp_dia or record.nibp_mean)


def _remember(recent: OrderedDict[K, V], key: K, value: V) -> None:
    """Store an entry as the newest, and forget the oldest if there are too many."""
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _REMEMBERED:
        recent.popitem(last=False)


def _digest(frame: Frame, peer: str) -> int:
    """A 63-bit hash of a frame and its sender. It identifies a retry, and is a dead letter's offset."""
    return int.from_bytes(blake2b(peer.encode() + frame.data, digest_size=8).digest()) >> 1


def _dead_letter(frame: Frame, fault: Remark, peer: str, now: int) -> DeadLetter:
    """The dead letter that keeps a frame's bytes, under its sender's address."""
    return DeadLetter(
        topic=SOURCE,
        partition=0,
        source_offset=_digest(frame, peer),
        failed_at=now,
        reason=fault.reason,
        message=_fault_text(fault),
        key=peer.encode(),
        value=frame.data,
    )


def _fault_text(fault: Remark) -> str:
    return f"{fault.where}: {fault.message}"


def _header(frame: Frame) -> Segment:
    """The MSH of a frame that could not be converted, to address its answer. `ABSENT` if there is none."""
    try:
        return Hl7Message(frame.data[:4096]).header
    except InvalidInput:
        return ABSENT
