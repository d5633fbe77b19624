"""Plotting functions. They take plain values and do not depend on the record types."""
