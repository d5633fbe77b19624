"""The reader for PyTorch models.

It first runs the model with shapes only, and runs it with real arithmetic only if that fails.
"""

import sys
import warnings
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, replace
from math import inf

import torch
from torch import nn

from scnnbench.analyzer.pytorch.direct_access import DirectAccessMode
from scnnbench.analyzer.pytorch.example_inputs import create_example, materialize_meta_inputs
from scnnbench.analyzer.pytorch.failures import check_forward_signature, to_input_error
from scnnbench.analyzer.pytorch.module_tracker import ModuleTracker
from scnnbench.analyzer.pytorch.operators import iter_tensors
from scnnbench.analyzer.pytorch.recorder import MAX_COMPUTED_ELEMENTS, Recorder, ValuesRequiredError
from scnnbench.analyzer.pytorch.state_guard import preserve_module_state
from scnnbench.analyzer.trace import Trace
from scnnbench.errors import InputError
from scnnbench.models.inputs import InputSpec, describe_inputs
from scnnbench.models.pytorch.loading import load_module, load_module_or_meta, make_example_inputs
from scnnbench.models.pytorch.memory import check_memory_available
from scnnbench.models.pytorch.programs import ExampleInputs
from scnnbench.models.spec import ModelSpec


@dataclass
class _TraceFailure:
    error: BaseException
    tracker: ModuleTracker


def read_torch(model: ModelSpec, example: ExampleInputs | None = None) -> Trace:
    """Return the trace of one forward pass on `example`, or on inputs generated from `model`."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        module, has_weights = load_module_or_meta(model)
        if example is None and not model.inputs:
            example = make_example_inputs(model)
        return _trace_module(module, has_weights, model, example)


def _trace_module(
    module: nn.Module, has_weights: bool, model: ModelSpec, example: ExampleInputs | None
) -> Trace:
    inputs = example or create_example(module, model, MAX_COMPUTED_ELEMENTS)
    check_forward_signature(module, inputs, model)
    result = _record_forward_pass(module, inputs, shapes_only=True)
    if isinstance(result, Trace):
        return result
    # Meta kernels only approximate the real ones, so retry with values before reporting an error.
    meta_failure = result
    try:
        check_memory_available(
            2 * _get_max_output_bytes(meta_failure), "Its activations", "Use a smaller input."
        )
        module = module if has_weights else load_module(model)
        inputs = (
            materialize_meta_inputs(example, module)
            if example
            else create_example(module, model, inf)
        )
    except InputError as memory_error:
        if isinstance(meta_failure.error, ValuesRequiredError | NotImplementedError):
            raise InputError(
                f"{_describe_value_dependence(meta_failure, model)} {memory_error}"
            ) from None
    else:
        result = _record_forward_pass(module, inputs, shapes_only=False)
        if isinstance(result, _TraceFailure) and "grad" in str(result.error):
            result = _record_forward_pass(module, inputs, shapes_only=False, autograd=True)
    if isinstance(result, Trace):
        return result
    if isinstance(result.error, ValuesRequiredError):
        raise InputError(
            f"{_describe_value_dependence(result, model)} "
            "Pass a module whose weights are not on the meta device."
        )
    lacks_batch = _lacks_batch(module, model, result)
    raise to_input_error(result.error, result.tracker, model, lacks_batch) from None


def _record_forward_pass(
    module: nn.Module, example: ExampleInputs, shapes_only: bool, autograd: bool = False
) -> Trace | _TraceFailure:
    recorder = Recorder(shapes_only)
    args, kwargs = example
    trace = Trace(inputs=_format_inputs(example), ops=recorder.ops)
    with preserve_module_state(module), redirect_stdout(sys.stderr):
        tracker = ModuleTracker(module, recorder)
        # A lazy module's first call also initializes its weights, so the second call is recorded.
        is_lazy = any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))
        try:
            for _ in range(1 + is_lazy):
                recorder.ops.clear()
                tracker.called_layers.clear()
                tracker.register_parameters()
                for tensor in iter_tensors(example):
                    recorder.tensors.register_external(tensor, is_activation=True)
                with ExitStack() as stack:
                    if not autograd:
                        # Autograd would decompose linear, attention and recurrent layers into
                        # device-specific operators.
                        stack.enter_context(torch._C._AutoDispatchBelowAutograd())
                    stack.enter_context(recorder)
                    stack.enter_context(DirectAccessMode(recorder))
                    result = module(*args, **kwargs)
            trace.outputs = [recorder.tensors.get_info(tensor) for tensor in iter_tensors(result)]
            tracker.populate_trace(trace)
            trace.notes += recorder.list_notes()
        except (Exception, ValuesRequiredError, SystemExit) as error:
            return _TraceFailure(error, tracker)
        finally:
            with torch.inference_mode(False), torch.no_grad():
                for undo in reversed(recorder.undo_actions):
                    undo()
    return trace


def _format_inputs(example: ExampleInputs) -> list[str]:
    arguments = [(None, example[0]), *example[1].items()]
    return [
        str(
            replace(
                model_input,
                name=name,
                dtype=None if model_input.dtype == "float32" else model_input.dtype,
            )
        )
        for name, value in arguments
        for tensor in iter_tensors(value)
        if not tensor.is_nested
        for model_input in describe_inputs(tensor)
    ]


def _get_max_output_bytes(failure: _TraceFailure) -> int:
    ops = failure.tracker.recorder.ops
    return max((tensor.nbytes for op in ops for tensor in op.writes), default=0)


def _describe_value_dependence(failure: _TraceFailure, model: ModelSpec) -> str:
    layer = failure.tracker.failed_call[1] if failure.tracker.failed_call else ""
    location = f"Layer {layer} of {model.name}" if layer else model.name
    return f"{location} depends on tensor values, so it cannot be counted from shapes alone."


def _lacks_batch(module: nn.Module, model: ModelSpec, failure: _TraceFailure) -> bool:
    """Return whether the model accepts its inputs after a batch dimension of 1 is prepended."""
    if not model.inputs or model.is_exported_graph:
        return False
    batched = replace(model, inputs=tuple(map(InputSpec.with_batch_added, model.inputs)))
    result = _record_forward_pass(
        module, create_example(module, batched, MAX_COMPUTED_ELEMENTS), shapes_only=True
    )
    if isinstance(result, Trace):
        return True
    batched_op_count, op_count = (len(run.tracker.recorder.ops) for run in (result, failure))
    return isinstance(result.error, ValuesRequiredError) and batched_op_count > op_count
