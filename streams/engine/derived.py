"""Facts that follow from others. One that was charted itself takes precedence."""

from bisect import bisect_right

from ...models.inputs import Facts, FactValue

_ANAEMIA_GRADES = ("severe", "moderate", "mild", "none")
_NORMAL_HAEMOGLOBIN = {"female": 120, "male": 130}


def derived(facts: Facts) -> dict[str, FactValue]:
    height, weight, age, haemoglobin, creatinine = (
        value if isinstance(value := facts.get(name), float) else None
        for name in ("height_cm", "weight_kg", "age_years", "lab:haemoglobin", "lab:creatinine")
    )
    sex, found = facts.get("sex"), dict[str, FactValue]()
    if height and weight:
        found["bmi"] = weight / (height / 100) ** 2
    if haemoglobin:  # WHO 2011. Without the sex, only a grade that both would get.
        limits = [limit for name, limit in _NORMAL_HAEMOGLOBIN.items() if sex == name]
        grades = {
            bisect_right((80, 110, limit), haemoglobin) for limit in limits or _NORMAL_HAEMOGLOBIN.values()
        }
        if len(grades) == 1:
            found["grade:anaemia"] = _ANAEMIA_GRADES[grades.pop()]
    if creatinine and age and age >= 18 and sex in ("female", "male"):  # MDRD, with no term for race
        found["lab:egfr"] = (
            175 * (creatinine / 88.4) ** -1.154 * age**-0.203 * (0.742 if sex == "female" else 1)
        )
    return found
