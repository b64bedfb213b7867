"""Text in a CSV file that a spreadsheet will not run as a formula."""

_RISKY = ("=", "+", "-", "@", "\t", "\r", "\n", " ", "'")


def as_text(cell: str) -> str:
    """The cell, behind an apostrophe if it could be taken for a formula or already starts with one."""
    return f"'{cell}" if cell.startswith(_RISKY) else cell


def from_text(cell: str) -> str:
    """The cell as it was before `as_text`."""
    return cell.removeprefix("'")
