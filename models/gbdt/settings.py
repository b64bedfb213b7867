"""The [gbdt] table of a training configuration."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ...schemas.record import InvalidInput

Value = bool | int | float
Scheme = Literal["grade", "number", "both"]
PositiveShare = Annotated[float, Meta(gt=0, le=1)]
Amount = Annotated[float, Meta(ge=0)]


class _SettableParameters(Struct):
    learning_rate: PositiveShare = 0.04
    max_depth: Annotated[int, Meta(ge=1, le=16)] = 3
    min_sum_hessian_in_leaf: Amount = 1.0
    feature_fraction: PositiveShare = 0.3
    bagging_fraction: PositiveShare = 0.8
    extra_trees: bool = False
    lambda_l1: Amount = 0.0
    lambda_l2: Amount = 10.0
    path_smooth: Amount = 0.0
    max_bin: Annotated[int, Meta(ge=2, le=65_535)] = 63


PARAMETERS: dict[str, Value] = msgspec.structs.asdict(_SettableParameters())
"""The LightGBM parameters that can be set or searched, and where a search starts."""

GRID: tuple[dict[str, tuple[Value, ...]], ...] = (
    {"max_depth": (2, 3, 5), "min_sum_hessian_in_leaf": (0.2, 1.0, 5.0)},
    {"extra_trees": (False, True), "feature_fraction": (0.15, 0.3, 0.6)},
    {"lambda_l2": (1.0, 10.0, 50.0)},
)


class GbdtSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """How trees are tuned, grown and validated. `local_fit` is what `periop train --from` does."""

    validation: str = "5-fold"
    scheme: Scheme = "grade"
    """Which to keep where a factor has both a number and a grade."""
    top: Annotated[int, Meta(gt=0)] | None = None
    """Keep only so many of the most important facts and channels."""
    parameters: dict[str, Value] = {}
    """LightGBM parameters that are fixed, and so are not searched."""
    grid: tuple[dict[str, tuple[Value, ...]], ...] = GRID
    inner_folds: Annotated[int, Meta(ge=2, le=10)] = 3
    max_trees: Annotated[int, Meta(gt=0, le=10_000)] = 1_500
    last_weight: Annotated[float, Meta(ge=0, le=1)] = 0.5
    """The share of an operation's weight that goes to its last moment. All its moments share the rest."""
    local_fit: Literal["recalibrate", "fine-tune"] = "recalibrate"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"([2-9]|1\d|20)-fold|holdout|2:1|1:2", self.validation):
            raise ValueError("validation must be 2-fold to 20-fold, holdout, 2:1 or 1:2")
        given = list(self.parameters.items())
        for group in self.grid:
            for name, values in group.items():
                given += [(name, value) for value in values]
        for name, value in given:
            if name not in PARAMETERS:
                raise ValueError(f"there is no parameter {name}, only {', '.join(PARAMETERS)}")
            msgspec.convert({name: value}, _SettableParameters)


def read_settings(table: Mapping[str, Any]) -> GbdtSettings:
    """The `[gbdt]` table over the defaults."""
    try:
        return msgspec.convert(table, GbdtSettings)
    except msgspec.ValidationError as error:
        raise InvalidInput("bad-setting", f"[gbdt]: {error}") from None
