"""Classifying a dataset's images on a backend, for `evaluate`, `profile` and `export`."""
