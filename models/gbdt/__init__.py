"""NL-SRC (Liu et al. 2021): gradient-boosted trees on facts and running summaries."""

from .model import GbdtModel, load
from .settings import read_settings
from .training import fit, refit

__all__ = ["GbdtModel", "fit", "load", "read_settings", "refit"]
