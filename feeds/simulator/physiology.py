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
    """A fact for the chart, and when it happened, in minutes from entering the room."""

    minute: float
    body: his.Body


@dataclass(frozen=True)
class Physiology:
    """The patient's true vitals at each of `minutes`, what was given, and the sums that decide outcomes."""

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
    """Draw the patient's course from entering the room to leaving recovery.

    Three curves drive the vitals. Depth of anaesthesia lowers pressure and heart rate. Arousal, which is
    the stimulus that opioid has not blunted, raises both. A blood deficit lowers pressure and raises the
    rate.
    """
    when = case.timetable
    minutes = np.arange(0, when.out_of_recovery + STEP_MIN, STEP_MIN, dtype=np.float64)
    depth = _ramp(minutes, when.induction, 3) - _ramp(minutes, when.closure, when.awake - when.closure)

    opioid_doses = _draw_opioid_doses(rng, case)
    opioid = _opioid_at_work(case, minutes, opioid_doses)
    stimulus = _draw_stimulus(rng, case, minutes)
    arousal = 0.6 * np.tanh(case.sensitivity * stimulus / (1 + opioid / 10))

    blood_loss = case.procedure.blood_loss_ml * rng.lognormal(0, 0.7)
    bleeding_starts = rng.uniform(when.incision, (when.incision + when.closure) / 2)
    lost = blood_loss * _ramp(minutes, bleeding_starts, 25)
    deficit = np.minimum(lost / (70 * case.weight_kg), 0.4) * (1 - 0.7 * _ramp(minutes, when.closure, 30))

    fall = np.clip(0.22 + 0.04 * case.frailty + rng.normal(0, 0.05), 0.05, 0.45)
    resting_pressure = rng.normal(90, 7) + (7 if case.comorbidities["hypertension"] else 0)
    pressure = 1 - fall * depth + 0.35 * arousal - 0.6 * deficit + 0.04 * _wander(rng, minutes, 5)
    pressure = resting_pressure * np.maximum(pressure, 0.4)
    pressors = _treat_hypotension(case, minutes, pressure)

    resting_rate = rng.normal(72, 6) + (6 if case.emergency else 0)
    rate = resting_rate * (1 - 0.13 * depth + arousal + 0.6 * deficit + 0.03 * _wander(rng, minutes, 3))
    spo2 = 97 - 0.6 * case.frailty + 2 * depth + 0.5 * _wander(rng, minutes, 8)
    spo2 -= opioid / 5 * _bolus(minutes, when.awake, 2, 12)

    treatment = []
    if not case.regional:
        propofol = his.DrugDose("propofol", round(2 * case.weight_kg, -1), "mg")
        treatment.append(Charted(when.induction, propofol))
    treatment += [Charted(minute, dose) for minute, dose in opioid_doses]
    treatment += pressors
    treatment += _fluids(case, minutes, lost)

    incision_to_waking = (minutes >= when.incision) & (minutes <= when.awake)
    hypotensive = pressure[minutes <= when.out_of_room] < HYPOTENSION_MMHG
    return Physiology(
        minutes=minutes,
        heart_rate=rate,
        mean_pressure=pressure,
        spo2=spo2,
        treatment=treatment,
        surge=float(arousal[incision_to_waking].mean()),
        opioid_at_waking=float(np.interp(when.awake, minutes, opioid)),
        hypotensive_min=float(hypotensive.sum() * STEP_MIN),
        blood_loss_ml=float(np.interp(when.closure, minutes, lost)),
    )


def _draw_opioid_doses(rng: Generator, case: SimulatedCase) -> list[tuple[float, his.DrugDose]]:
    """Draw the fentanyl and morphine that are given, each dose with its minute.

    Anaesthetists differ in how much they give, which is what lets a model see the drug's effect.
    """
    when = case.timetable
    generosity = rng.lognormal(0, 0.45) * (0.4 if case.regional else 1)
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


