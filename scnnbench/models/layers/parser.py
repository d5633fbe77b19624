"""Parsing layer lists from TOML. Avoids pydantic, whose import would double a count's run time."""

from collections.abc import Callable, Iterable
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from scnnbench.errors import InputError, match_choice, read_toml
from scnnbench.models.inputs import parse_shape
from scnnbench.models.layers import types as layer_types
from scnnbench.models.layers.types import Layer, LayerList, Padding, Pair, Width

BUILTIN_DIRECTORY = Path(__file__).parent / "builtin"
BUILTIN_MODELS = (
    *("scnnb", "scnnb-a", "scnnb-b", "scnnb-gap"),
    *("icnn", "icnn-base", "icnn-da", "icnn-bn", "lenet5"),
)
MAX_LAYERS = 100_000

_LAYER_CLASSES: dict[str, Any] = {
    "conv": layer_types.Conv,
    "batch_norm": layer_types.BatchNorm,
    **dict.fromkeys(layer_types.ACTIVATIONS, layer_types.Activation),
    **dict.fromkeys(("max_pool", "avg_pool"), layer_types.Pool),
    **dict.fromkeys(("global_avg_pool", "global_max_pool"), layer_types.GlobalPool),
    "dropout": layer_types.Dropout,
    "flatten": layer_types.Flatten,
    "dense": layer_types.Dense,
}


def read_builtin(name: str) -> LayerList:
    """Read a built-in model.

    Args:
        name: An element of `BUILTIN_MODELS`.

    Returns:
        Its layer list.

    Example:
        >>> read_builtin("lenet5").layers[0].filters
        6
    """
    return read_layer_file(BUILTIN_DIRECTORY / f"{name}.toml")


def read_layer_file(path: Path) -> LayerList:
    """Parse the layer list in a TOML file."""
    return parse_layer_list(read_toml(path), str(path))


def parse_layer_list(table: dict[str, Any], location: str) -> LayerList:
    """Validate a table and convert it to a layer list.

    Args:
        table: The parsed TOML, or the result of `LayerList.to_table`.
        location: The file or table name that prefixes error messages.

    Returns:
        The layer list.

    Raises:
        InputError: A key or value is invalid.

    Example:
        >>> parse_layer_list({"layers": [{"type": "dense", "units": 4}]}, "net.toml").layers
        (Dense(units=4, bias=True),)
    """
    try:
        if not isinstance(table, dict):
            raise InputError("Expected a table with the key `layers`.")
        values = _parse_table(table, [field.name for field in fields(LayerList)], _LIST_KEY_PARSERS)
        if "layers" not in values:
            raise InputError('The model has no layers. Add `layers = [{ type = "conv", ... }]`.')
        return LayerList(**values)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def _parse_table(
    table: dict[str, Any], valid_keys: Iterable[str], parsers: dict[str, Callable[[Any], Any]]
) -> dict[str, Any]:
    names, values = list(valid_keys), {}
    for raw_key, value in table.items():
        key = match_choice(raw_key, names, "key")
        if key in values:
            raise InputError(f"The key '{key}' is given twice.")
        try:
            values[key] = parsers[key](value)
        except _InvalidValueError as expected:
            raise InputError(f"'{key}' must be {expected}, not {value!r}.") from None
    return values


def _parse_layers(tables: Any) -> tuple[Layer, ...]:
    if not isinstance(tables, list) or not tables:
        raise _InvalidValueError("a list with a table for each layer")
    if len(tables) > MAX_LAYERS:
        raise InputError(f"The model has {len(tables):,} layers; the limit is {MAX_LAYERS:,}.")
    layers = []
    for number, table in enumerate(tables, 1):
        try:
            layers.append(_parse_layer(table))
        except InputError as error:
            raise InputError(f"layer {number}: {error}") from None
    return tuple(layers)


