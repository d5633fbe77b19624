"""ONNX Runtime. No module in this package imports torch."""
