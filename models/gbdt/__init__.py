"""NL-SRC (Liu et al. 2021): gradient-boosted trees on facts and running summaries."""

from .model import GbdtModel
from .training import fit, refit

__all__ = ["GbdtModel", "fit", "refit"]
