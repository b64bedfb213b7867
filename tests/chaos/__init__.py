"""Workers under seeded faults, and an outside checker. `make chaos` runs it."""
