"""Each paper's tables, on the data at hand."""
