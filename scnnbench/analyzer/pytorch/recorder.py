"""Recording the operators of a forward pass at the dispatcher, which includes functional calls."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from scnnbench.analyzer import formulas
from scnnbench.analyzer.custom import CUSTOM_FORMULAS
from scnnbench.analyzer.pytorch import mac_ops
from scnnbench.analyzer.pytorch.data_dependence import (
    DATA_DEPENDENT_OPERATORS,
    VALUE_READING_OPERATORS,
    format_data_dependence_note,
    list_controlling_tensors,
)
from scnnbench.analyzer.pytorch.operators import (
    OperatorInfo,
    get_operator_info,
    list_tensors,
    replace_tensors,
)
from scnnbench.analyzer.pytorch.shape_rules import to_meta_tensor
from scnnbench.analyzer.pytorch.tensor_tracker import TensorTracker, is_dense
from scnnbench.analyzer.trace import Cost, OpRecord, TensorInfo

# Operators on tensors up to this size are computed, so masks, lengths and indices keep their
# values.
MAX_COMPUTED_ELEMENTS = 2**16
_MAX_REDIRECTED_ELEMENTS = 2**26


class ValuesRequiredError(BaseException):
    """The model reads values that were not computed.

    It derives from BaseException so that the model's own `except Exception` cannot catch it.
    """


class FailedOperator(NamedTuple):
    error: Exception
    name: str
    inputs: list[torch.Tensor]
    layer: str


class Recorder(TorchDispatchMode):
    """Records each dispatched operator with its cost.

    With `shapes_only`, operators that have MACs or large inputs compute only their output shapes.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import dynamo, which takes seconds

    def __init__(self, shapes_only: bool) -> None:
        super().__init__()
        self.max_computed_elements = MAX_COMPUTED_ELEMENTS if shapes_only else inf
        self.tensors = TensorTracker()
        self.ops: list[OpRecord] = []
        self.layer = ""
        self.layer_is_opaque = False  # whether it inlines its submodules, as TorchScript does
        self.failed_operator: FailedOperator | None = None
        self.undo_actions: list[Callable[[], Any]] = []
        self._saved_tensor_ids: set[int] = set()
        self._data_dependent_layers: dict[str, None] = {}
        self._assumes_full_groups = False

    def record_value_access(self, tensors: list[torch.Tensor]) -> None:
        """Record that the values of `tensors` can select a branch or a shape."""
        if any(map(self.tensors.is_data_dependent, tensors)):
            self._data_dependent_layers[self.layer] = None

    def list_notes(self) -> list[str]:
        layers = list(self._data_dependent_layers)
        notes = [format_data_dependence_note(layers)] if layers else []
        return [*notes, _GROUPED_MATMUL_NOTE] if self._assumes_full_groups else notes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):
            return self._dispatch_higher_order(func, args, kwargs)
        op = get_operator_info(func)
        if op.name in DATA_DEPENDENT_OPERATORS:
            self.record_value_access(
                list_controlling_tensors(op.name, op.bind_arguments(args, kwargs))
            )
        if op.should_decompose and op.name not in CUSTOM_FORMULAS:
            with self:
                return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        values = op.bind_arguments(args, kwargs)
        inputs = list_tensors(values)
        input_infos = {id(tensor): self.tensors.get_info(tensor) for tensor in inputs}
        try:
            result = self._execute(func, op, args, kwargs, values, inputs)
            self._record_op(op, values, inputs, input_infos, list_tensors(result))
        except Exception as error:
            self.failed_operator = FailedOperator(error, op.name, inputs, self._find_layer(inputs))
            raise
        return result

    def _execute(
        self, func: Any, op: OperatorInfo, args: Any, kwargs: Any, values: Any, inputs: list[Any]
    ) -> Any:
        mutated = op.list_mutated_tensors(values)
        has_values = all(map(self.tensors.has_values, inputs))
        if op.name in VALUE_READING_OPERATORS and not has_values:
            raise ValuesRequiredError
        is_view = op.non_mac_kind == "view" and op.name not in _ASSERTION_OPERATORS
        if is_view or (has_values and not self._should_skip_arithmetic(op, inputs)):
            self._save_for_undo(mutated + _list_updated_statistics(op, values), is_view)
            result = func(*args, **kwargs)
            if not is_view and _is_small_meta_result(kwargs, result, self.max_computed_elements):
                # Compute `mask.to(x.device)` and `arange(n, device=x.device)` on the CPU, so that
                # they keep their values.
                return func(*args, **kwargs | {"device": torch.device("cpu")})
            return result
        if op.name in _ASSERTION_OPERATORS:
            return None
        if not _can_run_on_meta(op, inputs, values):
            raise ValuesRequiredError
        for tensor in mutated:
            self.tensors.get_storage(tensor).is_stale = True
        result = op.shape_rule(*values) if op.shape_rule else None
        if result is None:
            kwargs = {key: replace_tensors(value, to_meta_tensor) for key, value in kwargs.items()}
            kwargs |= {"device": torch.device("meta")} if kwargs.get("device") else {}
            result = func(*replace_tensors(args, to_meta_tensor), **kwargs)
        return mutated[0] if len(mutated) == 1 and isinstance(result, torch.Tensor) else result

    def _should_skip_arithmetic(self, op: OperatorInfo, inputs: list[torch.Tensor]) -> bool:
        if self.max_computed_elements == inf or not _can_run_on_meta(op, inputs, ()):
            return False
        return op.has_macs or any(tensor.numel() > self.max_computed_elements for tensor in inputs)

    def _save_for_undo(self, tensors: list[torch.Tensor], layout_only: bool) -> None:
        """Register undo actions for the external tensors that an operator is about to mutate."""
        for tensor in tensors:
            if (
                not self.tensors.get_storage(tensor).is_external
                or id(tensor) in self._saved_tensor_ids
            ):
                continue
            self._saved_tensor_ids.update([] if layout_only else [id(tensor)])
            alias = tensor.data
            self.undo_actions.append(partial(setattr, tensor, "data", alias))
            if not layout_only:
                self.undo_actions.append(partial(alias.copy_, alias.clone()))

    def _record_op(
        self,
        op: OperatorInfo,
        values: list[Any],
        inputs: list[torch.Tensor],
        input_infos: dict[int, TensorInfo],
        results: list[torch.Tensor],
    ) -> None:
        reads = [] if op.name.endswith(_SHAPE_ONLY_SUFFIXES) else list(input_infos.values())
        is_grad_enabled = is_recording_gradients()
        requires_grad = is_grad_enabled and any(tensor.requires_grad for tensor in reads)
        is_activation = any(tensor.allocation.is_activation for tensor in input_infos.values())
        is_data_dependent = op.is_random or (
            bool(reads) and any(map(self.tensors.is_data_dependent, inputs))
        )
        has_allocated = self.tensors.add_results(
            results, inputs, requires_grad, is_activation, is_data_dependent
        )
        for tensor in op.list_mutated_tensors(values):
            self.tensors.record_write(tensor, requires_grad, is_activation, is_data_dependent)
        if op.name in ("aten::detach", "aten::detach_"):
            self.tensors.detach(results[0])
        if not has_allocated and not op.mutated_indices and op.non_mac_kind == "view":
            reads = reads[:1]
            writes = []
        else:
            writes = [self.tensors.get_info(tensor) for tensor in results]
        arguments = []
        if op.rule is not None or op.name in CUSTOM_FORMULAS:  # only formulas read the arguments
            arguments = replace_tensors(values, lambda tensor: input_infos[id(tensor)])
        if op.name in mac_ops.GROUP_OFFSET_INDICES and op.name not in CUSTOM_FORMULAS:
            index = mac_ops.GROUP_OFFSET_INDICES[op.name]
            arguments[index] = self._read_last_offset(values[index])
        cost = _compute_cost(op, arguments, inputs, reads, writes, values)
        if not is_grad_enabled:
            cost = cost._replace(backward_macs=0)
        self.ops.append(OpRecord(self._find_layer(inputs), op.name, cost, reads, writes))

    def _read_last_offset(self, offsets: torch.Tensor | None) -> int | None:
        """Return the end of a grouped matmul's last group, or None if it is not a constant."""
        if offsets is None:
            return None
        if self.tensors.is_data_dependent(offsets) or not self.tensors.has_values(offsets):
            self._assumes_full_groups = True
            return None
        return int(offsets[-1])

    def _find_layer(self, inputs: list[torch.Tensor]) -> str:
        """Return the current layer, or in an opaque module the owner of a parameter in `inputs`."""
        owners = (
            self.tensors.get_storage(tensor).owner for tensor in inputs if self.layer_is_opaque
        )
        return next((owner for owner in owners if owner is not None), self.layer)

    def _dispatch_higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = f"higher_order::{func.name()}"
        if func.name() in ("cond", "while_loop"):
            with self:
                if func.name() == "cond":
                    return args[1 if args[0] else 2](*args[3])
                condition, body, carried, additional_inputs = args
                while condition(*carried, *additional_inputs):
                    carried = body(*carried, *additional_inputs)
                return tuple(carried)
        inputs = list_tensors(args)
        if not all(map(self.tensors.has_values, inputs)):
            raise ValuesRequiredError
        op = OperatorInfo(name, mac_ops.MAC_RULES.get(name), True, None, False, None, False, (), ())
        input_infos = {id(tensor): self.tensors.get_info(tensor) for tensor in inputs}
        result = func(*args, **kwargs)
        self._record_op(op, list(args[:3]), inputs, input_infos, list_tensors(result))
        return result


