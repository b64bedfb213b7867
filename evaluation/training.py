"""From a training set to a bundle."""

from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from ..models.bundle import Bundle
from ..models.cohort import Cohort, HeldOut, Progress, no_progress
from ..models.manifest import Manifest
from ..models.methods import METHODS, MethodName
from ..models.metrics import figures, intervals
from ..models.roster import Roster
from ..schemas.outputs import Provenance
from ..schemas.record import InvalidInput
from .drift import spread_files
from .guards import check_events, check_leaks
from .provenance import Origin
from .training_config import TrainingConfig
from .training_set import TrainingSet


def check(data: TrainingSet, config: TrainingConfig) -> None:
    """Refuse a training set with too few events, or with an input that gives the outcome away."""
    check_events(data.cohort, config.min_events, data.left_out)
    check_leaks(data.cohort, config.not_leaks, data.columns)


def train(
    data: TrainingSet,
    method: MethodName,
    config: TrainingConfig,
    *,
    start: Bundle | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Bundle:
    """Check the data, fit and validate a model, and wrap it as a bundle.

    With `start`, fit that bundle to the data instead of starting afresh.
    """
    if start:
        data = _new_to(start, data)
    check(data, config)
    cohort = data.cohort
    fitted = METHODS[method].fit(cohort, config.settings(method), start=start, seed=seed, progress=progress)
    origin = data.origin.stated(config.provenance, config.trained_on)
    if start:
        origin = origin.after(Origin(start.manifest.provenance, start.manifest.trained_on))
    manifest = Manifest(
        outcome=cohort.outcome,
        method=method,
        provenance=origin.provenance,
        trained_on=origin.description,
        inputs=fitted.spec or cohort.spec,
        threshold=fitted.threshold,
        calibration=fitted.calibration,
        parameters={
            **fitted.parameters,
            "seed": seed,
            **data.notes,
            **({"from": start.digest} if start else {}),
        },
        label=msgspec.structs.asdict(config.label),
        validation=validation(cohort, fitted.held_out) | {"left_out": data.left_out},
    )
    names = list(chain.from_iterable(data.patients.values()))
    if names and data.key_pin and origin.provenance is Provenance.SITE:
        names.append(data.key_pin)  # so that an evaluation can tell that it has the same key
    roster = Roster.of(start.files if start else {}).plus(names)
    spread = spread_files(cohort.spec, [case.last for case in cohort.cases], fitted.held_out.probabilities)
    return Bundle.of(manifest, fitted.files | roster.files() | spread)


def _new_to(bundle: Bundle, data: TrainingSet) -> TrainingSet:
    """The training set without the patients that the bundle was trained on.

    Its scores for those patients are too good to calibrate on.
    """
    roster = Roster.of(bundle.files)
    digest = bundle.manifest.parameters.get("table_digest")
    known = {patient for patient, names in data.patients.items() if any(name in roster for name in names)}
    if digest and digest == data.notes.get("table_digest"):
        known = set(data.cohort.patients)
    cohort = data.cohort.without(known)
    left_out = data.left_out | {"the bundle was trained on the patient": len(data.cohort) - len(cohort)}
    return data._replace(cohort=cohort, left_out=left_out)


def validation(cohort: Cohort, held_out: HeldOut) -> dict[str, Any]:
    """The held-out figures and their intervals, as a manifest records them."""
    tested = cohort.take(held_out.cases)
    found = figures(tested.labels, held_out.probabilities, held_out.thresholds)
    bounds = intervals(tested.labels, held_out.probabilities, tested.patients, draws=200)
    return {
        "scheme": held_out.scheme,
        **{name: _short(value) for name, value in found.items()},
        "intervals": {name: list(map(_short, pair)) for name, pair in bounds.items()},
        "trained_operations": len(cohort),
        "trained_events": int(cohort.labels.sum()),
    }


def unseen(test: Cohort, trained: Cohort) -> Cohort:
    """The test operations whose patients were not trained on."""
    kept = test.without(set(trained.patients))
    if len(set(kept.labels.tolist())) < 2:
        raise InvalidInput("too-few-events", "the test set needs new patients with the outcome and without")
    return kept


def prepare_destination(folder: Path) -> None:
    """Refuse a path that cannot take a bundle, and make its parent folder.

    Call it before the work, so that a bad path does not lose it.
    """
    if str(folder).startswith("shipped:"):
        raise InvalidInput("bad-setting", f"{folder} is a shipped bundle's name: give --out a folder")
    holds_other_files = folder.is_dir() and any(folder.iterdir()) and not (folder / "digest").is_file()
    if folder.is_file() or holds_other_files:
        raise InvalidInput("bad-setting", f"{folder} exists and is not a bundle: name another --out")
    folder.parent.mkdir(parents=True, exist_ok=True)


def replace_bundle(folder: Path, bundle: Bundle) -> None:
    """Write the bundle to `folder`, in place of any that is there.

    The older bundle's files are deleted: they may describe patients whom the new one does not.
    """
    with suppress(InvalidInput):
        for name in Bundle.read(folder).files:
            (folder / name).unlink()
    bundle.write(folder)


def _short(value: float | None) -> float | None:
    """A float to five significant figures. Any other value stays as it is."""
    return float(f"{value:.5g}") if isinstance(value, float) else value
