"""Resolving, identifying and building the model that a MODEL argument specifies."""
