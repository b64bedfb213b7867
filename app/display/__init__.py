"""What people and other programs are shown: tables, wording and documents."""
