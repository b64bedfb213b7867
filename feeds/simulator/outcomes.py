"""The hidden process that decides outcomes. docs/simulator.md states it; change the two together."""

from math import exp, log1p

from numpy.random import Generator

from ...schemas import his
from .case import SimulatedCase
from .physiology import Charted, Physiology

IN_HOSPITAL_SHARE = 0.7
_DAY_MIN = 1_440


def true_risks(case: SimulatedCase, physiology: Physiology) -> dict[str, float]:
    """The probability of each outcome, by its name.

    The outcomes are far more common than in life, so that a few thousand operations train a model.
    """
    pain = (
        -2.6
        + 14 * (physiology.surge - 0.15)
        - 0.16 * (physiology.opioid_at_waking - 6)
        + 1.2 * case.procedure.stimulus
        - 0.025 * (case.age - 55)
        + (0.4 if case.sex is his.Sex.FEMALE else 0)
        + (0.9 if case.comorbidities["chronic_pain"] else 0)
    )
    patient = (
        0.6 * (case.asa - 2)
        + 0.02 * (case.age - 55)
        + (0.8 if case.emergency else 0)
        + 0.015 * max(130 - case.labs["haemoglobin"], 0)
        + (0.5 if case.comorbidities["heart_failure"] else 0)
        + (0.3 if case.comorbidities["ischaemic_heart_disease"] else 0)
        + 0.2 * case.frailty
    )
    course = 0.45 * log1p(physiology.hypotensive_min / 5) + 0.5 * log1p(physiology.blood_loss_ml / 500)
    death = _logistic(-5.4 + patient + course + 0.25 * case.magnitude)
    return {
        "pain": _logistic(pain),
        "death-30d": death,
        "in-hospital-death": IN_HOSPITAL_SHARE * death,
        "icu-stay": _logistic(-4.9 + 0.8 * patient + 1.2 * course + 0.7 * case.magnitude),
    }


def draw_pain_scores(rng: Generator, case: SimulatedCase, risk: float) -> list[Charted]:
    """Draw three pain scores, of which the worst is 4 or more with probability `risk`.

    The worst comes within 30 minutes of waking.
    """
    worst = int(rng.integers(4, 10) if rng.random() < risk else rng.integers(0, 4))
    scores = {12: max(worst - int(rng.integers(0, 3)), 0), 24: worst, 40: worst // 2}
    return [Charted(case.timetable.awake + after, his.PainScore(score)) for after, score in scores.items()]


def draw_follow_up(rng: Generator, case: SimulatedCase, risks: dict[str, float]) -> list[Charted]:
    """Draw what comes after recovery: the ICU stay, the discharge, and a death or a follow-up."""
    left = case.timetable.out_of_recovery
    icu_hours = round(rng.uniform(26, 120)) if rng.random() < risks["icu-stay"] else 0
    ward_days = min((0.3 + 2 * case.magnitude) * rng.lognormal(0, 0.4), 20)
    stay_ends = left + 60 * icu_hours + ward_days * _DAY_MIN
    icu_charted = left + 60 * icu_hours if icu_hours else stay_ends
    events = [Charted(icu_charted, his.IcuStay(icu_hours))]
    fate = rng.random()
    if fate < risks["in-hospital-death"]:
        events.append(Charted(stay_ends, his.Death(in_hospital=True)))
        events.append(Charted(stay_ends, his.Discharge(alive=False)))
        return events
    events.append(Charted(stay_ends, his.Discharge()))
    if fate < risks["death-30d"]:
        died = rng.uniform(stay_ends, max(stay_ends, 29 * _DAY_MIN))
        events.append(Charted(died, his.Death(in_hospital=False)))
    else:
        events.append(Charted(left + 31 * _DAY_MIN, his.FollowUp()))
    return events


def _logistic(logit: float) -> float:
    return 1 / (1 + exp(-logit))
