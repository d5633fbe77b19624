"""Converting a failed forward pass into an error that names the layer and its input."""

import traceback
from pathlib import Path

import torch
from torch import nn

from scnnbench.analyzer.pytorch.module_tracker import ModuleTracker
from scnnbench.analyzer.pytorch.recorder import FailedOperator
from scnnbench.errors import InputError, UserCodeError
from scnnbench.models.layers.types import format_shape
from scnnbench.models.pytorch.programs import ExampleInputs
from scnnbench.models.signatures import get_signature
from scnnbench.models.spec import ModelSpec
from scnnbench.models.user_errors import describe_error, format_user_frames


def check_forward_signature(module: nn.Module, example: ExampleInputs, model: ModelSpec) -> None:
    """Raise InputError if `example` does not match the signature of the module's `forward`."""
    forward = getattr(getattr(module, "_orig_mod", module), "forward", None)
    if forward is None:
        raise InputError(f"{model.name} has no forward method.")
    try:
        signature = get_signature(forward, follow_wrapped=False)
        signature.bind(*example[0], **example[1])
    except ValueError:  # TorchScript methods have no Python signature
        return
    except TypeError as error:
        if not module._forward_pre_hooks or isinstance(module, torch.fx.GraphModule):
            raise InputError(
                f"{model.name} takes ({', '.join(signature.parameters)}): {error}. Pass one "
                "--input per parameter, in order or as name=SHAPE."
            ) from None


def to_input_error(
    error: BaseException, tracker: ModuleTracker, model: ModelSpec, lacks_batch: bool
) -> InputError:
    """Return an InputError for `error`, which the forward pass of `model` raised."""
    if isinstance(error, InputError):
        return error
    op, call = tracker.recorder.failed_operator, tracker.failed_call
    name, layer_inputs = call[1:] if call and call[0] is error else ("", [])
    # TorchScript replaces the operator's exception with its own.
    if op and op.error is not error and "TorchScript" not in str(error):
        op = None
    hint = _format_hint(model, op, lacks_batch)
    if op is None and not _is_torch_input_error(error):
        return UserCodeError(f"{describe_error(error)}\n{hint}".rstrip())
    if op and op.layer != name:
        name, layer_inputs = op.layer, op.inputs
    module = tracker.submodules[name]
    location = f"Layer {name} ({tracker.get_type_name(name)})" if name else model.name
    shapes = " and ".join(map(_format_tensor_shape, (op.inputs if op else layer_inputs)[:2]))
    operation = f"{op.name.partition('::')[2]} of {shapes}" if op else f"the input {shapes}"
    expected = _format_expected_shape(module, layer_inputs[0]) if layer_inputs else None
    if expected is not None and not lacks_batch:
        actual = _format_tensor_shape(layer_inputs[0])
        cause = f"{location} expects {expected}, not {actual} ({operation})."
    else:
        cause = f"{location} failed on {operation}: {_summarize_error(op.error if op else error)}."
    lines = [f"{cause} {hint or 'Check the input shape.'}"]
    if not type(module).__module__.startswith("torch."):  # the call is in user code
        lines += format_user_frames(error)
    return InputError("\n".join(lines))


def _is_torch_input_error(error: BaseException) -> bool:
    """Return whether `error` comes from the input validation of a torch.nn layer."""
    filename = traceback.extract_tb(error.__traceback__)[-1].filename
    is_validation_error = isinstance(error, ValueError | RuntimeError | AssertionError | IndexError)
    is_in_torch_nn = Path(filename).is_relative_to(Path(nn.__file__).parent)
    return is_validation_error and is_in_torch_nn and not isinstance(error, NotImplementedError)


def _summarize_error(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")[:300]


def _format_tensor_shape(tensor: torch.Tensor) -> str:
    return "a nested tensor" if tensor.is_nested else format_shape(tensor.shape) or "a scalar"


def _format_expected_shape(module: nn.Module, tensor: torch.Tensor) -> str | None:
    """Return the shape of `tensor` with its channel or feature dimension corrected.

    Return None if that dimension is already correct, or if the module does not declare it.
    """
    shape = list(tensor.shape)
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return None
    if isinstance(module, nn.modules.conv._ConvNd) and len(shape) > len(module.kernel_size):
        shape[-len(module.kernel_size) - 1] = module.in_channels
    elif isinstance(module, nn.Linear) and shape:
        shape[-1] = module.in_features
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase) and shape:
        shape[-1] = module.input_size
    elif isinstance(module, nn.modules.batchnorm._NormBase) and len(shape) > 1:
        shape[1] = module.num_features
    return format_shape(tuple(shape)) if shape != list(tensor.shape) else None


def _format_hint(model: ModelSpec, op: FailedOperator | None, lacks_batch: bool) -> str:
    if lacks_batch:
        options = " ".join(
            f"--input {model_input.with_batch_added()}" for model_input in model.inputs
        )
        return f"The input lacks its batch dimension: try {options}."
    untyped_inputs = [model_input for model_input in model.inputs if model_input.dtype is None]
    if op and "embedding" in op.name and untyped_inputs:
        return f"The layer expects integer indices: try --input {untyped_inputs[0]}:int64."
    return ""
