"""Decoding image files to 8-bit pixels."""
