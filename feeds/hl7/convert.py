"""One HL7 message to events. It reads no clock and keeps no state, so a retry gives the same events."""

from collections.abc import Callable

from ...schemas.record import InvalidInput
from .admissions import read_admission
from .conversion import Conversion
from .doses import read_doses
from .message import Hl7Message
from .observations import read_observations
from .schedule import read_schedule
from .site import Site

MAX_SEGMENTS = 2_000
MAX_FIELD_LENGTH = 2_000
"""Every row reads the fields above it, so without both limits one message could hold up all senders."""
_HEADER_FIELDS = 28
_SEGMENTS_READ = frozenset(
    {"MSH", "EVN", "PID", "PV1", "MRG", "ORC", "OBR", "OBX", "SPM", "SCH", "AIL", "RXA", "RXR"}
)

_READERS: dict[str, Callable[[Conversion], None]] = {
    "ORU": read_observations, "ORF": read_observations, "OUL": read_observations,
    "ADT": read_admission, "SIU": read_schedule, "RAS": read_doses,
}  # fmt: skip
_NOT_USED = {
    "ORU^R40": "an alarm, whose values are not trend samples",
    "ORU^R41": "an alarm's status",
    "ORU^R42": "a pump event, which does not say what dose was given",
    "ORU^R43": "a device's status",
    "ORU^R44": "a device's status",
    "ORU^R45": "a device's location",
    "ORU^W01": "a waveform",
    "NMD": "a heartbeat",
    **dict.fromkeys(("RDE", "RGV", "OMP", "ORM"), "an order, not a dose that was given"),
}
_NOT_USED_ORDERS = {
    "69136": "it links a device to a patient and holds no vitals; samples match by bed and patient",
    "196616": _NOT_USED["ORU^R40"],
}
"""By OBR-4, for messages typed as ordinary results."""


def convert(data: bytes, site: Site, received_at: int, peer: str | None = None) -> Conversion:
    """Turn one message into samples and events, by the settings of the feed that sent it.

    It raises `InvalidInput` only if the bytes are not HL7 at all. Anything else is in the result's `skipped`.
    """
    message = Hl7Message(data, site.default.encoding)
    feed = site.feed(message.header, peer)
    if feed.encoding != site.default.encoding:
        message = Hl7Message(data, feed.encoding)
    conversion = Conversion(message, feed, received_at)
    try:
        if len(message.segments) == 1 and any(message.header.fields[_HEADER_FIELDS + 1 :]):
            raise InvalidInput("one-line", "its segments run on from MSH: were their line ends lost?")
        reader = _reader(message)
        _check_size(message)
        reader(conversion)
        if not (conversion.samples or conversion.events or conversion.skipped):
            raise InvalidInput("not-used", "it holds nothing that a score uses")
    except InvalidInput as why:
        conversion.skip("the message", why)
    return conversion


def _reader(message: Hl7Message) -> Callable[[Conversion], None]:
    """The reader for the message's type. Raises `InvalidInput` for a type that no score uses."""
    kind = message.header.text(9).upper()
    trigger = message.header.text(9, 2).upper()
    if not kind:
        raise InvalidInput("no-type", "MSH-9 does not give the message's type")
    unused = _NOT_USED.get(f"{kind}^{trigger}") or _NOT_USED.get(kind)
    unused = unused or _NOT_USED_ORDERS.get(message.first("OBR").text(4))
    if unused or kind not in _READERS:
        raise InvalidInput("not-used", unused or f"a score uses nothing from {kind[:8]} messages")
    return _READERS[kind]


def _check_size(message: Hl7Message) -> None:
    """Refuse too many segments, or too long a field in one that is read. OBX-5 may be any length."""
    if len(message.segments) > MAX_SEGMENTS:
        raise InvalidInput("too-large", f"it has more than {MAX_SEGMENTS:,} segments")
    for segment in message.segments:
        if segment.name in _SEGMENTS_READ and max(map(len, segment.fields)) > MAX_FIELD_LENGTH:
            for number, text in enumerate(segment.fields):
                if len(text) > MAX_FIELD_LENGTH and (segment.name != "OBX" or number != 5):
                    field = f"{segment.name}-{number}"
                    raise InvalidInput("too-large", f"{field} has more than {MAX_FIELD_LENGTH:,} characters")
