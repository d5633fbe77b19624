"""Code that the CPU and Triton engines share: pattern matching, flat weights and ATen stages."""
