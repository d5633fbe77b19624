"""Worker-side check of the batch sizes for which a torch.export graph is valid."""

from itertools import chain
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

# Equality and divisibility guards are evaluated at each of these sizes. Inequalities also narrow
# the symbol's value range, which is compared with _UNBOUNDED_BATCH.
_EVALUATED_BATCHES = range(2, 2**14 + 1)
_UNBOUNDED_BATCH = 2**31 - 1


def find_batch_restriction(program: torch.export.ExportedProgram) -> str | None:
    """Return a shape guard that some batch size of 2 or more violates, or None.

    The ONNX exporter drops these guards, so its file would accept that size and return a wrong
    result. Batch 1 is not decided here: torch's own stride checks add `batch != 1` to graphs that
    are valid at 1.
    """
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    batch = sympy.Symbol("batch", integer=True)
    sizes = _list_dynamic_sizes(program)
    if not sizes or not all(size.node.expr.is_Symbol for size in sizes):
        return "a constant batch size"
    symbols = {size.node.expr: batch for size in sizes}
    shape_env = sizes[0].node.shape_env
    for symbol in symbols:
        bounds = shape_env.var_to_range[symbol]
        if bounds.upper < _UNBOUNDED_BATCH:
            return f"batch <= {bounds.upper}"
        if bounds.lower > 2:
            return f"batch >= {bounds.lower}"
    assertions = chain.from_iterable(shape_env.deferred_runtime_asserts.values())
    guards = (
        shape_env.replace(condition.expr).xreplace(symbols)
        for condition in chain(shape_env.guards, assertions)
    )
    for guard in dict.fromkeys(guards):
        if guard.free_symbols == {batch}:
            source = PythonPrinter().doprint(guard)
            is_satisfied = eval(f"lambda batch: {source}", dict(SYMPY_INTERP))
            if not all(map(is_satisfied, _EVALUATED_BATCHES)):
                return str(source)
    return None


def _list_dynamic_sizes(program: torch.export.ExportedProgram) -> list[Any]:
    placeholders = program.graph.find_nodes(op="placeholder")
    input_names = program.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in placeholders if node.name in input_names]
    return [size for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
