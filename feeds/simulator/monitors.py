"""What the monitors make of the patient: their rates, rounding, artefacts and dropouts."""

import numpy as np
from numpy.random import Generator

from ...models.inputs import Floats
from .case import SimulatedCase
from .physiology import Physiology

CUFF_EVERY_MIN = 3
CUFF_WITH_LINE_EVERY_MIN = 15
_CUFF = ("nibp_sys", "nibp_dia", "nibp_mean")
_LINE = ("art_sys", "art_dia", "art_mean")


def draw_readings(
    rng: Generator, case: SimulatedCase, physiology: Physiology, period_s: float, dropout_share: float
) -> tuple[Floats, dict[str, Floats]]:
    """Sample the patient as a monitor would. Returns each sample's minute, and each channel's values.

    A channel is NaN where it has no reading, as the cuff is between its cycles.
    """
    when = case.timetable
    has_line = rng.random() < (0.02, 0.1, 0.5, 1)[case.magnitude] or case.asa > 3
    # Faults are drawn before the noise, so that they fall at the same times whatever the sample period.
    dropout, probe_off, diathermy, flush = rng.uniform(when.incision, when.closure, 4)
    dropout_min = rng.uniform(1, 6)
    if rng.random() >= dropout_share:
        dropout_min = 0

    minutes = np.arange(period_s / 60, when.out_of_recovery, period_s / 60, dtype=np.float64)
    unplugged = (minutes >= when.out_of_room) & (minutes <= when.in_recovery)
    dropped = (minutes >= dropout) & (minutes < min(dropout + dropout_min, when.closure))
    minutes = minutes[~unplugged & ~dropped]
    noise = rng.normal(size=(5, len(minutes)))

    rate = np.interp(minutes, physiology.minutes, physiology.heart_rate)
    mean = np.interp(minutes, physiology.minutes, physiology.mean_pressure)
    in_diathermy = (minutes >= diathermy) & (minutes < diathermy + 0.2)
    channels = {
        "heart_rate": np.where(in_diathermy, 350, rate + 1.2 * noise[0]),
        "pulse": rate + 1.5 * noise[1],
        "spo2": np.minimum(np.interp(minutes, physiology.minutes, physiology.spo2) + 0.4 * noise[2], 100),
    }
    for name in ("pulse", "spo2"):
        channels[name][(minutes >= probe_off) & (minutes < probe_off + 0.5)] = 0

    cycle = minutes // (CUFF_WITH_LINE_EVERY_MIN if has_line else CUFF_EVERY_MIN)
    cuffed = np.diff(cycle, prepend=-1) > 0
    cuff = np.where(cuffed, mean + 3 * noise[3], np.nan)
    cuff[cuffed & (noise[4] > 2.3)] = 0  # an aborted cycle
    channels |= _pressures(_CUFF, cuff, case.age)
    if has_line:
        line = np.where(minutes > when.induction, mean + 1.5 * noise[4], np.nan)
        line[(minutes >= flush) & (minutes < flush + 0.3)] = 280
        channels |= _pressures(_LINE, line, case.age)
    return minutes, {name: values.round() for name, values in channels.items()}


def _pressures(names: tuple[str, ...], mean: Floats, age: int) -> dict[str, Floats]:
    """The systolic, diastolic and mean channels for a mean pressure. Pulse pressure widens with age."""
    pulse_pressure = mean * (0.36 + 0.003 * age)
    systolic = mean + 2 / 3 * pulse_pressure
    diastolic = mean - pulse_pressure / 3
    return dict(zip(names, (systolic, diastolic, mean), strict=True))
