"""TorchScript constructors for tests. From torch 2.16, only private modules export them."""

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["freeze", "script", "trace"]
