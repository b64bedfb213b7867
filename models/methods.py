"""The methods that a bundle can be trained by. `METHODS` has all that periop knows of each.

A method is a package. It is imported on first use, so that a worker with only trees never loads torch.
It provides what `_Package` lists, and a module `figures` with what `_FiguresModule` lists.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

from ..schemas.record import InvalidInput

if TYPE_CHECKING:  # the command line reads the methods' names, and must start quickly
    from .cohort import Cohort, Fitted, Progress
    from .drawing import Illustration, SvgChart
    from .manifest import BundleContents
    from .model import Model

MethodSettings = Mapping[str, Any]
"""The table of a training configuration that is named after the method."""


class _Package(Protocol):
    def load(self, bundle: "BundleContents") -> "Model": ...

    def read_settings(self, table: MethodSettings) -> object: ...

    def fit(
        self, cohort: "Cohort", settings: MethodSettings, *, seed: int, progress: "Progress"
    ) -> "Fitted": ...

    def refit(
        self,
        bundle: "BundleContents",
        cohort: "Cohort",
        settings: MethodSettings,
        *,
        seed: int,
        progress: "Progress",
    ) -> "Fitted": ...


class _FiguresModule(Protocol):
    def charts(
        self, bundle: "BundleContents", shown: "Sequence[Illustration]", shade: str
    ) -> "list[SvgChart]": ...


@dataclass(frozen=True, kw_only=True)
class Method:
    """One way to train and run a model. Its calls go through to the package of that name."""

    name: str
    """As bundles, flags and configurations spell it. Its package in `models` has the same name."""
    title: str
    reads_sequences: bool
    """It steps through an operation's bins, and does not take one row of facts and summaries.

    That sets its default inputs. It needs a monitor, and so cannot learn from a table. All that moves is a
    channel to it, and never a fact. It knows the time from its steps.
    """

    @property
    def _package(self) -> _Package:
        return cast(_Package, import_module(f".{self.name}", __package__))

    def load(self, bundle: "BundleContents") -> "Model":
        """The bundle's model, ready to score."""
        return self._package.load(bundle)

    def check_settings(self, settings: MethodSettings) -> None:
        """Raise `InvalidInput` if the method's table of settings is wrong."""
        self._package.read_settings(settings)

    def fit(
        self,
        cohort: "Cohort",
        settings: MethodSettings,
        *,
        start: "BundleContents | None",
        seed: int,
        progress: "Progress",
    ) -> "Fitted":
        """Train and validate a model. With `start`, refit that bundle instead of starting afresh."""
        if start is None:
            return self._package.fit(cohort, settings, seed=seed, progress=progress)
        return self._package.refit(start, cohort, settings, seed=seed, progress=progress)

    def charts(
        self, bundle: "BundleContents", shown: "Sequence[Illustration]", shade: str
    ) -> "list[SvgChart]":
        """Figures of the inside of the model, for a report. `shade` is the bundle's colour there."""
        figures = cast(_FiguresModule, import_module(f".{self.name}.figures", __package__))
        return figures.charts(bundle, shown, shade)


_ROWS = (
    Method(name="doseformer", title="DoseFormer", reads_sequences=True),
    Method(name="gbdt", title="GBDT", reads_sequences=False),
)
METHODS = {method.name: method for method in _ROWS}

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[*METHODS]  # so that a flag refuses any other name


def method_named(name: str) -> Method:
    """The row for a bundle's method. An unknown one is refused, and never taken for another."""
    if name not in METHODS:
        raise InvalidInput("bad-bundle", f"this periop has no method {name!r}, only {', '.join(METHODS)}")
    return METHODS[name]
