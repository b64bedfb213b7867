"""How clinicians write a yes or no, a grade and an ASA class, in a table or in a message. In lower case."""

from ..schemas.his import Assessment, Urgency

YES_OR_NO = {
    **dict.fromkeys(("1", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n"), False),
}
GRADES = {
    word: grade
    for grade, roman in enumerate(("i", "ii", "iii", "iv", "v", "vi"), 1)
    for word in (roman, str(grade))
}
"""One to six, in Roman or Arabic numerals."""
ASA_CLASSES = {
    f"{prefix}{word}{suffix}": Assessment(grade, urgency)
    for word, grade in GRADES.items()
    for prefix in ("", "asa")
    for suffix, urgency in (("", Urgency.UNKNOWN), ("e", Urgency.URGENT))
}
"""Such as `3`, `iii` or `asa3e`, where `e` marks an emergency. They have no spaces or hyphens."""