def is_recording_gradients() -> bool:
    """Return whether gradients flow through the current operator.

    They do not under the model's own no_grad. They do in an autograd.Function's forward, which also
    runs with grad mode off, but is the only case that disables forward-mode gradients too.
    """
    if torch.is_inference_mode_enabled():
        return False
    return torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()


_GROUPED_MATMUL_NOTE = (
    "The count depends on the data: a grouped matmul skips the rows after its last "
    "offset, which is computed at run time. All rows are counted."
)
_ASSERTION_OPERATORS = frozenset({"aten::_assert_tensor_metadata", "aten::_assert_async"})
_VECTOR_MAC_OPERATORS = frozenset({"aten::mv", "aten::dot", "aten::vdot"})
_SHAPE_ONLY_SUFFIXES = ("_like", "new_zeros", "new_ones", "new_full", "new_empty")


def _is_small_meta_result(kwargs: dict[str, Any], result: Any, limit: float) -> bool:
    """Return whether a `device` argument put a result of at most `limit` elements on meta."""
    is_meta = kwargs.get("device") is not None and getattr(result, "is_meta", False)
    return is_meta and result.numel() <= min(limit, _MAX_REDIRECTED_ELEMENTS)


def _list_updated_statistics(op: OperatorInfo, values: list[Any]) -> list[torch.Tensor]:
    """Return the running statistics that a norm updates. Its schema does not declare the write."""
    is_updating = op.name.endswith(("batch_norm", "instance_norm")) and values[5] is True
    return list_tensors(values[3:5]) if is_updating else []


