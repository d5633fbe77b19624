"""User-defined MAC formulas for custom operators and modules."""

import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scnnbench.analyzer import formulas
from scnnbench.analyzer.trace import Cost, Shape, TensorInfo
from scnnbench.errors import InputError, UserCodeError
from scnnbench.models.signatures import get_signature

Formula = Callable[..., int]


class CustomFormula(NamedTuple):
    formula: Formula
    is_conv: bool

    def compute_cost(
        self,
        op_name: str,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[Shape | None],
        attributes: Any,
        weights: Sequence[TensorInfo] = (),
    ) -> Cost:
        arguments = [[tensor.shape for tensor in inputs], list(outputs), attributes]
        try:
            parameter_count = len(get_signature(self.formula, follow_wrapped=True).parameters)
            macs = operator.index(self.formula(*arguments[: max(parameter_count, 2)]))
        except Exception as error:
            raise UserCodeError(
                f"The formula for {op_name} raised {error!r}. It receives the input shapes "
                f"{arguments[0]} and the output shapes {arguments[1]}, and must return an integer."
            ) from error
        if macs < 0:
            raise UserCodeError(f"The formula for {op_name} returned a negative MAC count: {macs}.")
        # For training MACs, assume that the first input is multiplied by the other operands.
        requires_grad = [tensor.requires_grad for tensor in (*inputs, *weights)]
        kind = "conv" if self.is_conv else "custom"
        return formulas.create_mac_cost(kind, macs, any(requires_grad[:1]), any(requires_grad[1:]))


CUSTOM_FORMULAS: dict[Any, CustomFormula] = {}


def register_formula(op: Any, formula: Formula | None = None, *, conv: bool = False) -> Any:
    """Register a function that computes the MACs of a custom operator or module.

    Args:
        op: A torch operator or its name ("mylib::scan"), an ONNX operator name ("my.domain::Scan",
            or "Scan" for any domain), or an nn.Module class. A class's formula replaces the count
            of its whole forward pass.
        formula: A function from `(input_shapes, output_shapes)` to an integer. An optional third
            parameter receives the torch operator's arguments, the ONNX node's attributes or the
            module.
        conv: Whether the MACs are also added to `conv_macs`.

    Returns:
        `formula`, or a decorator that registers a function if `formula` is None.

    Example:
        >>> import scnnbench
        >>> @scnnbench.register_formula("mylib::scan")
        ... def count_scan_macs(input_shapes, output_shapes):
        ...     batch, length, width = input_shapes[0]
        ...     return batch * length * width**2
    """
    key = _get_registry_key(op)

    def register(formula: Formula) -> Formula:
        if not callable(formula):
            raise InputError("formula must be a function of the input and output shapes.")
        CUSTOM_FORMULAS[key] = CustomFormula(formula, conv)
        return formula

    return register if formula is None else register(formula)


def _get_registry_key(op: Any) -> Any:
    if isinstance(op, type) and hasattr(op, "named_modules"):
        return op
    if isinstance(op, str):
        name = op.strip().removeprefix("torch.ops.")
        domain, dot, op_name = name.rpartition(".")
        if "::" not in name and dot:
            return f"{domain}::{op_name}"
        return domain if "::" in domain else name  # strip the overload name
    packet = getattr(op, "overloadpacket", op)
    qualified_name = getattr(packet, "_qualified_op_name", None) or getattr(op, "_qualname", None)
    if qualified_name is None:
        raise InputError(f"{op!r} is not an operator, an operator's name or an nn.Module class.")
    return qualified_name


def run_formula_file(path: Path) -> None:
    """Execute the Python file at `path`, which calls `register_formula`."""
    import runpy

    from scnnbench.models.user_errors import wrap_user_errors

    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    with wrap_user_errors():
        runpy.run_path(str(path))
