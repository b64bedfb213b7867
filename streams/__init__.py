"""The engine, and the Faust agents around it."""
