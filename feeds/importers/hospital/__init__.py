"""A hospital's own tables, read as a mapping file says."""

from .mapping import Mapping
from .operations import read_hospital

__all__ = ["Mapping", "read_hospital"]
