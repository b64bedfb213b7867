"""What happens to the patient, on a grid of its own so that the monitor's sample period changes nothing."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ...models.inputs import Floats
from ...schemas import his
from ...schemas.units import MORPHINE_EQUIVALENTS
from .case import SimulatedCase

STEP_MIN = 0.25
HYPOTENSION_MMHG = 65

_OPIOID_ONSET_AND_DECAY_MIN = {"fentanyl": (1.5, 45.0), "morphine": (6.0, 180.0)}


class Charted(NamedTuple):
    minute: float
    body: his.Body


@dataclass(frozen=True)
class Physiology:
    minutes: Floats
    heart_rate: Floats
    mean_pressure: Floats
    spo2: Floats
    treatment: list[Charted]
    surge: float
    """How far unrelieved surgery raised the heart rate, as a share of its resting value."""
    opioid_at_waking: float
    """Milligrams of morphine still at work, per 70 kg."""
    hypotensive_min: float
    blood_loss_ml: float


def draw_physiology(rng: Generator, case: SimulatedCase) -> Physiology:
    when = case.timetable
    t = np.arange(0, when.out_of_recovery + STEP_MIN, STEP_MIN, dtype=np.float64)
    depth = _ramp(t, when.induction, 3) - _ramp(t, when.closure, when.awake - when.closure)
    operating = _ramp(t, when.incision, 1.5) - 0.5 * _ramp(t, when.closure, 4)

    opioids = _opioids(rng, case)
    opioid = np.zeros_like(t)
    for minute, dose in opioids:
        morphine_mg = dose.amount * MORPHINE_EQUIVALENTS[dose.drug] * 70 / case.weight_kg
        opioid += morphine_mg * _bolus(t, minute, *_OPIOID_ONSET_AND_DECAY_MIN[dose.drug])
    stimulus = case.procedure.stimulus * operating * np.exp(0.25 * _wander(rng, t, 6))
    if case.regional:
        stimulus *= 0.3
    else:
        stimulus += 0.9 * _bolus(t, when.induction + 3, 0.3, 2) + 0.6 * _bolus(t, when.awake - 1, 0.5, 3)
    arousal = 0.6 * np.tanh(case.sensitivity * stimulus / (1 + opioid / 10))

    blood_loss = case.procedure.blood_loss_ml * rng.lognormal(0, 0.7)
    lost = blood_loss * _ramp(t, rng.uniform(when.incision, (when.incision + when.closure) / 2), 25)
    deficit = np.minimum(lost / (70 * case.weight_kg), 0.4) * (1 - 0.7 * _ramp(t, when.closure, 30))

    fall = np.clip(0.22 + 0.04 * case.frailty + rng.normal(0, 0.05), 0.05, 0.45)
    resting_pressure = rng.normal(90, 7) + 7 * case.comorbidities["hypertension"]
    pressure = 1 - fall * depth + 0.35 * arousal - 0.6 * deficit + 0.04 * _wander(rng, t, 5)
    pressure = resting_pressure * np.maximum(pressure, 0.4)
    pressors = []
    for check in range(int(when.induction / STEP_MIN), int(when.awake / STEP_MIN), int(4 / STEP_MIN)):
        if pressure[check] < HYPOTENSION_MMHG - 3:
            pressure += 14 * _bolus(t, t[check], 0.7, 5)
            pressors.append(Charted(float(t[check]), his.DrugDose("phenylephrine", 100, "ug")))

    resting_rate = rng.normal(72, 6) + 6 * case.emergency
    rate = resting_rate * (1 - 0.13 * depth + arousal + 0.6 * deficit + 0.03 * _wander(rng, t, 3))
    spo2 = 97 - 0.6 * case.frailty + 2 * depth + 0.5 * _wander(rng, t, 8)
    spo2 -= opioid / 5 * _bolus(t, when.awake, 2, 12)

    induction = Charted(when.induction, his.DrugDose("propofol", round(2 * case.weight_kg, -1), "mg"))
    return Physiology(
        t,
        rate,
        pressure,
        spo2,
        [
            *([] if case.regional else [induction]),
            *(Charted(*dose) for dose in opioids),
            *pressors,
            *_fluids(case, t, lost),
        ],
        surge=float(arousal[(t >= when.incision) & (t <= when.awake)].mean()),
        opioid_at_waking=float(np.interp(when.awake, t, opioid)),
        hypotensive_min=float((pressure[t <= when.out_of_room] < HYPOTENSION_MMHG).sum() * STEP_MIN),
        blood_loss_ml=float(np.interp(when.closure, t, lost)),
    )


def _opioids(rng: Generator, case: SimulatedCase) -> list[tuple[float, his.DrugDose]]:
    """Anaesthetists differ in how much they give, which is what lets a model see the drug's effect."""
    when, generosity = case.timetable, rng.lognormal(0, 0.45) * (0.4 if case.regional else 1)
    top_ups = rng.poisson(generosity * (when.closure - when.incision) / 45)
    micrograms = float(np.clip(25 * round(generosity * case.weight_kg / 18), 25, 300))
    doses = [(when.induction, his.DrugDose("fentanyl", micrograms / 1000, "mg"))]
    doses += [
        (minute, his.DrugDose("fentanyl", 0.05, "mg"))
        for minute in rng.uniform(when.incision, when.closure, top_ups).tolist()
    ]
    if rng.random() < 0.25 + 0.15 * case.magnitude:
        minute = max(when.closure - rng.uniform(5, 20), when.incision)
        doses.append((minute, his.DrugDose("morphine", min(max(round(5 * generosity), 2), 15), "mg")))
    return doses


def _fluids(case: SimulatedCase, t: Floats, lost: Floats) -> list[Charted]:
    when = case.timetable
    counts = [*np.arange(when.incision + 30, when.closure, 30).tolist(), when.closure]
    totals = np.interp(counts, t, lost).round(-1)
    fluids = [Charted(when.incision, his.Fluid(his.FluidKind.CRYSTALLOID, 500))]
    for minute, volume in zip(counts, np.diff(totals, prepend=0).tolist(), strict=True):
        fluids.append(Charted(minute, his.Fluid(his.FluidKind.CRYSTALLOID, 250)))
        if volume:
            fluids.append(Charted(minute, his.Fluid(his.FluidKind.BLOOD_LOSS, volume)))
        if volume > 700:
            fluids.append(Charted(minute, his.Fluid(his.FluidKind.RED_CELLS, 300 * (volume // 700))))
    return fluids


def _ramp(t: Floats, start: float, length: float) -> Floats:
    return np.minimum(np.maximum((t - start) / length, 0), 1)


def _bolus(t: Floats, start: float, onset: float, decay: float) -> Floats:
    since = np.maximum(t - start, 0)
    return np.asarray((1 - np.exp(-since / onset)) * np.exp(-since / decay))


def _wander(rng: Generator, t: Floats, every: float) -> Floats:
    """Noise of about unit size that changes over `every` minutes."""
    knots = np.arange(0, t[-1] + every, every)
    return np.asarray(np.interp(t, knots, rng.normal(size=len(knots))))
