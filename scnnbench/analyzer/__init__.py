"""Exact operation, parameter and memory counts of layer lists, PyTorch models and ONNX files."""
