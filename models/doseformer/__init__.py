"""DoseFormer: a CNN-LSTM with attention over time, then attention over a graph of similar patients."""

from .fitting import fit, refit
from .model import DoseFormerModel, ScoreInternals, load
from .settings import read_settings

__all__ = ["DoseFormerModel", "ScoreInternals", "fit", "load", "read_settings", "refit"]
