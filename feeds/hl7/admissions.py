"""ADT: who the patient is, and merges, discharges and deaths."""

from datetime import date

from ...schemas import his
from ...schemas.record import DAY, InvalidInput, as_datetime
from .conversion import Conversion
from .message import ABSENT, Segment
from .observations import read_rows
from .rows import ObxSubject
from .times import as_written

_MERGES = frozenset({"A18", "A30", "A34", "A36", "A39", "A40", "A47"})
_DISCHARGE = "A03"
_CANCEL_DISCHARGE = "A13"
_EXPIRED = frozenset({"20", "40", "41", "42"})  # PV1-36
_SEXES = {
    "F": his.Sex.FEMALE, "FEMALE": his.Sex.FEMALE, "M": his.Sex.MALE, "MALE": his.Sex.MALE,
    "O": his.Sex.OTHER, "A": his.Sex.OTHER, "X": his.Sex.OTHER,
}  # fmt: skip
_NO_BIRTH_DATE = date(1901, 1, 1)
"""Systems write a day up to this one when they do not know."""


def read_admission(conversion: Conversion) -> None:
    """Read an ADT message. A fault in one patient is noted, and the others are still read."""
    message = conversion.message
    event = message.first("EVN")
    trigger = message.header.text(9, 2) or event.text(1)
    time = event.text(6) or event.text(2)
    at = conversion.time(time, date_will_do=True) if time else conversion.send_time()
    for segments in _by_patient(message.segments):
        first_by_name = {segment.name: segment for segment in reversed(segments)}
        patient = first_by_name["PID"]
        visit = first_by_name.get("PV1", ABSENT)
        try:
            subject = ObxSubject(conversion.patient(patient), default_at=at)
            read_demographics(conversion, patient, subject, at)
            read_rows(conversion, [segment for segment in segments if segment.name == "OBX"], subject, visit)
            if trigger in _MERGES:
                _merge(conversion, first_by_name.get("MRG", ABSENT), subject.patient_id, at)
            _end_of_stay(conversion, trigger, patient, visit, at)
        except InvalidInput as why:
            conversion.skip("PID", why)


def _by_patient(segments: list[Segment]) -> list[list[Segment]]:
    """Each PID, with the segments between it and the next."""
    patients: list[list[Segment]] = []
    for segment in segments:
        if segment.name == "PID":
            patients.append([])
        if patients:
            patients[-1].append(segment)
    return patients


def read_demographics(conversion: Conversion, patient: Segment, subject: ObxSubject, at: int) -> None:
    """Add the patient's sex, and their age at `at`. The birth date itself goes no further."""
    age = None
    born = patient.text(7)
    if born:
        try:
            age = _age(born, as_datetime(at).date())
        except InvalidInput as why:
            conversion.caution("PID-7", why.reason, why.message)
    facts = his.PatientFacts(age, _SEXES.get(patient.text(8).upper(), his.Sex.UNKNOWN))
    if facts != his.PatientFacts():
        # A message must not replace one that said more, or one that an earlier stay's operation rests on.
        day = None if subject.operation_id else at // DAY
        key = "patient", day, facts.age_years is None, facts.sex is his.Sex.UNKNOWN
        conversion.add(facts, key, at, subject.patient_id, subject.operation_id)


def _age(born: str, today: date) -> float:
    """The age in completed years, or for an infant in twelfths of a year."""
    birth = as_written(born)[0].date()
    months = (today.year - birth.year) * 12 + today.month - birth.month
    if today.day < birth.day:
        months -= 1
    if birth <= _NO_BIRTH_DATE or not -1 <= months <= 125 * 12:
        raise InvalidInput("no-age", "the birth date is a placeholder or impossible, so there is no age")
    return float(months // 12) if months >= 12 else round(max(months, 0) / 12, 2)


def _merge(conversion: Conversion, merge: Segment, patient_id: str | None, at: int) -> None:
    """Add the merge of the MRG segment's former id into `patient_id`, unless they are the same."""
    former = conversion.patient(merge, 1) or conversion.patient(merge, 4)
    if former is None:
        raise InvalidInput("bad-merge", "a merge needs the former id in MRG-1")
    if former != patient_id:
        conversion.add(his.PatientMerge(former), ("merge", former), at, patient_id)


def _end_of_stay(conversion: Conversion, trigger: str, patient: Segment, visit: Segment, at: int) -> None:
    """Add a discharge or its cancellation, and a death, which any ADT message may report."""
    patient_id = conversion.patient(patient)
    death_time = patient.text(29)
    death_indicator = patient.text(30).upper()[:1]
    dead = death_indicator == "Y" or (bool(death_time) and death_indicator != "N")
    died_at = conversion.time(death_time, date_will_do=True) if dead and death_time else None
    in_hospital = None
    if trigger in (_DISCHARGE, _CANCEL_DISCHARGE):
        left_at = conversion.time(visit.text(45), date_will_do=True) if visit.text(45) else at
        key = "discharge", visit.text(19) or patient.text(18) or left_at
        if trigger == _CANCEL_DISCHARGE:
            conversion.add(his.Withdrawal(), key, at, patient_id, status="D")
            if not dead:
                conversion.add(his.Withdrawal(), ("death", True), at, patient_id, status="D")
        else:
            dead_on_leaving = dead and (died_at or left_at) <= left_at
            in_hospital = visit.text(36) in _EXPIRED or dead_on_leaving
            conversion.add(his.Discharge(alive=not in_hospital), key, left_at, patient_id)
            if in_hospital and not died_at:
                died_at = left_at
    if died_at:
        conversion.add(his.Death(in_hospital), ("death", bool(in_hospital)), died_at, patient_id)
    elif dead:
        raise InvalidInput("no-death-time", "PID-30 says that the patient died, but PID-29 does not say when")
