"""Export to ONNX, and quantization."""
