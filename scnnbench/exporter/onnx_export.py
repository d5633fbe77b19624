"""Worker-side export of a PyTorch model to an fp32 ONNX file."""

import ast
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from scnnbench.backends.onnxruntime.model import create_session, run_session
from scnnbench.backends.output_check import check_outputs, get_unusable_reason
from scnnbench.backends.pytorch.model import LoadedModel, list_tensors, load_payload, to_arrays
from scnnbench.backends.workers.config import ModelPayload, Reference, get_batch_size, resize_batch
from scnnbench.errors import JobError
from scnnbench.exporter.batch_guards import find_batch_restriction
from scnnbench.exporter.error_messages import is_data_dependent, translate_export_error
from scnnbench.models.layers.to_onnx import OPSET, build_onnx

EXAMPLE_BATCH_SIZE = 2  # torch specializes a size of 1
CHECKED_BATCH_SIZES = (1, 3)


class _FlatTensorWrapper(nn.Module):
    """Takes and returns flat tuples of tensors, in the order of a `Reference`."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self.inner = model.module
        self.training = False
        leaves, self.tree_spec = pytree.tree_flatten(model.inputs)
        self.constants = {
            index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)
        }

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves: list[Any] = list(tensors)
        for index, constant in self.constants.items():
            leaves.insert(index, constant)
        args, kwargs = pytree.tree_unflatten(leaves, self.tree_spec)
        return tuple(list_tensors(self.inner(*args, **kwargs)))


class _CallRecorder(TorchFunctionMode):
    """Records the torch functions that a forward pass calls, which shows its control flow."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if list_tensors(result):
            self.calls.append(func)
        return result


class _DataDependenceDetector(TorchDispatchMode):
    """Detects operators that turn tensor values into a shape or a Python number."""

    supports_higher_order_operators = True
    is_detected = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
        self.is_detected |= not tags.isdisjoint(getattr(func, "tags", ()))
        return func(*args, **(kwargs or {}))


def write_onnx(payload: ModelPayload, path: Path) -> str | None:
    """Write the file with a dynamic batch dimension if it is valid at every batch size, and
    return None. Otherwise write it at the input's batch size, and return the reason."""
    torch.set_num_threads(1)
    model = load_payload(payload)
    if payload.model.is_layer_list:
        weights = {name: value.numpy() for name, value in model.module.state_dict().items()}
        onnx.save(build_onnx(payload.model, weights), path)
        return None
    tensors = tuple(list_tensors(model.inputs))
    with torch.no_grad():
        with _DataDependenceDetector() as detector:
            outputs = model.forward()
        options: dict[str, Any] = {
            "input_names": _infer_tensor_names(model.inputs, "input"),
            "output_names": _infer_tensor_names(outputs, "output"),
            "opset_version": OPSET,
            "verbose": False,
        }
        try:
            if isinstance(model.module, torch.jit.ScriptModule):
                torch.onnx.export(model.module, tensors, path, dynamo=False, **options)
                return "the TorchScript exporter has no shape guards to validate other sizes"
            module = _FlatTensorWrapper(model)
            export_static = cache(lambda: torch.onnx.export(module, tensors, **options))
            if detector.is_detected:  # likely to fail, and static tracing fails much sooner
                export_static()
            if reason := _export_dynamic(module, tensors, path, options):
                _save_program(export_static(), path)
            return reason
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise translate_export_error(error, model.module) from error


def _export_dynamic(
    module: nn.Module, tensors: tuple[torch.Tensor, ...], path: Path, options: dict[str, Any]
) -> str | None:
    """Return why the batch dimension cannot be dynamic, or write the file and return None."""
    is_batched = [tensor.shape[:1] == (get_batch_size(tensors),) for tensor in tensors]

    def resize_inputs(batch_size: int) -> tuple[torch.Tensor, ...]:
        return tuple(
            resize_batch(tensor, batch_size if batched else None).clone()
            for tensor, batched in zip(tensors, is_batched, strict=True)
        )

    shapes = (tuple({0: "batch"} if batched else None for batched in is_batched),)
    example = resize_inputs(EXAMPLE_BATCH_SIZE)
    try:
        program: Any = torch.onnx.export(module, example, dynamic_shapes=shapes, **options)
    except Exception as error:
        if is_data_dependent(error):  # a static batch size would fail in the same way
            raise
        return "the model cannot be traced with a symbolic batch size"
    inputs = zip(program.model.graph.inputs, is_batched, strict=True)
    if any(isinstance(value.shape[0], int) for value, batched in inputs if batched):
        return "the model's code uses the batch size as a constant"
    if guard := find_batch_restriction(program.exported_program):
        return f"the traced graph requires {guard}"
    _save_program(program, path)
    with _CallRecorder() as recorder:
        module(*example)
    for batch_size in CHECKED_BATCH_SIZES:
        if not _is_equivalent(module, path, resize_inputs(batch_size), recorder.calls):
            return f"the traced graph differs from the model at batch {batch_size}"
    return None


def _is_equivalent(
    module: nn.Module, path: Path, tensors: tuple[torch.Tensor, ...], traced_calls: list[Any]
) -> bool:
    """Return whether `module` takes the traced control flow on `tensors`, and the file at `path`
    returns its outputs. torch.export assumes without a guard that a symbolic size is not 1."""
    arrays, rng_state = to_arrays(tensors), torch.get_rng_state()
    try:
        with _CallRecorder() as recorder:
            outputs = module(*tensors)
        actual = run_session(create_session(path, 1), arrays)
    except Exception:  # the model or the file does not support this batch size
        return False
    expected = to_arrays(outputs)
    reason = get_unusable_reason(expected, is_random=not rng_state.equal(torch.get_rng_state()))
    try:
        check_outputs(actual, Reference(arrays, expected, "torch fp32", reason), "fp32")
    except JobError:
        return False
    has_equal_shapes = [array.shape for array in actual] == [array.shape for array in expected]
    return has_equal_shapes and recorder.calls == traced_calls


def _save_program(program: Any, path: Path) -> None:
    _rename_nodes(program.model.graph)
    program.save(path)


def _infer_tensor_names(tree: Any, stem: str) -> list[str]:
    """Return the tensors' keywords or dict keys if all have one, or else names from `stem`."""
    paths = [
        path for path, leaf in pytree.tree_leaves_with_path(tree) if isinstance(leaf, torch.Tensor)
    ]
    keys = [getattr(path[-1], "key", None) if path else None for path in paths]
    if all(isinstance(key, str) for key in keys) and len(set(keys)) == len(keys):
        return list(map(str, keys))
    return [stem] if len(keys) == 1 else [f"{stem}_{index}" for index in range(len(keys))]


def _rename_nodes(graph: Any) -> None:
    """Name each node after its module, and clear its metadata, which contains local paths."""
    name_counts: Counter[str] = Counter()
    for node in graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module_name = scopes[-2] if len(scopes) > 1 else ""
        if node.op_type.startswith("Conv") and node.inputs[1].name.endswith(".weight"):
            # The scope can be that of a batch norm that was folded into the convolution.
            module_name = node.inputs[1].name.removesuffix(".weight")
        stem = module_name.removeprefix("inner").lstrip(".") or node.op_type
        name_counts[stem] += 1
        node.name = stem if name_counts[stem] == 1 else f"{stem}#{name_counts[stem]}"
        node.metadata_props.clear()
