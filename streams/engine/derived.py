"""Facts that follow from others. One that was charted itself takes precedence."""

from bisect import bisect_right

from ...models.inputs import Facts, FactValue

_ANAEMIA_GRADES = ("severe", "moderate", "mild", "none")
_NORMAL_HAEMOGLOBIN = {"female": 120, "male": 130}


def derived(facts: Facts) -> dict[str, FactValue]:
    """The BMI, grade of anaemia and eGFR, each where the facts are enough to give it."""
    height_cm = _number(facts, "height_cm")
    weight_kg = _number(facts, "weight_kg")
    age_years = _number(facts, "age_years")
    haemoglobin = _number(facts, "lab:haemoglobin")
    creatinine = _number(facts, "lab:creatinine")
    sex = facts.get("sex")

    found: dict[str, FactValue] = {}
    if height_cm and weight_kg:
        found["bmi"] = weight_kg / (height_cm / 100) ** 2
    if haemoglobin:
        grade = _anaemia_grade(haemoglobin, sex)
        if grade is not None:
            found["grade:anaemia"] = grade
    if creatinine and age_years and age_years >= 18 and sex in ("female", "male"):
        sex_factor = 0.742 if sex == "female" else 1  # MDRD, with no term for race
        found["lab:egfr"] = 175 * (creatinine / 88.4) ** -1.154 * age_years**-0.203 * sex_factor
    return found


def _number(facts: Facts, name: str) -> float | None:
    value = facts.get(name)
    return value if isinstance(value, float) else None


def _anaemia_grade(haemoglobin: float, sex: FactValue | None) -> str | None:
    """The WHO 2011 grade of a haemoglobin in g/L. Without the sex, only a grade that both would get."""
    for_this_sex = [normal for name, normal in _NORMAL_HAEMOGLOBIN.items() if sex == name]
    normals = for_this_sex or _NORMAL_HAEMOGLOBIN.values()
    grades = {bisect_right((80, 110, normal), haemoglobin) for normal in normals}
    return _ANAEMIA_GRADES[grades.pop()] if len(grades) == 1 else None
