"""Worker-side loading of a PyTorch module and its inputs, identical in every process."""

import hashlib
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from scnnbench.analyzer.aggregation import Counts
from scnnbench.analyzer.job import count_model
from scnnbench.backends.output_check import get_unusable_reason
from scnnbench.backends.workers.config import (
    ModelPayload,
    Reference,
    get_batch_size,
    read_pickle,
    resize_batch,
    write_pickle,
)
from scnnbench.errors import InputError
from scnnbench.models.pytorch.loading import load_module, make_example_inputs
from scnnbench.models.pytorch.programs import ExampleInputs
from scnnbench.models.user_errors import wrap_user_errors
from scnnbench.system.torch_settings import set_tf32


@dataclass
class LoadedModel:
    module: nn.Module
    inputs: ExampleInputs  # (args, kwargs)

    def forward(self) -> Any:
        return self.module(*self.inputs[0], **self.inputs[1])

    def to(self, device: str, dtype: torch.dtype) -> Self:
        """Move the module in place, and copy the inputs. `dtype` applies to floats only."""

        def copy_input(tensor: torch.Tensor) -> torch.Tensor:
            target_dtype = dtype if tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to(device, target_dtype, copy=True)

        def cast_weight(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        self.module.to(device)
        weights = self.list_weights()
        if any(weight.is_floating_point() and weight.dtype != dtype for weight in weights):
            self.module._apply(cast_weight)
        self.inputs = pytree.tree_map_only(torch.Tensor, copy_input, self.inputs)
        return self

    def list_weights(self) -> list[torch.Tensor]:
        return [*self.module.parameters(), *self.module.buffers()]

    @property
    def has_lazy_weights(self) -> bool:
        return any(nn.parameter.is_lazy(weight) for weight in self.list_weights())


def _set_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def load_payload(payload: ModelPayload, seed: int = 0) -> LoadedModel:
    """Return the model in eval mode and fp32, on the CPU."""
    _set_seed(seed)
    spec = payload.model
    if payload.module_path:
        spec = replace(spec, live=read_pickle(payload.module_path))
    module = load_module(spec)
    if type(module).__name__ == "OptimizedModule":  # the backend decides whether to compile
        module = module.get_submodule("_orig_mod")
    model = LoadedModel(module, _load_inputs(payload))
    with wrap_user_errors():
        module.eval()
    set_tf32(False)  # after the import of the model's code, which may set precision flags
    if any(weight.is_meta for weight in model.list_weights()):
        raise InputError(f"{spec.name} is on the meta device: it has no weights to run with.")
    return model.to("cpu", torch.float32)


def _load_inputs(payload: ModelPayload) -> ExampleInputs:
    if payload.example_path is not None:
        return resize_inputs(read_pickle(payload.example_path), payload.model.batch)
    inputs, images = make_example_inputs(payload.model), payload.images
    tensors = list_tensors(inputs)
    if images is None or len(tensors) != 1 or not tensors[0].is_floating_point():
        return inputs
    return replace_input(inputs, torch.from_numpy(images.load_inputs(np.arange(len(tensors[0])))))


def replace_input(inputs: ExampleInputs, tensor: torch.Tensor) -> ExampleInputs:
    """Return `inputs` with `tensor` instead of their only tensor."""
    new_inputs: ExampleInputs = pytree.tree_map_only(torch.Tensor, lambda _: tensor, inputs)
    return new_inputs


def resize_inputs(inputs: ExampleInputs, batch_size: int | None) -> ExampleInputs:
    resized_inputs: ExampleInputs = pytree.tree_map_only(
        torch.Tensor, lambda tensor: resize_batch(tensor, batch_size), inputs
    )
    return resized_inputs


def list_tensors(tree: Any) -> list[torch.Tensor]:
    """Return the tensor leaves of a pytree."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def to_arrays(tree: Any) -> list[np.ndarray]:
    """Return dense copies of a pytree's tensors, with floats as fp32."""

    def to_array(tensor: torch.Tensor) -> np.ndarray:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy().copy()

    return list(map(to_array, list_tensors(tree)))


def write_reference(payload: ModelPayload, thread_count: int, path: Path) -> int:
    """Write the model's eager fp32 `Reference` to `path`, and return the batch size."""
    torch.set_num_threads(thread_count)
    model = load_payload(payload)
    inputs = to_arrays(model.inputs)
    with torch.no_grad(), wrap_user_errors():
        if model.has_lazy_weights:
            model.forward()  # initializes them, which draws random numbers
        rng_state = torch.get_rng_state()
        output_tree = model.forward()
        outputs = to_arrays(output_tree)
    reason = get_unusable_reason(outputs, is_random=not rng_state.equal(torch.get_rng_state()))
    logits = output_tree.get("logits") if isinstance(output_tree, dict) else None
    indices = (index for index, tensor in enumerate(list_tensors(output_tree)) if tensor is logits)
    write_pickle(Reference(inputs, outputs, "torch fp32", reason, next(indices, None)), path)
    return get_batch_size(inputs)


def compute_output_digest(payload: ModelPayload, seed: int) -> str:
    """Hash the output of the model that is built with `seed`."""
    torch.set_num_threads(1)
    model = load_payload(payload, seed)
    with torch.no_grad(), wrap_user_errors():
        if model.has_lazy_weights:
            model.forward()
        _set_seed(0)  # for a model that draws random numbers in eval mode
        outputs = to_arrays(model.forward())
    return hashlib.sha256(b"".join(array.tobytes() for array in outputs)).hexdigest()


def count_payload(payload: ModelPayload) -> Counts:
    torch.set_num_threads(1)
    return count_model(payload.model, _load_inputs(payload) if payload.example_path else None)
