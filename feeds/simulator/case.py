"""Who the patient is and what is planned, drawn before anything happens."""

from dataclasses import dataclass
from math import exp
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ...schemas.his import Sex, Urgency


class Procedure(NamedTuple):
    """A kind of operation, and what is usual for it."""

    name: str
    kind: str
    magnitude: str
    approach: str
    position: str
    minutes: int
    """The median time in the room."""
    stimulus: float
    """How much it hurts, 0 to 1."""
    blood_loss_ml: int
    regional_share: float = 0.0
    """How often it is done under regional anaesthesia."""


PROCEDURES = (
    Procedure("Cystoscopy", "urological", "minor", "endoscopic", "lithotomy", 45, 0.2, 10, 0.3),
    Procedure("Breast lump excision", "breast", "minor", "open", "supine", 55, 0.3, 20),
    Procedure("Hernia repair", "general", "intermediate", "open", "supine", 70, 0.45, 30, 0.25),
    Procedure("Cholecystectomy", "gastrointestinal", "intermediate", "laparoscopic", "supine", 85, 0.5, 50),
    Procedure("Knee replacement", "orthopaedic", "major", "open", "supine", 110, 0.8, 250, 0.5),
    Procedure("Hysterectomy", "gynaecological", "major", "laparoscopic", "lithotomy", 130, 0.6, 200),
    Procedure("Colectomy", "gastrointestinal", "major", "open", "supine", 170, 0.85, 350),
    Procedure("Lobectomy", "thoracic", "complex", "thoracoscopic", "lateral", 180, 0.9, 300),
    Procedure("Aortic aneurysm repair", "vascular", "complex", "open", "supine", 220, 0.9, 900),
)
MAGNITUDES = ("minor", "intermediate", "major", "complex")

_PREVALENCE = {
    "hypertension": 0.35, "ischaemic_heart_disease": 0.09, "heart_failure": 0.03, "stroke": 0.03,
    "insulin_diabetes": 0.04,
}  # fmt: skip


class Timetable(NamedTuple):
    """When each milestone is reached, in minutes from entering the room."""

    induction: float
    incision: float
    closure: float
    awake: float
    out_of_room: float
    in_recovery: float
    out_of_recovery: float


@dataclass(frozen=True)
class SimulatedCase:
    """One patient and their planned operation, with the hidden traits that shape its course."""

    procedure: Procedure
    timetable: Timetable
    regional: bool
    urgency: Urgency
    age: int
    sex: Sex
    height_cm: float
    weight_kg: float
    asa: int
    comorbidities: dict[str, bool]
    labs: dict[str, float]
    """In each analyte's standard unit."""
    frailty: float
    """Hidden, standard normal. It shows in the ASA class, comorbidities, labs and blood pressure."""
    sensitivity: float
    """Hidden, around 1. It shows in how heart rate and pressure answer the surgery."""

    @property
    def magnitude(self) -> int:
        """The size of the operation, from 0 for minor to 3 for complex."""
        return MAGNITUDES.index(self.procedure.magnitude)

    @property
    def emergency(self) -> bool:
        return self.urgency in (Urgency.URGENT, Urgency.IMMEDIATE)


def draw_plan(rng: Generator, minutes: float | None) -> tuple[Procedure, Timetable]:
    """Draw a procedure and the times of its milestones. `minutes`, if given, fixes the time in the room."""
    procedure = PROCEDURES[rng.integers(len(PROCEDURES))]
    usual = procedure.minutes * rng.lognormal(0, 0.2)
    total = minutes or max(usual, 35)
    # Getting ready and waking take much the same time in any operation, unless it is very short.
    shrink = min(total / 70, 1)
    settling, preparing, emerging, leaving = rng.uniform([4, 9, 7, 3], [8, 16, 13, 6]) * shrink
    awake = total - leaving
    in_recovery = total + rng.uniform(1, 3)
    out_of_recovery = in_recovery + rng.uniform(40, 60)
    timetable = Timetable(
        induction=float(settling),
        incision=float(settling + preparing),
        closure=float(awake - emerging),
        awake=float(awake),
        out_of_room=float(total),
        in_recovery=float(in_recovery),
        out_of_recovery=float(out_of_recovery),
    )
    return procedure, timetable


def draw_case(rng: Generator, procedure: Procedure, timetable: Timetable) -> SimulatedCase:
    """Draw a patient for this procedure. Larger operations get older patients, who tend to be frailer."""
    magnitude = MAGNITUDES.index(procedure.magnitude)
    age = int(np.clip(rng.normal(52 + 3 * magnitude, 16), 18, 95))
    female = rng.random() < 0.5 or procedure.kind in ("breast", "gynaecological")
    frailty = 0.5 * (age - 56) / 16 + 0.87 * rng.normal()
    comorbidities = _draw_comorbidities(rng, frailty)
    height = rng.normal(163 if female else 176, 7)
    labs = _draw_labs(rng, age, frailty, female=female)
    urgencies = Urgency.ELECTIVE, Urgency.EXPEDITED, Urgency.URGENT, Urgency.IMMEDIATE
    return SimulatedCase(
        procedure=procedure,
        timetable=timetable,
        regional=rng.random() < procedure.regional_share,
        urgency=urgencies[np.searchsorted([0.74, 0.82, 0.96], rng.random())],
        age=age,
        sex=Sex.FEMALE if female else Sex.MALE,
        height_cm=round(height),
        weight_kg=round(26 * rng.lognormal(0, 0.16) * (height / 100) ** 2, 1),
        asa=1 + int(np.searchsorted([-0.8, 0.7, 2.0], frailty + rng.normal(0, 0.35))),
        comorbidities=comorbidities,
        labs=labs,
        frailty=frailty,
        sensitivity=rng.lognormal(0, 0.4),
    )


def _draw_comorbidities(rng: Generator, frailty: float) -> dict[str, bool]:
    """Draw which conditions the patient has. Frailty adds to the log odds of all but chronic pain."""
    comorbidities = {}
    for name, prevalence in _PREVALENCE.items():
        odds_against = (1 / prevalence - 1) * exp(-frailty)
        comorbidities[name] = rng.random() < 1 / (1 + odds_against)
    comorbidities["chronic_pain"] = rng.random() < 0.15
    return comorbidities


def _draw_labs(rng: Generator, age: int, frailty: float, *, female: bool) -> dict[str, float]:
    """Draw the pre-operative blood results, which are worse in the frail."""
    creatinine = (66 if female else 82) * exp(0.1 * frailty + 0.2 * max(frailty, 0) + rng.normal(0, 0.17))
    return {
        "haemoglobin": round(max(rng.normal(130 if female else 143, 12) - 9 * frailty, 60)),
        "rdw": round(13.4 * exp(0.05 * frailty + rng.normal(0, 0.07)), 1),
        "creatinine": round(creatinine),
        "egfr": round(175 * (creatinine / 88.4) ** -1.154 * age**-0.203 * (0.742 if female else 1)),  # MDRD
        "albumin": round(rng.normal(41, 3) - 2.5 * frailty),
    }
