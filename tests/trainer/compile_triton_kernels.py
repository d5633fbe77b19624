"""Compile the Triton kernels that the built-in models launch, for a GPU that is not present.

Usage: python compile_triton_kernels.py CAPABILITY, with TRITON_INTERPRET unset.
Prints the name and target architecture of each kernel variant as JSON.
"""

import json
import re
import sys
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from scnnbench.models.layers.parser import BUILTIN_MODELS, read_builtin
from scnnbench.models.layers.to_torch import build_module
from scnnbench.trainer.engines.triton.engine import TritonEngine
from scnnbench.trainer.recipes import Recipe

CASES = [*((name, (1, 28, 28)) for name in BUILTIN_MODELS), ("scnnb", (3, 32, 32))]
CLASS_COUNT = 10


def replace_launches_with_compilation(capability):
    """Return a dict that collects the compiled kernels by hash."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernels, original_run = {}, triton.JITFunction.run

    def compile_only(*args, **kwargs):
        kernel = original_run(*args, **kwargs | {"warmup": True})
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return kernels


def launch_kernels(name, image_shape, dtype):
    layers = read_builtin(name)
    # Tile sizes depend on the recipe's batch size, not on that of the tensors.
    recipe = Recipe(optimizer="adam", batch_size=32) if name.startswith("icnn") else Recipe()
    module = build_module(layers, image_shape, CLASS_COUNT)
    engine = TritonEngine(module, layers.infer_shapes(image_shape, CLASS_COUNT), recipe, dtype)
    images = torch.zeros(2, *image_shape)
    engine.step(images, torch.zeros(2, dtype=torch.int64), 0.1)
    engine.infer(images)


if __name__ == "__main__":
    kernels = replace_launches_with_compilation(int(sys.argv[1]))
    for case, dtype in product(CASES, (torch.float32, torch.bfloat16)):
        launch_kernels(*case, dtype)
    rows = [
        {
            "name": kernel.name,
            "target": re.search(r"\.target (sm_\d+)", kernel.asm["ptx"])[1],
            "cubin_bytes": len(kernel.asm["cubin"]),
            "shared_bytes": kernel.metadata.shared,
        }
        for kernel in kernels.values()
    ]
    print(json.dumps(rows))
