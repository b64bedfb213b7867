"""Archived operations, run through the engine again."""
