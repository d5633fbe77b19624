"""Reading a weights file safely and loading it into a module."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from scnnbench.errors import InputError
from scnnbench.models.file_formats import check_file_format
from scnnbench.models.layers.types import format_shape
from scnnbench.models.pytorch.heads import resize_head

# The checkpoint keys under which training scripts and Lightning store the state dict.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network")


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """Return the state dict in a safetensors file or torch checkpoint, without running code."""
    file_format = check_file_format(path, "safetensors", "weights")
    if file_format == "unknown":
        raise InputError(f"{path.name} is neither a safetensors file nor a torch checkpoint.")
    try:
        if file_format == "safetensors":
            return load_file(path)
        # Pass a file object: for a path, torch.load selects the format by suffix.
        with path.open("rb") as file, torch.serialization.safe_globals(_list_safe_globals()):
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise InputError(
                f"{path.name} has the format from before PyTorch 1.6, which torch "
                f"{torch.__version__} cannot read safely. If you trust it, convert it: "
                "torch.save(torch.load(FILE, weights_only=False), NEW_FILE)."
            ) from None
        global_match = re.search(r"GLOBAL (\S+)", str(error))
        detail = f" ({global_match[1]})" if global_match else ""
        raise InputError(
            f"{path.name} contains objects other than tensors{detail}, and loading them could "
            "run code. Save only the weights: torch.save(model.state_dict(), FILE)."
        ) from None
    except Exception as error:  # a corrupt file raises errors of many types
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"{path.name} is corrupt or truncated: {cause}") from None
    return _extract_state_dict(checkpoint, path)


def load_weights(module: nn.Module, path: Path, class_count: int | None = None) -> None:
    """Load a weights file into a module in place.

    Args:
        module: The module. On the meta device, only its keys and shapes are checked.
        path: A safetensors file or a torch checkpoint.
        class_count: The number of outputs in the file, to resize the module's head to.

    Raises:
        InputError: The file is unreadable, or its keys or shapes do not match the module's.

    Example:
        >>> import tempfile
        >>> module = nn.Linear(1, 1, bias=False)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     torch.save({"weight": torch.ones(1, 1)}, Path(directory, "weights.pt"))
        ...     load_weights(module, Path(directory, "weights.pt"))
        >>> module.weight.item()
        1.0
    """
    expected = module.state_dict(keep_vars=True)
    weights = _strip_key_prefixes(read_weights(path), expected)
    if class_count is not None:
        resize_head(module, weights, class_count)
    weights_by_tensor_id = {
        id(value): weights[key] for key, value in expected.items() if key in weights
    }
    for key, value in expected.items():
        if id(value) in weights_by_tensor_id:  # safetensors files store tied weights once
            weights.setdefault(key, weights_by_tensor_id[id(value)])
        elif key.endswith("num_batches_tracked"):
            weights[key] = value
    mismatch = _describe_mismatch(weights, expected)
    if mismatch is None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*meta parameter")
                module.load_state_dict(weights)
        except (RuntimeError, KeyError) as error:
            mismatch = " ".join(str(error).split())[:300]
    if mismatch is not None:
        raise InputError(
            f"The weights in {path.name} do not match the model: {mismatch}. Check the model, its "
            "--arg values and the input size."
        )


def _list_safe_globals() -> list[Any]:
    """Return the data-only types in which checkpoints often store metrics and options."""
    from argparse import Namespace

    scalar = np.float64().__reduce__()[0]
    dtypes = [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "bool")]
    return [Namespace, np.dtype, scalar, (scalar, "numpy.core.multiarray.scalar"), *dtypes]


def _extract_state_dict(checkpoint: Any, path: Path) -> dict[str, torch.Tensor]:
    entries = checkpoint.items() if isinstance(checkpoint, Mapping) else ()
    state_dicts = {key: value for key, value in entries if _contains_tensors(value)}
    candidate_keys = [key for key in _STATE_DICT_KEYS if key in state_dicts][:1] or list(
        state_dicts
    )
    if len(candidate_keys) > 1:
        raise InputError(
            f"{path.name} contains several state dicts ({', '.join(map(str, candidate_keys))}). "
            "Save one of them to a separate file."
        )
    weights: dict[str, torch.Tensor] = (
        state_dicts[candidate_keys[0]] if candidate_keys else checkpoint
    )
    if not _contains_tensors(weights):
        raise InputError(f"{path.name} contains no state dict. Save model.state_dict().")
    return weights


def _contains_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(map(torch.is_tensor, value.values()))


def _strip_key_prefixes(weights: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    """Remove the prefixes that DataParallel, torch.compile and Lightning add to every key."""
    if weights.keys() & expected.keys():
        return weights
    for pattern in (r"^(module\.|_orig_mod\.)+", r"^(module\.|_orig_mod\.)*\w+\."):
        renamed = {re.sub(pattern, "", str(key)): value for key, value in weights.items()}
        if len(renamed) == len(weights) and renamed.keys() <= expected.keys():
            return renamed
    return weights


def _describe_mismatch(weights: dict[str, Any], expected: dict[str, Any]) -> str | None:
    for key, value in expected.items():
        actual = weights.get(key)
        has_shape = isinstance(value, nn.Parameter) and not nn.parameter.is_lazy(value)
        if has_shape and isinstance(actual, torch.Tensor) and actual.shape != value.shape:
            actual_shape, expected_shape = format_shape(actual.shape), format_shape(value.shape)
            return f"{key} is {actual_shape} in the file and {expected_shape} in the model"
    missing = [key for key in expected if key not in weights]
    unexpected = [key for key in weights if key not in expected]
    mismatches = [
        f"{prefix} {keys[0]}{f' and {len(keys) - 1} more' if len(keys) > 1 else ''}"
        for prefix, keys in (("the file lacks", missing), ("the model has no", unexpected))
        if keys
    ]
    return "; ".join(mismatches) or None
