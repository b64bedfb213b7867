"""A GBDT bundle, ready to score."""

from collections.abc import Sequence

import numpy as np
from lightgbm import Booster
from lightgbm.basic import LightGBMError

from ...schemas.outputs import Contribution
from ...schemas.record import InvalidInput
from ..calibration import Calibration
from ..inputs import Floats, Inputs
from ..manifest import BundleContents
from ..model import Prediction
from .features import Features
from .trees import Paths, totals

TREES = "trees.txt"
LEADING_FACTORS = 5


class GbdtModel:
    """Scores operations with a bundle's trees, and names the factors that moved each score most."""

    def __init__(self, bundle: BundleContents) -> None:
        self.identity = bundle.identity
        self.spec = bundle.manifest.inputs
        self.features = Features(self.spec)
        self.booster = booster_of(bundle)
        self._calibration = Calibration.of(bundle.manifest.calibration)
        self._paths = Paths(self.booster)
        # The levels of one fact are one factor to a reader, so their parts are added up.
        facts = self.spec.facts
        summaries = [column.name for column in self.features.columns[len(self.spec.factors) :]]
        self._names = [*facts, *summaries]
        of_facts = [facts.index(factor.fact) for factor in self.spec.factors]
        self._name_of = np.array([*of_facts, *range(len(facts), len(self._names))])
        """For each column, its place in `_names`."""

    def predict(self, batch: Sequence[Inputs]) -> list[Prediction]:
        """Each input's calibrated probability, with its leading factors."""
        if not batch:
            return []
        rows = self.features.matrix(batch)
        log_odds = []
        factors = []
        for inputs, row, (score, parts) in zip(batch, rows, self._paths.explain(rows), strict=True):
            log_odds.append(score)
            factors.append(self._leading_factors(inputs, row, totals(self._name_of, parts).round(4)))
        probabilities = self._calibration(log_odds, [len(inputs.bins) for inputs in batch])
        return list(map(Prediction, probabilities.tolist(), factors))

    def _leading_factors(self, inputs: Inputs, row: Floats, parts: Floats) -> tuple[Contribution, ...]:
        """The factors with the largest parts in the log-odds, either way. A part of zero is left out."""
        leading = np.argsort(-np.abs(parts), kind="stable")[:LEADING_FACTORS].tolist()
        return tuple(
            Contribution(self._names[place], self._value(place, inputs, row), part)
            for place, part in zip(leading, parts[leading].tolist(), strict=True)
            if part
        )

    def _value(self, place: int, inputs: Inputs, row: Floats) -> str | None:
        """The value of the fact or summary at this place in `_names`, as text. None if it is missing."""
        summary = place - len(self.spec.facts)
        value = inputs.facts.get(self._names[place]) if summary < 0 else row[len(self.spec.factors) + summary]
        if isinstance(value, frozenset):
            return ", ".join(sorted(value))
        if value is None or isinstance(value, str):
            return value
        if value != value:  # NaN
            return None
        rounded = float(f"{value:.4g}")
        return f"{rounded:g}"


def load(bundle: BundleContents) -> GbdtModel:
    """The bundle's model, ready to score. Trees that cannot be read raise `InvalidInput`."""
    return GbdtModel(bundle)


def booster_of(bundle: BundleContents) -> Booster:
    """The bundle's trees, checked to have as many columns as its manifest's inputs give."""
    try:
        booster = Booster(model_str=bundle.files[TREES].decode())
    except (KeyError, UnicodeDecodeError, LightGBMError) as error:
        raise InvalidInput("bad-bundle", f"the bundle has no readable {TREES}") from error
    if booster.num_feature() != len(Features(bundle.manifest.inputs).columns):
        raise InvalidInput("bad-bundle", f"the bundle's {TREES} was not trained on its manifest's inputs")
    return booster
