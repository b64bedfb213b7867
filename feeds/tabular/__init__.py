"""The one reader of CSV, xlsx and Parquet tables, as people really save them.

Nothing is guessed: a cell that cannot be read is a `Fault` with its row, and a spelling that could mean two
things stops the read until `Dialect` settles it.
"""

from .cells import Dialect
from .files import read_table
from .table import Column, Fault, Table

__all__ = ["Column", "Dialect", "Fault", "Table", "read_table"]
