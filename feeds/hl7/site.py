"""The site file: one hospital's codes, places and time zones. examples/site.toml explains each setting."""

from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Any, Literal
from zoneinfo import ZoneInfo

import msgspec
from msgspec import Struct

from ...schemas import his
from ...schemas.record import InvalidInput
from ...schemas.units import plain_name
from .codes import STEPS, Meaning, built_in, meaning_of
from .message import Segment

Network = IPv4Network | IPv6Network

_MAX_REMEMBERED_CODES = 10_000
_SELECTORS = frozenset({"application", "facility", "address"})


class LocalCode(Struct, forbid_unknown_fields=True):
    """What one of the site's own observation codes means, and the unit for a row that names none."""

    means: str
    unit: str = ""


class ProcedureTraits(Struct, forbid_unknown_fields=True):
    """What the site file knows of a procedure code. It is added to each booking with that code."""

    classes: tuple[str, ...] = ()
    magnitude: Literal["minor", "intermediate", "major", "complex"] | None = None
    approach: str | None = None


class Feed(Struct, dict=True, forbid_unknown_fields=True):
    """How to read one sender's messages."""

    application: str = ""
    facility: str = ""
    address: str = ""
    timezone: str = ""
    encoding: str = "utf-8"
    patient_authority: str = ""
    case_id: Literal["SCH-1", "SCH-2", "SCH-5"] | None = None
    location: str = ""
    theatre_from_pv1: bool = False
    accept_status_x: bool = False
    prefer: tuple[str, ...] = ()
    codes: dict[str, str | LocalCode] = {}
    units: dict[str, str] = {}
    locations: dict[str, str] = {}
    devices: dict[str, str] = {}
    milestones: dict[str, str] = {}
    drugs: dict[str, str] = {}
    procedures: dict[str, ProcedureTraits] = {}

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"{self.encoding!r} is not an encoding, such as utf-8 or cp1252") from None
        if self.location and not (self.application or self.facility or self.address):
            raise ValueError("location belongs in a [[feed]] that carries one bed")
        # Work these out now, so that a mistake in the site file is found when it is read.
        _ = self.zone, self.network, self.steps, self._local_meanings
        for drug in self.drugs.values():
            if ":" in drug and meaning_of(drug).kind != "fluid":
                raise ValueError(f"the drug {drug!r} must be a generic name or fluid:KIND")

    @cached_property
    def zone(self) -> ZoneInfo | None:
        """The zone for times that have no offset, if the site names one."""
        try:
            return ZoneInfo(self.timezone) if self.timezone else None
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{self.timezone!r} is not an IANA time zone, such as Europe/London") from None

    @cached_property
    def network(self) -> Network | None:
        """The addresses that this sender connects from, if the site names them."""
        return ip_network(self.address, strict=False) if self.address else None

    @cached_property
    def steps(self) -> dict[str, his.Step | None]:
        """The milestone for each tracking event, by plain name. None for one that the site ignores."""
        choices = {step.lower(): step for step in STEPS.values()} | {"ignore": None}
        unknown = {plain_name(step) for step in self.milestones.values()} - choices.keys()
        if unknown:
            raise ValueError(f"the milestone {min(unknown)!r} is none of {', '.join(choices)}")
        local = {plain_name(name): choices[plain_name(step)] for name, step in self.milestones.items()}
        return STEPS | local

    @cached_property
    def _local_meanings(self) -> dict[str, Meaning]:
        return {
            code: meaning_of(entry) if isinstance(entry, str) else meaning_of(entry.means, entry.unit)
            for code, entry in self.codes.items()
        }

    @cached_property
    def _meaning_cache(self) -> dict[tuple[str, bool], Meaning | None]:
        return {}

    def meaning(self, row: Segment, *, mindray: bool) -> Meaning | None:
        """What a row's code (OBX-3) means, or None if it is not known.

        The site's word comes first, then the row's main code, then its alternate.
        """
        key = row.raw(3), mindray
        if key not in self._meaning_cache:
            if len(self._meaning_cache) >= _MAX_REMEMBERED_CODES or len(key[0]) > 1_000:
                self._meaning_cache.clear()
            main = row.text(3, 1), row.text(3, 3)
            alternate = row.text(3, 4), row.text(3, 6)
            local = self._local_meanings
            found = [local.get(f"{code}^{system}") or local.get(code) for code, system in (main, alternate)]
            found += [built_in(code, system, mindray=mindray) for code, system in (main, alternate)]
            self._meaning_cache[key] = next(filter(None, found), None)
        return self._meaning_cache[key]

    def place(self, segment: Segment, field: int) -> str | None:
        """A location field as `ward^room^bed`, or the site's name for that."""
        *parts, facility = (part.rstrip("&") for part in segment.repeats(field, 4)[0])
        place = "^".join(parts).rstrip("^")
        return self.locations.get("^".join([*parts, facility])) or self.locations.get(place) or place or None

    def sends(self, header: Segment, peer: str | None) -> bool:
        """Whether a message with this header, from the address `peer`, is this feed's."""
        return (
            self.application in ("", header.text(3), header.text(3, 2))
            and self.facility in ("", header.text(4), header.text(4, 2))
            and (self.network is None or (peer is not None and ip_address(peer) in self.network))
        )


class Site:
    """One hospital's settings, as a `Feed` for each of its senders.

    A site file's top level applies to every sender, and each [[feed]] adds to it or overrides it.
    """

    def __init__(self, table: dict[str, Any] | None = None, timezone: str | None = None) -> None:
        """Check and take in a parsed site file. `timezone` is for feeds that do not name their own."""
        shared = dict(table or {})
        if timezone:
            shared["timezone"] = timezone
        try:
            own = msgspec.convert(shared.pop("feed", []), list[dict[str, Any]])
            if _SELECTORS & shared.keys() or not all(_SELECTORS & feed.keys() for feed in own):
                raise ValueError("each [[feed]], and nothing else, needs an application, facility or address")
            self.default = msgspec.convert(shared, Feed)
            self.feeds = [msgspec.convert(_overlaid(shared, feed), Feed) for feed in own]
        except (ValueError, msgspec.ValidationError) as error:
            raise InvalidInput("bad-setting", f"in the site's settings: {error}") from None

    def feed(self, header: Segment, peer: str | None = None) -> Feed:
        """The first [[feed]] that fits this message, or else the top level of the site file."""
        return next((feed for feed in self.feeds if feed.sends(header, peer)), self.default)


def _overlaid(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A feed's own settings laid over the shared ones. A table that both have is merged key by key."""
    settings = shared | own
    for name, value in own.items():
        if isinstance(value, dict) and isinstance(shared.get(name), dict):
            settings[name] = shared[name] | value
    return settings
