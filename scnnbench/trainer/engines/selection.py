"""Selection of the precision and the engine for a training run."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from scnnbench.errors import InputError
from scnnbench.models.spec import ModelSpec
from scnnbench.system.torch_settings import has_bf16, has_triton, set_tf32
from scnnbench.trainer.classifier import build_classifier, check_batch_size
from scnnbench.trainer.engines.cuda_graph import CudaGraphEngine
from scnnbench.trainer.engines.eager import EagerEngine
from scnnbench.trainer.engines.protocol import Engine, seed_torch
from scnnbench.trainer.freezing import freeze_layers
from scnnbench.trainer.head import find_head
from scnnbench.trainer.recipes import Recipe


def select_precision(requested: str, device: str, recipe_name: str | None = None) -> str:
    """Resolve the `--precision` option.

    Args:
        requested: "auto", "fp32" or "bf16".
        device: "cpu" or "cuda".
        recipe_name: The run's recipe. "auto" is bf16 if the device supports it, but fp32 for the
            `paper` recipe, whose accuracy has not been reproduced in bf16.

    Returns:
        "fp32" or "bf16".

    Raises:
        InputError: bf16 is requested on a device without bf16 instructions.

    Example:
        >>> select_precision("auto", "cpu", "paper")
        'fp32'
    """
    if requested == "bf16" and not has_bf16(device):
        raise InputError(f"Detected no bf16 instructions on {device}. Use --precision fp32.")
    if requested != "auto":
        return requested
    return "bf16" if has_bf16(device) and recipe_name != "paper" else "fp32"


def create_engine(
    model: ModelSpec,
    example: Tensor,
    recipe: Recipe,
    precision: str,
    seed: int,
    requested_engine: str,
    class_names: Sequence[str] | None = None,
) -> Engine:
    """Build the model's module, and the engine that trains it.

    Args:
        model: The model, at the dataset's image shape and class count.
        example: A full batch of scaled images, on the training device.
        recipe: The optimizer's settings and the batch size.
        precision: "fp32" or "bf16".
        seed: The seed of the weight initialization.
        requested_engine: "auto", "stock" or "triton".
        class_names: The dataset's classes, if the model's head is to be adapted to them.

    Returns:
        The engine, with its kernels compiled.

    Raises:
        InputError: The model is not a trainable classifier, or the engine is unavailable.

    Example:
        >>> from scnnbench.models.resolve import resolve_model
        >>> images = torch.randn(4, 1, 28, 28)
        >>> engine = create_engine(resolve_model("lenet5"), images, Recipe(), "fp32", 0, "stock")
        >>> engine.infer(images).shape
        torch.Size([4, 10])
    """
    if requested_engine == "triton":
        _check_triton_requirements(model, example, recipe)
    seed_torch(seed, example.device.type)
    thread_count = torch.get_num_threads()
    module = build_classifier(model, example[:2], class_names)
    # The model's code may have changed these global settings on import.
    torch.set_num_threads(thread_count)
    set_tf32(False)
    check_batch_size(model, len(example))
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    head = find_head(module, example[:2]) if recipe.freeze or recipe.head_rate_factor != 1 else []
    if recipe.freeze:
        freeze_layers(module, recipe.freeze, head)
    create_eager_engine = partial(EagerEngine, module, example, recipe, dtype, head)
    if requested_engine == "stock" or not model.is_layer_list:
        return create_eager_engine()
    # "auto" does not select the Triton engine until that has been validated on a GPU.
    if example.is_cuda and requested_engine == "auto":
        return CudaGraphEngine("cuda-graph", create_eager_engine(), example)
    if example.is_cuda:
        from scnnbench.trainer.engines.triton.engine import TritonEngine

        return CudaGraphEngine(
            "triton", TritonEngine(module, model.infer_shapes(), recipe, dtype), example
        )
    if not _has_fused_kernels(recipe):
        return create_eager_engine()
    from scnnbench.trainer.engines.cpu.engine import CpuEngine  # numba is slow to import

    engine = CpuEngine(module, model.infer_shapes(), recipe, dtype)
    engine.compile_kernels(example[:2])
    return engine


def _has_fused_kernels(recipe: Recipe) -> bool:
    """Return whether the `tuned` and `triton` engines implement the recipe's update."""
    return recipe.optimizer != "adamw" and not recipe.freeze and recipe.head_rate_factor == 1


def _check_triton_requirements(model: ModelSpec, example: Tensor, recipe: Recipe) -> None:
    if not model.is_layer_list:
        requirement = "a layer list"
    elif not _has_fused_kernels(recipe):
        requirement = "the optimizer sgd or adam, a head_rate_factor of 1 and no --freeze"
    elif not example.is_cuda:
        requirement = "--device cuda"
    elif not has_triton():
        requirement = "Triton, an Ampere or later GPU, a C compiler and Python's headers"
    else:
        return
    raise InputError(f"The triton engine needs {requirement}. Use --engine auto.")
