"""A seeded simulator of a theatre suite. Nothing in it was fitted to real patients."""

from .suite import SimulatedOperation, Suite

__all__ = ["SimulatedOperation", "Suite"]
