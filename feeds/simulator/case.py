"""Who the patient is and what is planned, drawn before anything happens."""

from dataclasses import dataclass
from math import exp
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ...schemas.his import Sex, Urgency


class Procedure(NamedTuple):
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
    """Minutes from entering the room."""

    induction: float
    incision: float
    closure: float
    awake: float
    out_of_room: float
    in_recovery: float
    out_of_recovery: float


@dataclass(frozen=True)
class SimulatedCase:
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
        return MAGNITUDES.index(self.procedure.magnitude)

    @property
    def emergency(self) -> bool:
        return self.urgency in (Urgency.URGENT, Urgency.IMMEDIATE)


def draw_plan(rng: Generator, minutes: float | None) -> tuple[Procedure, Timetable]:
    procedure = PROCEDURES[rng.integers(len(PROCEDURES))]
    usual = procedure.minutes * rng.lognormal(0, 0.2)
    total = minutes or max(usual, 35)
    # Getting ready and waking take much the same time in any operation, unless it is very short.
    shrink = min(total / 70, 1)
    settling, preparing, emerging, leaving = rng.uniform([4, 9, 7, 3], [8, 16, 13, 6]) * shrink
    awake, in_recovery = total - leaving, total + rng.uniform(1, 3)
    theatre = settling, settling + preparing, awake - emerging, awake, total
    return procedure, Timetable(*map(float, (*theatre, in_recovery, in_recovery + rng.uniform(40, 60))))


def draw_case(rng: Generator, procedure: Procedure, timetable: Timetable) -> SimulatedCase:
    magnitude = MAGNITUDES.index(procedure.magnitude)
    age = int(np.clip(rng.normal(52 + 3 * magnitude, 16), 18, 95))
    female = rng.random() < 0.5 or procedure.kind in ("breast", "gynaecological")
    frailty = 0.5 * (age - 56) / 16 + 0.87 * rng.normal()
    comorbidities = {
        name: rng.random() < 1 / (1 + (1 / share - 1) * exp(-frailty)) for name, share in _PREVALENCE.items()
    }
    comorbidities["chronic_pain"] = rng.random() < 0.15
    height = rng.normal(163 if female else 176, 7)
    creatinine = (66 if female else 82) * exp(0.1 * frailty + 0.2 * max(frailty, 0) + rng.normal(0, 0.17))
    labs = {
        "haemoglobin": round(max(rng.normal(130 if female else 143, 12) - 9 * frailty, 60)),
        "rdw": round(13.4 * exp(0.05 * frailty + rng.normal(0, 0.07)), 1),
        "creatinine": round(creatinine),
        "egfr": round(175 * (creatinine / 88.4) ** -1.154 * age**-0.203 * (0.742 if female else 1)),  # MDRD
        "albumin": round(rng.normal(41, 3) - 2.5 * frailty),
    }
    urgencies = Urgency.ELECTIVE, Urgency.EXPEDITED, Urgency.URGENT, Urgency.IMMEDIATE
    return SimulatedCase(
        procedure,
        timetable,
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
