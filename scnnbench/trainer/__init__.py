"""Training: recipes, the loop, checkpoints and engines."""
