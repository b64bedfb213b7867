"""Helpers that tests share: made-up data, real servers and outside validators."""
