"""Parsing and describing a model's inputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from scnnbench.errors import InputError, match_choice

FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")
DTYPE_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "float64": 8}
DTYPE_SIZES |= {"int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1}
DTYPES = tuple(DTYPE_SIZES)
MAX_INPUT_ELEMENTS = 2**48
_DTYPE_ALIASES = {"float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16"}
_DTYPE_ALIASES |= {"bf16": "bfloat16", "double": "float64", "long": "int64", "int": "int32"}


@dataclass(frozen=True)
class InputSpec:
    """The shape, dtype and keyword name of one input tensor."""

    shape: tuple[int, ...]  # including the batch dimension
    dtype: str | None = None  # None selects the model's own dtype, or else float32
    name: str | None = None

    def with_batch(self, batch: int) -> "InputSpec":
        """Return a copy whose first dimension is `batch`. A scalar is returned unchanged."""
        return replace(self, shape=(batch, *self.shape[1:])) if self.shape else self

    def with_batch_added(self) -> "InputSpec":
        """Return a copy with a new first dimension of size 1."""
        return replace(self, shape=(1, *self.shape))

    def __str__(self) -> str:
        name = f"{self.name}=" if self.name else ""
        dtype = f":{self.dtype}" if self.dtype else ""
        return f"{name}{'x'.join(map(str, self.shape))}{dtype}"


def parse_input(text: str) -> InputSpec:
    """Parse an `--input` value.

    Args:
        text: `[name=]SHAPE[:dtype]`. A scalar has an empty shape, as in `name=:int64`.

    Returns:
        The input.

    Example:
        >>> parse_input("ids=1x128:long")
        InputSpec(shape=(1, 128), dtype='int64', name='ids')
    """
    name, _, remainder = text.rpartition("=")
    shape, _, dtype = remainder.partition(":")
    dtype = dtype.strip().lower().removeprefix("torch.")
    canonical_dtype = (
        match_choice(_DTYPE_ALIASES.get(dtype, dtype), DTYPES, "input type") if dtype else None
    )
    is_scalar = not shape.strip() and bool(name.strip() or canonical_dtype)
    return InputSpec(() if is_scalar else parse_shape(shape), canonical_dtype, name.strip() or None)


def parse_shape(text: str) -> tuple[int, ...]:
    """Parse a shape.

    Args:
        text: Positive integers, separated by `x`, `×`, `*`, commas or spaces.

    Returns:
        The dimensions.

    Example:
        >>> parse_shape("[1, 3, 32, 32]")
        (1, 3, 32, 32)
    """
    dims = re.sub(r"[xX×*,()\[\]]", " ", text).split()
    if not dims or not all(dim_size.isdecimal() and dim_size.strip("0") for dim_size in dims):
        raise InputError(f"'{text}' is not a shape. Use integers of 1 or more, as in 1x3x224x224.")
    if len(text) > 200 or prod(map(int, dims)) > MAX_INPUT_ELEMENTS:
        raise InputError(f"The shape {text:.60} exceeds the limit of 2^48 elements.")
    return tuple(map(int, dims))


def validate_batch_size(batch: int) -> int:
    if batch < 1:
        raise InputError(f"The batch size must be 1 or more, not {batch}.")
    return batch


def describe_inputs(example: Any) -> tuple[InputSpec, ...]:
    """Convert the example input of a Python API call.

    Args:
        example: None, a shape, a tensor, an `--input` string, or a tuple or dict of these.

    Returns:
        One `InputSpec` for each tensor. Dictionary keys become names.

    Example:
        >>> describe_inputs({"image": (1, 3, 8, 8)})
        (InputSpec(shape=(1, 3, 8, 8), dtype=None, name='image'),)
    """

    def describe_input(value: Any, name: str | None = None) -> InputSpec:
        if hasattr(value, "shape") and hasattr(value, "dtype"):  # a tensor or an array
            return InputSpec(tuple(value.shape), str(value.dtype).removeprefix("torch."), name)
        if isinstance(value, str):
            return parse_input(f"{name}={value}" if name else value)
        if isinstance(value, InputSpec):
            return value
        if not is_shape(value):
            raise InputError(
                f"An input is a shape such as (1, 3, 224, 224) or a tensor, not {value!r:.60}."
            )
        return InputSpec(parse_shape(str([int(dim_size) for dim_size in value])), name=name)

    if example is None:
        return ()
    if isinstance(example, Mapping):
        return tuple(describe_input(value, name) for name, value in example.items())
    if isinstance(example, tuple | list) and not is_shape(example):
        return tuple(map(describe_input, example))
    return (describe_input(example),)


def is_shape(value: Any) -> bool:
    """Test for a tuple or list of integers."""
    from numbers import Integral

    return isinstance(value, tuple | list) and all(
        isinstance(dim_size, Integral) for dim_size in value
    )
