"""Finding the operation for inputs that name only a location or a patient."""

from .core import Matched, Matcher
from .settings import MatchingSettings

__all__ = ["Matched", "Matcher", "MatchingSettings"]