def _parse_layer(table: Any) -> Layer:
    items = table.items() if isinstance(table, dict) else ()
    name = next((str(value) for key, value in items if key.lower() == "type"), None)
    if name is None:
        raise InputError('A layer needs a type, as in { type = "relu" }.')
    if name.lower() == "softmax":
        raise InputError("Remove softmax: a model outputs logits, and the loss applies it.")
    name = match_choice(name, _LAYER_CLASSES, "layer type")
    layer_class = _LAYER_CLASSES[name]
    layer_fields = {field.name: field for field in fields(layer_class)}
    values = _parse_table(table, {"type": None, **layer_fields}, _LAYER_KEY_PARSERS) | {
        "type": name
    }
    for key, field in layer_fields.items():
        if key not in values and field.default is MISSING:
            raise InputError(f"A {name} layer needs '{key}'.")
    if layer_class is layer_types.Pool:
        size = values.get("size", layer_types.Pool.size)
        values.setdefault("stride", size)
        padding = values.get("padding", (0, 0))
        if padding == "same" or any(
            2 * pad > length for pad, length in zip(padding, size, strict=True)
        ):
            raise InputError("A pooling layer's 'padding' must be an integer of at most size / 2.")
    layer: Layer = layer_class(
        **{key: value for key, value in values.items() if key in layer_fields}
    )
    return layer


class _InvalidValueError(Exception):
    """A value has the wrong type or range. The message describes the expected value."""


def _parse_integer(value: Any, minimum: int = 1) -> int:
    if type(value) is not int or value < minimum:
        raise _InvalidValueError(f"an integer of {minimum} or more")
    return value


def _parse_pair(value: Any, minimum: int = 1) -> Pair:
    sizes = value if isinstance(value, list | tuple) else [value, value]
    if len(sizes) != 2:
        raise _InvalidValueError("one number or [height, width]")
    return _parse_integer(sizes[0], minimum), _parse_integer(sizes[1], minimum)


def _parse_padding(value: Any) -> Padding:
    if isinstance(value, str):
        return "same" if match_choice(value, ("same", "valid"), "padding") == "same" else (0, 0)
    return _parse_pair(value, minimum=0)


def _parse_width(value: Any) -> Width:
    return "classes" if str(value).lower() == "classes" else _parse_integer(value)


def _build_float_parser(expected: str, is_valid: Callable[[float], bool]) -> Callable[[Any], float]:
    def parse_float(value: Any) -> float:
        if type(value) not in (int, float) or not is_valid(value):
            raise _InvalidValueError(expected)
        return float(value)

    return parse_float


def _parse_boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise _InvalidValueError("true or false")
    return value


def _parse_image_shape(value: Any) -> tuple[int, ...]:
    shape = parse_shape(str(value))
    if len(shape) != 3:
        raise _InvalidValueError('channels, height and width, as in "3x32x32"')
    return shape


def _parse_recipe(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, dict) else {"base": value}


_LAYER_KEY_PARSERS: dict[str, Callable[[Any], Any]] = {
    "type": str,
    "filters": _parse_width,
    "units": _parse_width,
    "kernel": _parse_pair,
    "size": _parse_pair,
    "stride": _parse_pair,
    "dilation": _parse_pair,
    "padding": _parse_padding,
    "groups": _parse_integer,
    "bias": _parse_boolean,
    "momentum": _build_float_parser("above 0 and at most 1", lambda value: 0 < value <= 1),
    "eps": _build_float_parser("above 0 and below 1", lambda value: 0 < value < 1),
    "rate": _build_float_parser("at least 0 and below 1", lambda value: 0 <= value < 1),
}
_LIST_KEY_PARSERS: dict[str, Callable[[Any], Any]] = {
    "layers": _parse_layers,
    "description": str,
    "input": _parse_image_shape,
    "classes": _parse_integer,
    "init": lambda value: match_choice(value, ("torch", "keras"), "init"),
    "recipe": _parse_recipe,
}
