"""Command line, settings, demo and board."""
