"""How clinicians write a yes or no, a grade and an ASA class, in a table or in a message. In lower case."""

from ..schemas.his import Assessment, Urgency

YES_OR_NO = {
    **dict.fromkeys(("1", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n"), False),
}
GRADES = {
    word: n for n, roman in enumerate(("i", "ii", "iii", "iv", "v", "vi"), 1) for word in (roman, str(n))
}
ASA_CLASSES = {
    f"{before}{word}{after}": Assessment(grade, urgency)
    for word, grade in GRADES.items()
    for before in ("", "asa")
    for after, urgency in (("", Urgency.UNKNOWN), ("e", Urgency.URGENT))
}
"""With no spaces or hyphens."""
