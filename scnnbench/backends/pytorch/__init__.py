"""PyTorch in eager mode, with torch.compile and with CUDA graphs."""
