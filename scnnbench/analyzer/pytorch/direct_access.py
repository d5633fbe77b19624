"""Detecting accesses to a tensor's memory that bypass the dispatcher."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from scnnbench.analyzer.formulas import UNCOUNTED
from scnnbench.analyzer.pytorch.recorder import Recorder, ValuesRequiredError
from scnnbench.analyzer.pytorch.tensor_tracker import TensorTracker
from scnnbench.analyzer.trace import OpRecord

_DATA_EXPORT_METHODS = frozenset({"numpy", "__array__", "__dlpack__", "data_ptr", "tolist"})


class DirectAccessMode(TorchFunctionMode):
    """Intercepts `numpy()`, `data_ptr()` and the like, and access to `data` and `requires_grad`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tensors = getattr(func, "__name__", ""), self.recorder.tensors
        if name in _DATA_EXPORT_METHODS:
            self._record_data_export(name, args[0])
        elif name in ("__set__", "requires_grad_"):
            attribute = func.__self__.__name__ if name == "__set__" else "requires_grad"
            if attribute in ("data", "requires_grad") and _is_external(args[0], tensors):
                previous = getattr(args[0], attribute)
                self.recorder.undo_actions.append(lambda: setattr(args[0], attribute, previous))
                result = func(*args, **(kwargs or {}))
                is_activation = not isinstance(args[0], torch.nn.Parameter)
                tensors.register_external(args[0], is_activation)
                return result
        result = func(*args, **(kwargs or {}))
        if name == "__get__" and getattr(func.__self__, "__name__", "") == "data":
            tensors.detach(result)
        return result

    def _record_data_export(self, method_name: str, tensor: torch.Tensor) -> None:
        recorder, tensors = self.recorder, self.recorder.tensors
        is_activation = tensors.get_storage(tensor).allocation.is_activation
        if not tensors.has_values(tensor) and (is_activation or method_name != "data_ptr"):
            raise ValuesRequiredError
        if method_name != "data_ptr":
            recorder.record_value_access([tensor])
        if is_activation and tensor.is_floating_point() and method_name != "tolist":
            # NumPy or a directly launched kernel can now do work that is not recorded.
            op_name, reads = f"Tensor.{method_name}", [tensors.get_info(tensor)]
            recorder.ops.append(OpRecord(recorder.layer, op_name, UNCOUNTED, reads, []))


def _is_external(tensor: torch.Tensor, tensors: TensorTracker) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensors.get_storage(tensor).is_external
