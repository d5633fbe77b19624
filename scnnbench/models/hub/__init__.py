"""Models by name: Hugging Face repositories and timm architectures."""
