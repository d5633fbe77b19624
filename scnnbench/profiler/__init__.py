"""Timing models in worker processes."""
