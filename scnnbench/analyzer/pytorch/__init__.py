"""The reader for PyTorch models."""
