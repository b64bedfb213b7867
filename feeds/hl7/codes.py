"""What an observation's code means, and the codes that need no site file."""

import re
from typing import NamedTuple

from ...schemas import his
from ...schemas.record import InvalidInput
from ...schemas.units import CHANNEL_LIMITS, plain_name

OWN_SYSTEM = "99PERIOP"
"""In this coding system a code is a meaning, such as `lab:lactate`."""


class Meaning(NamedTuple):
    """What an observation is to periop: a kind such as `channel` or `lab`, and for some kinds a name."""

    kind: str
    name: str = ""
    unit: str = ""
    """Applies to a row that names none."""
    rank: int = 0
    """Of two rows for one channel and time, the lower rank is used."""


BOOKING_FIELDS = tuple(
    name for name in his.Booking.__struct_fields__ if name not in ("location", "scheduled_at")
)
_NAMES: dict[str, tuple[str, ...] | None] = {
    "channel": None, "lab": None, "has": None, "measure": None, "grade": None, "booking": BOOKING_FIELDS,
    "fluid": tuple(kind.lower() for kind in his.FluidKind if kind is not his.FluidKind.UNKNOWN),
}  # fmt: skip
"""The kinds that take a name after a colon. None allows any."""
_PLAIN = (
    "nibp", "art", "height", "weight", "age", "asa", "urgency", "pain", "icu_hours", "follow_up", "ignore",
)  # fmt: skip
_CHANNELS = tuple(name for name in CHANNEL_LIMITS if name != "weight_kg")


def meaning_of(text: str, unit: str = "") -> Meaning:
    """Read a meaning as a site file writes it, such as `spo2`, `asa` or `lab:lactate`."""
    kind, _, name = map(plain_name, text.partition(":"))
    if not name and kind in _CHANNELS:
        return Meaning("channel", kind, unit)
    if kind in _NAMES:
        allowed = _NAMES[kind]
        known = name in allowed if allowed else name != ""
    else:
        known = kind in _PLAIN and not name
    if known:
        return Meaning(kind, name, unit)
    named = (f"{kind}:{'|'.join(names or ['NAME'])}" for kind, names in _NAMES.items())
    raise InvalidInput("bad-meaning", f"{text!r} is none of {', '.join([*_CHANNELS, *_PLAIN, *named])}")


def _table(rows: dict[str, str], rank: int = 0) -> dict[str, Meaning]:
    """The meaning of each code, from rows of the form `{"meaning unit": "code code"}`."""
    return {
        code: meaning_of(*meaning.split())._replace(rank=rank)
        for meaning, codes in rows.items()
        for code in codes.split()
    }


# The ranks of a pulse from an arterial line and from a cuff. The oximeter's comes before both.
LINE_PULSE = 1
CUFF_PULSE = 2

MDC = _table({
    "nibp_sys": "150021 150301", "nibp_dia": "150022 150302", "nibp_mean": "150023 150303",
    "art_sys": "150033 150037", "art_dia": "150034 150038", "art_mean": "150035 150039",
    "heart_rate": "147842", "pulse": "149530", "spo2": "150456", "resp_rate": "151562 151578 151570",
    "temperature": "150344 150364", "etco2": "151708 151928", "height": "188740", "weight": "188736",
}) | _table({"pulse": "149522"}, LINE_PULSE) | _table({"pulse": "149546"}, CUFF_PULSE)  # fmt: skip

_PHILIPS = _table({"pulse": "0002-4822", "spo2": "0002-f09c"})
_PHILIPS |= _table({"pulse": "0002-480a"}, LINE_PULSE) | _table({"pulse": "0002-f0e5"}, CUFF_PULSE)

MINDRAY = _table({
    "nibp_sys": "170", "nibp_dia": "171", "nibp_mean": "172",
    "art_sys": "500", "art_dia": "502", "art_mean": "501",
    "heart_rate": "101", "pulse": "161", "spo2": "160", "resp_rate": "151", "temperature": "200",
    "height cm": "52", "weight kg": "51",
})  # fmt: skip

_DRAEGER = _table({
    "nibp_sys": "nbp_s", "nibp_dia": "nbp_d", "nibp_mean": "nbp_m",
    "art_sys": "art_s", "art_dia": "art_d", "art_mean": "art_m",
    "heart_rate": "hr", "pulse": "pls", "spo2": "spo2", "etco2": "etco2",
})  # fmt: skip

