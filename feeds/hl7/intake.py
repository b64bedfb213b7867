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
        self.cluster, self._timeout_s = cluster, timeout_s
        self._publisher: publisher.Publisher | None = None
        self._open, self._broken = asyncio.Event(), asyncio.Event()
        self._failing = False

    async def keep_open(self) -> None:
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
        """Whether Kafka has them all. If not, some may still arrive, and their retry is then a repeat."""
        topic = self.cluster.topics.dead_letters
        try:
            async with asyncio.timeout(self._timeout_s):
                messages = [publisher.input_message(self.cluster, record) for record in records]
                messages += [
                    publisher.Message(topic, x.key, x.value, None, x.headers("hl7")) for x in letters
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
        if not self._failing:
            self._failing = True
            log.warning(
                "Kafka is away (%s), so senders are told to retry. Is --broker right, and do the topics "
                "exist (periop topics create)?",
                type(error).__name__,
            )


class _Handled(NamedTuple):
    header: Segment
    records: list[VitalsSample | HisEvent]
    fault: Remark | None = None
    """Why the frame's bytes are kept."""
    note: str = ""
    refused: bool = False


class MessageIntake:
    def __init__(self, site: Site, outbox: Outbox, *, accept_test_data: bool = False) -> None:
        self._site, self._outbox, self._accept_test_data = site, outbox, accept_test_data
        self.counts: Counter[tuple[str, str]] = Counter()
        """By what was counted, and its outcome or reason."""
        self._control_ids = count(time_ns() // 1_000)
        self._cuffs: OrderedDict[VitalsSample | HisEvent, None] = OrderedDict()
        self._receipts: OrderedDict[int, tuple[int, int]] = OrderedDict()

    async def answer(self, frames: list[Frame], peer: str) -> bytes:
        """Take one connection's frames in. Returns their acknowledgements, in order."""
        now = wall_clock()
        outcomes = [self._outcome(frame, peer, now) for frame in frames]
        records = [record for outcome in outcomes for record in outcome.records]
        letters = [
            DeadLetter(
                SOURCE, 0, _digest(frame, peer), now, *_cause(outcome.fault), peer.encode(), frame.data
            )
            for frame, outcome in zip(frames, outcomes, strict=True)
            if outcome.fault
        ]
        delivered = not (records or letters) or await self._outbox.deliver(records, letters)
        if delivered:
            for record in records:
                self.counts["events", type(record).__name__] += 1
                if _is_cuff(record):
                    _remember(self._cuffs, record, None)
        elif self._receipts:
            for key in (_digest(frame, peer) for frame in frames):
                if key in self._receipts:  # it keeps its first time for as long as it keeps coming back
                    self._receipts[key] = self._receipts[key][0], wall_clock() + RETRY_WINDOW
        return b"".join(self._reply(outcome, delivered, now) for outcome in outcomes)

    def _reply(self, outcome: _Handled, delivered: bool, now: int) -> bytes:
        verdict, text = AckCode.ACCEPTED, outcome.note
        if not delivered and (outcome.records or outcome.fault):
            verdict, text = AckCode.TRY_AGAIN, "Kafka did not take the message: send it again"
        elif outcome.fault:
            verdict, text = AckCode.REFUSED if outcome.refused else verdict, _cause(outcome.fault)[1]
        self.counts["messages", verdict.name.lower()] += 1
        noise = outcome.header is ABSENT and outcome.fault and outcome.fault.reason == "unframed"
        if noise or outcome.header.text(9) == "ACK":  # an answer would be taken for the next message's
            return b""
        return acknowledgement(outcome.header, verdict, text, str(next(self._control_ids)), now)

    def _outcome(self, frame: Frame, peer: str, now: int) -> _Handled:
        try:
            if frame.fault:
                raise InvalidInput(frame.fault, FAULTS[frame.fault])
            if len(messages := list(split_messages(frame.data))) > 1:
                raise InvalidInput("batch", f"the frame holds {len(messages)} messages: send one in each")
            conversion = self._convert(messages[0] if messages else b"", _digest(frame, peer), peer, now)
        except Exception as error:
            why = error if isinstance(error, InvalidInput) else _our_fault()
            self.counts["bad_frames", why.reason] += 1
            return _Handled(_header(frame), [], Remark("the frame", why.reason, why.message), refused=True)
        header = conversion.message.header
        if conversion.is_test and not self._accept_test_data:
            self.counts["skipped", "test-data"] += 1
            return _Handled(header, [], note=TEST_DATA)
        self.counts.update(("skipped", remark.reason) for remark in conversion.skipped)
        self.counts.update(("cautions", remark.reason) for remark in conversion.cautions)
        records = conversion.records
        # Monitors send their last cuff reading again with every heart rate, for hours.
        fresh = [record for record in records if not (_is_cuff(record) and record in self._cuffs)]
        if resent := len(records) - len(fresh):
            self.counts["skipped", "cuff-resent"] += resent
        return _Handled(header, fresh, next(iter(conversion.faults), None), refused=not records)

    def _convert(self, message: bytes, key: int, peer: str, now: int) -> Conversion:
        first, expires = self._receipts.get(key, (now, 0))
        retry = now < expires
        conversion = convert(message, self._site, first if retry else now, peer)
        if conversion.timed_by_receipt and not retry:
            _remember(self._receipts, key, (now, now + RETRY_WINDOW))
        return conversion


def _our_fault() -> InvalidInput:
    """Left unanswered, the message would be sent for ever, and hold up all that is queued behind it."""
    log.exception("a message could not be converted, and is kept as a dead letter")
    return InvalidInput("internal-error", "periop could not convert it: its log has the traceback")


def _is_cuff(record: VitalsSample | HisEvent) -> bool:
    return isinstance(record, VitalsSample) and bool(record.nibp_sys or record.nibp_dia or record.nibp_mean)


def _remember(recent: OrderedDict[K, V], key: K, value: V) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _REMEMBERED:
        recent.popitem(last=False)


def _digest(frame: Frame, peer: str) -> int:
    return int.from_bytes(blake2b(peer.encode() + frame.data, digest_size=8).digest()) >> 1


def _cause(fault: Remark) -> tuple[str, str]:
    return fault.reason, f"{fault.where}: {fault.message}"


def _header(frame: Frame) -> Segment:
    try:
        return Hl7Message(frame.data[:4096]).header
    except InvalidInput:
        return ABSENT
