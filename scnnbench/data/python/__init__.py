"""Datasets that are Python objects. torch is never imported: its objects imply it is loaded."""
