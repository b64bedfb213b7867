"""Model inputs, DoseFormer, the patient graph, GBDT, bundles, fitting and metrics."""
