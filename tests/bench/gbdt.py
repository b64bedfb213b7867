"""CPU time of one score by the shipped GBDT bundle, leading factors included."""

from time import process_time

import numpy as np

from periop.models.bundle import Bundle
from periop.models.inputs import Inputs
from periop.schemas.timeline import Phase

SCORES = 2_048


def main():
    model, random, batch = Bundle.read("shipped:death-30d").model(), np.random.default_rng(0), []
    for _ in range(SCORES):
        numbers = {"age_years": (18, 95), "asa": (1, 5), "emergency": (0, 2), "lab:egfr": (10, 140)}
        facts = {name: float(random.integers(*span)) for name, span in numbers.items()}
        static = model.spec.static(facts)
        batch.append(Inputs("op", None, 0, Phase.BOOKED, facts, static, np.empty((0, 0)), 0, 0, 0, False, {}))

    def report(name, size, score):
        began = process_time()
        for first in range(0, SCORES, size):
            score(batch[first : first + size])
        print(f"{name}: {(process_time() - began) / SCORES * 1_000:.3f} ms a score")

    def shapley(some):
        model.booster.predict(model.features.matrix(some), pred_contrib=True, num_threads=1)

    report("alone", 1, model.predict)
    report("in batches of 256", 256, model.predict)
    report("LightGBM's Shapley values, in batches of 256", 256, shapley)


if __name__ == "__main__":
    main()
