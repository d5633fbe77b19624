"""Building and loading PyTorch models."""
