"""Cross-checking a model's counts against fvcore."""

import warnings
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from scnnbench.analyzer.aggregation import Counts
from scnnbench.analyzer.pytorch.operators import iter_tensors
from scnnbench.analyzer.pytorch.state_guard import preserve_module_state
from scnnbench.errors import InputError
from scnnbench.models.pytorch.loading import load_module, make_example_inputs
from scnnbench.models.spec import ModelSpec
from scnnbench.models.user_errors import wrap_user_errors

# fvcore's total also includes normalization, pooling and resizing, which `macs` excludes.
_MAC_OPERATORS = ("conv", "linear", "addmm", "mm", "bmm", "matmul", "einsum")


class _PositionalWrapper(nn.Module):
    """Adapts a module to fvcore's tracer, which supports only positional tensors."""

    def __init__(self, module: nn.Module, keyword_names: list[str]) -> None:
        super().__init__()
        self.module, self.keyword_names = module, keyword_names

    def forward(self, *tensors: Any) -> tuple[torch.Tensor, ...]:
        positional_count = len(tensors) - len(self.keyword_names)
        kwargs = dict(zip(self.keyword_names, tensors[positional_count:], strict=True))
        return tuple(iter_tensors(self.module(*tensors[:positional_count], **kwargs)))


def check_with_fvcore(model: ModelSpec, counts: Counts) -> dict[str, Any]:
    """Count `model` with fvcore, and compare the result with `counts`.

    Returns:
        A dict of `conv_macs`, `macs`, `total`, `unsupported` and `agrees`, or of `error` alone if
            fvcore cannot count the model.
    """
    if not model.runs_in_torch:
        return {"error": "fvcore supports PyTorch models only."}
    try:
        by_operator, unsupported = _run_fvcore(model)
    except InputError as error:
        return {"error": f"fvcore could not count the model: {str(error).splitlines()[-1][:200]}"}
    conv_macs = int(by_operator["conv"])
    macs = int(sum(by_operator[name] for name in _MAC_OPERATORS))
    return {
        "conv_macs": conv_macs,
        "macs": macs,
        "total": int(sum(by_operator.values())),
        "unsupported": sorted(unsupported),
        "agrees": (conv_macs, macs) == (counts.conv_macs, counts.macs),
    }


def import_fvcore_analysis() -> Any:
    """Import and return fvcore's FlopCountAnalysis class.

    On import, fvcore applies torch.jit.script to two loss functions, which fails on torch 2.16.
    Counting does not use them, so scripting is disabled during the import.
    """
    with patch.object(torch.jit, "script", lambda function: function, create=True):
        from fvcore.nn import FlopCountAnalysis
    return FlopCountAnalysis


def _run_fvcore(model: ModelSpec) -> tuple[Any, Any]:
    """Return fvcore's counts by operator, and the operators that it does not support."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        module, (args, kwargs) = load_module(model), make_example_inputs(model)
        wrapper, tensors = _PositionalWrapper(module, list(kwargs)), (*args, *kwargs.values())
        with preserve_module_state(module), wrap_user_errors():
            if any(map(nn.parameter.is_lazy, module.parameters())):
                wrapper(*tensors)
            analysis = import_fvcore_analysis()(wrapper, tensors).tracer_warnings("none")
            analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
            return analysis.by_operator(), analysis.unsupported_ops()
