"""A small cohort whose outcome follows the heart rate and the ASA class, and DoseFormer bundles from it."""

import numpy as np

from periop.models.bundle import Bundle
from periop.models.cohort import Case, Cohort
from periop.models.inputs import Factor, Inputs, InputSpec
from periop.models.manifest import Manifest
from periop.schemas.outputs import Provenance
from periop.schemas.timeline import Phase
from support.theatre import T0

SPEC = InputSpec(
    (Factor("asa"), Factor("age_years"), Factor("elapsed_min")),
    ("heart_rate", "nibp_sys", "dose:opioid", "lab:never_taken"),
)
QUICK = {"epochs": 4, "learning_rate": 0.01, "shape": {"hidden": 16, "neighbours": 4}}


def case(name, random, shift=0.0):
    """Its ASA class is charted in the third bin."""
    length, asa, rate = random.integers(4, 13), random.integers(1, 5), random.normal()
    bins = np.full((length, 4), np.nan)
    bins[:, :2] = random.normal([75 + 10 * rate, 120], 3, (length, 2))
    bins[random.random(bins.shape) < 0.15] = np.nan
    bins[2:, 2] = random.choice([0, 5], length - 2).cumsum()
    statics = np.column_stack([np.full(length, asa), np.full(length, 60), 5.0 * np.arange(1, length + 1)])
    statics[:2, 0] = np.nan
    moments = tuple(
        Inputs(name, name, T0 + n * SPEC.bin_ms, Phase.INCISION, {}, static, bins[:n], n, T0, 0, False, {})
        for n, static in enumerate(statics, 1)
    )
    return Case(name, name, None, bool(2.5 * rate + asa - 3 + shift > random.logistic()), moments, statics)


def cohort(size, seed=0, shift=0.0):
    random = np.random.default_rng(seed)
    return Cohort("pain", SPEC, [case(f"op-{seed}-{n}", random, shift) for n in range(size)])


def bundle_of(fitted):
    manifest = Manifest(
        outcome="pain",
        method="doseformer",
        provenance=Provenance.SIMULATED,
        trained_on="a made-up cohort",
        inputs=SPEC,
        threshold=fitted.threshold,
        calibration=fitted.calibration,
        parameters=fitted.parameters,
    )
    return Bundle.of(manifest, fitted.files)
