"""Judging bundles on operations whose outcome is known."""
