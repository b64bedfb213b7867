"""Archived operations as tables for other tools, and back again with the same scores."""
