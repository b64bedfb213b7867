"""An index of the entries that hold facts. `database.migrate` then describes each operation from them."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    has_facts = sa.text("facts > 0")
    op.create_index(
        "ix_journal_facts",
        "journal",
        ["operation_id"],
        postgresql_where=has_facts,
        sqlite_where=has_facts,
        if_not_exists=True,
    )