def _opioid_at_work(case: SimulatedCase, minutes: Floats, doses: list[tuple[float, his.DrugDose]]) -> Floats:
    """The effect of these doses at each minute, as milligrams of morphine per 70 kg."""
    opioid = np.zeros_like(minutes)
    for minute, dose in doses:
        morphine_mg = dose.amount * MORPHINE_EQUIVALENTS[dose.drug] * 70 / case.weight_kg
        onset, decay = _OPIOID_ONSET_AND_DECAY_MIN[dose.drug]
        opioid += morphine_mg * _bolus(minutes, minute, onset, decay)
    return opioid


def _draw_stimulus(rng: Generator, case: SimulatedCase, minutes: Floats) -> Floats:
    """Draw how much it hurts at each minute. A block dulls the surgery, and needs no tube in the airway."""
    when = case.timetable
    operating = _ramp(minutes, when.incision, 1.5) - 0.5 * _ramp(minutes, when.closure, 4)
    stimulus: Floats = case.procedure.stimulus * operating * np.exp(0.25 * _wander(rng, minutes, 6))
    if case.regional:
        stimulus *= 0.3
    else:
        intubation = 0.9 * _bolus(minutes, when.induction + 3, 0.3, 2)
        extubation = 0.6 * _bolus(minutes, when.awake - 1, 0.5, 3)
        stimulus += intubation + extubation
    return stimulus


def _treat_hypotension(case: SimulatedCase, minutes: Floats, pressure: Floats) -> list[Charted]:
    """Give phenylephrine at each four-minute check that finds `pressure` low, and raise that in place."""
    when = case.timetable
    pressors = []
    for check in range(int(when.induction / STEP_MIN), int(when.awake / STEP_MIN), int(4 / STEP_MIN)):
        if pressure[check] < HYPOTENSION_MMHG - 3:
            pressure += 14 * _bolus(minutes, minutes[check], 0.7, 5)
            pressors.append(Charted(float(minutes[check]), his.DrugDose("phenylephrine", 100, "ug")))
    return pressors


def _fluids(case: SimulatedCase, minutes: Floats, lost: Floats) -> list[Charted]:
    """The fluid chart, written every half hour: crystalloid, blood lost, and red cells for a large loss."""
    when = case.timetable
    checks = [*np.arange(when.incision + 30, when.closure, 30).tolist(), when.closure]
    totals = np.interp(checks, minutes, lost).round(-1)
    fluids = [Charted(when.incision, his.Fluid(his.FluidKind.CRYSTALLOID, 500))]
    for minute, volume in zip(checks, np.diff(totals, prepend=0).tolist(), strict=True):
        fluids.append(Charted(minute, his.Fluid(his.FluidKind.CRYSTALLOID, 250)))
        if volume:
            fluids.append(Charted(minute, his.Fluid(his.FluidKind.BLOOD_LOSS, volume)))
        if volume > 700:
            fluids.append(Charted(minute, his.Fluid(his.FluidKind.RED_CELLS, 300 * (volume // 700))))
    return fluids


def _ramp(minutes: Floats, start: float, length: float) -> Floats:
    """A curve that is 0 until `start`, and then climbs evenly to 1 over `length` minutes."""
    return np.minimum(np.maximum((minutes - start) / length, 0), 1)


def _bolus(minutes: Floats, start: float, onset: float, decay: float) -> Floats:
    """A curve that rises from `start` and then fades. `onset` and `decay` are time constants in minutes."""
    since = np.maximum(minutes - start, 0)
    return np.asarray((1 - np.exp(-since / onset)) * np.exp(-since / decay))


def _wander(rng: Generator, minutes: Floats, every: float) -> Floats:
    """Noise of about unit size that changes over `every` minutes."""
    knots = np.arange(0, minutes[-1] + every, every)
    return np.asarray(np.interp(minutes, knots, rng.normal(size=len(knots))))
