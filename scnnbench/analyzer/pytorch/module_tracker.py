"""Attributing each recorded operator and each parameter to its module."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from scnnbench.analyzer.custom import CUSTOM_FORMULAS
from scnnbench.analyzer.formulas import UNCOUNTED
from scnnbench.analyzer.pytorch.operators import iter_tensors
from scnnbench.analyzer.pytorch.recorder import Recorder, is_recording_gradients
from scnnbench.analyzer.pytorch.stored_weights import (
    MKLDNN_BIAS_NOTE,
    list_mkldnn_weights,
    list_packed_weights,
)
from scnnbench.analyzer.pytorch.tensor_tracker import count_elements
from scnnbench.analyzer.trace import LayerInfo, OpRecord, Trace


class ModuleTracker:
    """Intercepts the calls of `root` and of its submodules.

    Use it inside `preserve_module_state`, which removes the interceptors on exit.
    """

    def __init__(self, root: nn.Module, recorder: Recorder) -> None:
        self.root, self.recorder = root, recorder
        self._thread_id = threading.get_ident()
        self.submodules = dict(_iter_layers(root))
        self.called_layers: dict[str, LayerInfo] = {}
        # The last exception, and the name and inputs of the innermost module that raised it.
        self.failed_call: tuple[BaseException, str, list[torch.Tensor]] | None = None
        for name, module in self.submodules.items():
            # Module.__call__ calls this attribute if it is set. Unlike a hook, it works on
            # TorchScript modules, and it overrides the result of `module.compile()`.
            vars(module)["_compiled_call_impl"] = partial(self._call_module, name, module)

    def register_parameters(self) -> None:
        for name, tensor in self._iter_parameters():
            if not nn.parameter.is_lazy(tensor):
                self.recorder.tensors.register_external(tensor, is_activation=False, owner=name)

    def get_type_name(self, name: str) -> str:
        module = self.submodules[name]
        is_script = isinstance(module, torch.jit.ScriptModule)
        return str(module.original_name if is_script else module._get_name())

    def populate_trace(self, trace: Trace) -> None:
        """Set the layers and parameter counts of `trace`.

        Layers are ordered by their first call. Layers that were never called come last.
        """
        last_ops = {op.layer: op for op in trace.ops}
        trace.layers = self.called_layers
        for name in dict.fromkeys([*last_ops, *self.submodules]):
            if name not in trace.layers:
                op = last_ops.get(name)
                shape = op.writes[0].shape if op and op.writes else None
                trace.layers[name] = LayerInfo(
                    self.get_type_name(name), int(name in last_ops), shape
                )
        for name, tensor in [*self._iter_parameters(), *self._iter_stored_weights(trace)]:
            if not nn.parameter.is_lazy(tensor):
                trace.layers[name].params += count_elements(tensor)
                trace.trainable_params += count_elements(tensor) * tensor.requires_grad
                trace.weight_bytes += tensor.numel() * tensor.element_size()
        root: Any = self.root
        if isinstance(root, torch.jit.RecursiveScriptModule) and not root._c.hasattr("training"):
            self._count_frozen_weights(trace)
            if "prim::mkldnn_convolution" in str(root.graph):  # it bypasses the dispatcher
                trace.ops.append(OpRecord("", "prim::mkldnn_convolution", UNCOUNTED, [], []))
        if any(map(nn.parameter.is_lazy, self.root.parameters())):
            trace.notes.append("A lazy module never ran, so its parameters are not counted.")

    def _iter_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path, tensor in self.root.named_parameters():
            while path and path not in self.submodules:
                path = path.rpartition(".")[0]
            yield path, tensor

    def _iter_stored_weights(self, trace: Trace) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the weights that are not parameters, each with the name of its layer."""
        for name, module in self.submodules.items():
            buffers, excludes_bias = list_mkldnn_weights(module)
            if excludes_bias and MKLDNN_BIAS_NOTE not in trace.notes:
                trace.notes.append(MKLDNN_BIAS_NOTE)
            yield from ((name, weight) for weight in (*list_packed_weights(module), *buffers))

    def _count_frozen_weights(self, trace: Trace) -> None:
        """Count the parameters that torch.jit.freeze converted to graph constants."""
        written_allocations = {tensor.allocation for op in trace.ops for tensor in op.writes}
        read_tensors = {tensor.allocation: tensor for op in trace.ops for tensor in op.reads}
        for allocation, tensor in read_tensors.items():
            if (
                not allocation.is_activation
                and allocation not in written_allocations
                and tensor.size > 1
            ):
                trace.layers[""].params += tensor.size
                trace.weight_bytes += tensor.nbytes

    def _call_module(self, name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        if threading.get_ident() != self._thread_id:  # dispatch modes are thread-local
            recorder.ops.append(OpRecord(name, "a call on another thread", UNCOUNTED, [], []))
            return module._call_impl(*args, **kwargs)
        outer_layer = recorder.layer, recorder.layer_is_opaque
        recorder.layer, recorder.layer_is_opaque = name, isinstance(module, _OPAQUE_MODULE_TYPES)
        info = self.called_layers.setdefault(name, LayerInfo("", calls=0))
        first_op_index = len(recorder.ops)
        try:
            result = module._call_impl(*args, **kwargs)
        except BaseException as error:
            if self.failed_call is None or self.failed_call[0] is not error:
                self.failed_call = error, name, list(iter_tensors([args, kwargs]))
            raise
        finally:
            recorder.layer, recorder.layer_is_opaque = outer_layer
        info.calls += 1
        info.type = self.get_type_name(name)
        with torch._C.DisableTorchFunction():
            first_output = next(iter_tensors(result), None)
            info.output_shape = (
                None
                if first_output is None or first_output.is_nested
                else tuple(first_output.shape)
            )
            if CUSTOM_FORMULAS:
                self._apply_formula(name, module, first_op_index, [args, kwargs], result)
        return result

    def _apply_formula(
        self, name: str, module: nn.Module, first_op_index: int, inputs: Any, outputs: Any
    ) -> None:
        """Replace the operators from `first_op_index` with the module's custom formula, if any."""
        module_class = next(
            (
                module_class
                for module_class in type(module).__mro__
                if module_class in CUSTOM_FORMULAS
            ),
            None,
        )
        if module_class is None:
            return
        tensors = self.recorder.tensors
        reads = [tensors.get_info(tensor) for tensor in iter_tensors(inputs)]
        weights = [tensors.get_info(tensor) for tensor in module.parameters()]
        requires_grad = is_recording_gradients() and any(
            tensor.requires_grad for tensor in (*reads, *weights)
        )
        for tensor in iter_tensors(outputs):
            tensors.record_write(tensor, requires_grad, is_activation=True, is_data_dependent=True)
        writes = [tensors.get_info(tensor) for tensor in iter_tensors(outputs)]
        shapes = [tensor.shape for tensor in writes]
        cost = CUSTOM_FORMULAS[module_class].compute_cost(
            module_class.__name__, reads, shapes, module, weights
        )
        self.recorder.ops[first_op_index:] = [
            OpRecord(name, module_class.__name__, cost, reads + weights, writes)
        ]


_OPAQUE_MODULE_TYPES = (torch.jit.ScriptModule, torch.fx.GraphModule)
_INTERNAL_SUBMODULE_NAMES = frozenset(
    {"parametrizations", "_packed_params", "_all_weight_values", "_guards_fn"}
)


def _iter_layers(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the named submodules, except those that only store or derive a layer's weights."""
    for name, module in root.named_modules():
        if _INTERNAL_SUBMODULE_NAMES.isdisjoint(name.split(".")):
            yield name, module
