"""Isolated worker processes in which a backend runs."""
