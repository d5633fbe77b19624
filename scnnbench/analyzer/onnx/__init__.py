"""The reader for ONNX files. It does not import torch or load the weights."""
