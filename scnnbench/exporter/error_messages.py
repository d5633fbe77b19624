"""Worker-side translation of an ONNX exporter exception into a message with the layer and a fix."""

import traceback
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from scnnbench.errors import JobError
from scnnbench.models.user_errors import format_user_frames

_DATA_DEPENDENT_ERRORS = ("DataDependent", "DynamicOutputShape", "PendingUnbackedSymbol")


def is_data_dependent(error: BaseException) -> bool:
    """Return whether the export failed on control flow or a shape that depends on tensor values."""
    names = [type(cause).__name__ for cause in _walk_causes(error)]
    return any(marker in name for name in names for marker in _DATA_DEPENDENT_ERRORS)


def translate_export_error(error: BaseException, model: nn.Module) -> JobError:
    """`model` is the user's module, which the exported wrapper holds as `inner`."""
    causes = list(_walk_causes(error))
    # The tracer fails inside a module's forward; the translator fails while it holds an FX node.
    module_names = {id(module): name for name, module in model.named_modules()}
    layer_name, operator = "", None
    for cause in causes:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            layer_name = module_names.get(id(frame.f_locals.get("self")), layer_name)
            node: Any = frame.f_locals.get("node") or frame.f_locals.get("n")
            if isinstance(node, fx.Node) and node.op == "call_function":
                operator = str(node.target)
                paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                layer_name = paths[-1].removeprefix("inner").lstrip(".") if paths else layer_name
    layer_type = type(dict(model.named_modules()).get(layer_name, model)).__name__
    location = f"layer '{layer_name}' ({layer_type})" if layer_name else f"{layer_type}.forward"
    if is_data_dependent(error):
        reason = "has control flow or a shape that depends on tensor values"
        fix = (
            "Export the part before it (for a detector, the backbone and head without "
            "postprocessing), or rewrite it with torch.where or torch.cond."
        )
    elif operator and "adaptive" in operator:
        reason = f"calls {operator}, which ONNX lacks for these sizes"
        fix = "Use an output size that divides the input size, or a pool with a fixed kernel_size."
    elif operator:
        reason = f"calls {operator}, which the exporter cannot translate with these arguments"
        fix = "Replace that operator with ones that ONNX has."
    else:
        first_line = str(causes[-1]).strip().partition("\n")[0][:200]
        reason = f"cannot be traced ({type(causes[-1]).__name__}: {first_line})"
        fix = "Use only torch operators on its tensors: no NumPy, and no conversion to numbers."
    source = format_user_frames(causes[-1])[-3:] if operator is None else []
    message = f"Cannot export to ONNX: {location} {reason}. {fix} The torch backend can time it."
    return JobError("\n".join([message, *source]))


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
