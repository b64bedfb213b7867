"""The archive: its tables, migrations, reads and writes."""