LOINC = _table({
    "nibp_sys": "76534-7 8508-4", "nibp_dia": "76535-4 8496-2", "nibp_mean": "76536-2 8502-7",
    "art_sys": "76215-3", "art_dia": "76213-8", "art_mean": "76214-6",
    "heart_rate": "8867-4", "pulse": "8889-8", "spo2": "59408-5 2708-6 2710-2",
    "resp_rate": "9279-1", "temperature": "8310-5",
    "height": "8302-2", "weight": "29463-7 3141-9", "age": "30525-0", "asa": "97816-3", "pain": "72514-3",
    "lab:albumin": "1751-7", "lab:alp": "6768-6", "lab:alt": "1742-6", "lab:ast": "1920-8",
    "lab:aptt": "14979-9 3173-2", "lab:inr": "6301-6 34714-6", "lab:bilirubin": "1975-2 14631-6",
    "lab:bun": "3094-0 6299-2 14937-7", "lab:urea": "3091-6 22664-7",
    "lab:creatinine": "2160-0 38483-4 14682-9 59826-8", "lab:egfr": "33914-3 62238-1 98979-8",
    "lab:sodium": "2951-2 2947-0", "lab:potassium": "2823-3 6298-4", "lab:magnesium": "19123-9 2601-3",
    "lab:glucose": "2345-7 2339-0 14749-6 15074-8 1554-5 1558-6", "lab:cholesterol": "2093-3 14647-2",
    "lab:haemoglobin": "718-7 59260-0 20509-6", "lab:haematocrit": "4544-3 20570-8",
    "lab:rdw": "788-0 30385-9",
    # The last code of each names a morphology finding, but some laboratories send the count under it.
    "lab:wbc": "6690-2 26464-8 11156-7", "lab:platelets": "777-3 26515-7 11125-2",
    "lab:base_excess": "1925-7 11555-0", "lab:base_deficit": "1922-4", "lab:bicarbonate": "1960-4 1963-8",
    "lab:pco2": "2019-8 11557-6", "lab:po2": "2703-7 11556-8", "lab:ph": "2744-1 11558-4",
    "lab:lactate": "2524-7 32693-4 2518-9", "lab:troponin_i": "10839-9", "lab:troponin_t": "6598-7",
}) | _table({"pulse": "60978-4"}, LINE_PULSE) | _table({"pulse": "76477-9"}, CUFF_PULSE)  # fmt: skip

CUFF_OR_LINE = frozenset({"8480-6", "8462-4", "8478-0", "85354-9", "55284-4"})
"""LOINC pressures that do not say how they were taken. Senders use them for either."""

_MDIL = re.compile(r"([0-9a-f]{4})-([0-9a-f]{4})")


def as_mdc(code: str) -> str:
    """The MDC code for a Philips MDIL id, which is a partition and term in hex. Any other code is kept."""
    match = _MDIL.fullmatch(code.lower())
    return str(int(match[1] + match[2], 16)) if match else code


def built_in(code: str, system: str, *, mindray: bool) -> Meaning | None:
    """What a code means without a site file, or None if periop does not know it.

    Mindray's ids are small numbers in no coding system, so they count only in a Mindray message.
    """
    system = system.upper()
    if system == OWN_SYSTEM:
        return meaning_of(code)
    if system == "LOCAL":
        return _DRAEGER.get(plain_name(code))
    if system == "99MNDRY":
        return MDC["149522"] if code == "364" else None
    if system == "L" or system.startswith("99"):
        return None
    if code in MINDRAY:
        return MINDRAY[code] if system == "MHC" or (mindray and not system) else None
    if system in ("", "MDC", "MDIL"):
        meaning = _PHILIPS.get(code.lower()) or MDC.get(as_mdc(code))
        if meaning:
            return meaning
    return LOINC.get(code)


STEPS = {
    plain_name(name): step
    for step, names in {
        his.Step.IN_ROOM: "patient in room, in or, in theatre, wheels in",
        his.Step.INDUCTION: "anesthesia induction, anaesthesia induction",
        his.Step.INCISION: "procedure start, surgery start, incision start, knife to skin",
        his.Step.CLOSURE: "incision close, procedure finish, procedure end, surgery end",
        his.Step.AWAKE: "extubation",
        his.Step.OUT_OF_ROOM: "out room, patient out of room, out of or, out of theatre, wheels out",
        his.Step.IN_RECOVERY: "in pacu, pacu in",
        his.Step.OUT_OF_RECOVERY: "out of pacu, pacu out",
    }.items()
    for name in [step, *names.split(",")]
}
"""The milestone for each tracking event that needs no site file, by plain name."""
