"""Replay, training sets and reports."""
