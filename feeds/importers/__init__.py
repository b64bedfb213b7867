"""Files to recordings. Each importer takes paths and an `Intake`, and yields operations in order of time."""
