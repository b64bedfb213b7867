"""Text in a CSV file that a spreadsheet will not run as a formula."""

_RISKY = ("=", "+", "-", "@", "\t", "\r", "\n", " ", "'")


def as_text(cell: str) -> str:
    return f"'{cell}" if cell.startswith(_RISKY) else cell


def from_text(cell: str) -> str:
    """Undoes `as_text`."""
    return cell.removeprefix("'")