def _can_run_on_meta(op: OperatorInfo, inputs: list[torch.Tensor], values: Any) -> bool:
    return (
        op.runs_on_meta
        and "quantize" not in op.name
        and all(is_dense(tensor) and not tensor.is_quantized for tensor in inputs)
        and not any(isinstance(value, torch.ScriptObject) for value in values)
    )


def _compute_cost(
    op: OperatorInfo,
    arguments: list[Any],
    inputs: list[torch.Tensor],
    reads: list[TensorInfo],
    writes: list[TensorInfo],
    values: list[Any],
) -> Cost:
    if op.name in CUSTOM_FORMULAS:
        shapes = [tensor.shape for tensor in writes]
        tensors = [
            item for value in arguments for item in _as_list(value) if isinstance(item, TensorInfo)
        ]
        return CUSTOM_FORMULAS[op.name].compute_cost(op.name, tensors, shapes, values)
    if op.name in _VECTOR_MAC_OPERATORS and not any(
        tensor.allocation.is_activation for tensor in reads
    ):
        return formulas.count_elementwise("norm", reads)  # spectral norm, which export removes
    if op.rule is not None:
        # The formulas assume dense operands. Sparse and nested ones need fewer MACs.
        are_inputs_dense = all(is_dense(tensor) or tensor.is_mkldnn for tensor in inputs)
        return op.rule(arguments, writes[0].shape) if are_inputs_dense else formulas.UNCOUNTED
    if op.non_mac_kind is not None:
        return formulas.count_elementwise(op.non_mac_kind, [*reads, *writes])
    return formulas.UNCOUNTED


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
