"""CSV files of labels or pixels."""
