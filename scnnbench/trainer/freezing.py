"""The recipe's `freeze` patterns."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from scnnbench.errors import InputError

BACKBONE = "backbone"
_MAX_LISTED_NAMES = 12


def freeze_layers(module: nn.Module, patterns: str, head: Sequence[str]) -> None:
    """Exclude parameters from training, and keep their batch norm layers in eval mode.

    Args:
        module: The module to modify.
        patterns: Comma-separated glob patterns of layer or parameter names. `backbone` stands for
            every layer except the head, unless the module has a child of that name.
        head: The result of `find_head`.

    Raises:
        InputError: A pattern matches nothing, or no trainable parameter remains.

    Example:
        >>> module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        >>> freeze_layers(module, "backbone", ["1.weight", "1.bias"])
        >>> [name for name, value in module.named_parameters() if value.requires_grad]
        ['1.weight', '1.bias']
    """
    tensors = dict(module.named_parameters(remove_duplicate=False))
    statistics = [
        name
        for name, _ in module.named_buffers(remove_duplicate=False)
        if name.rpartition(".")[2] == "running_mean"
    ]
    names = [*tensors, *statistics]
    frozen_names = {
        name for pattern in patterns.split(",") for name in _match_names(pattern, names, head)
    }
    for name in frozen_names & tensors.keys():
        tensors[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(
            f"freeze='{patterns}' leaves no trainable parameter. To train only the head, pass "
            f"--freeze {BACKBONE}."
        )
    for name in statistics:
        layer_name = name.removesuffix("running_mean")
        parameter_names = {f"{layer_name}weight", f"{layer_name}bias"} & tensors.keys()
        if name in frozen_names or (parameter_names and parameter_names <= frozen_names):
            _lock_eval_mode(module.get_submodule(layer_name.removesuffix(".")))


def _match_names(pattern: str, names: list[str], head: Sequence[str]) -> list[str]:
    """Return the tensor names that match `pattern`, or that belong to a layer that does."""
    matches = [
        name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    ]
    if not matches and pattern == BACKBONE:
        if not head:
            raise InputError(
                f"freeze='{BACKBONE}' needs a head: a last Linear or convolution layer with one "
                "unit per class. Name the layers to freeze instead."
            )
        matches = [name for name in names if name not in head]
    if not matches:
        raise InputError(
            f"The freeze pattern '{pattern}' matches no parameter. {_describe_layers(names)}"
        )
    return matches


def _describe_layers(names: list[str]) -> str:
    layers = list(dict.fromkeys(name.partition(".")[0] for name in names))
    ellipsis = ", …" if len(layers) > _MAX_LISTED_NAMES else ""
    return (
        f"The model's top-level names are: {', '.join(layers[:_MAX_LISTED_NAMES])}{ellipsis}. "
        f"Its first parameter is {names[0]}."
    )


def _lock_eval_mode(layer: nn.Module) -> None:
    """Switch `layer` to eval mode, and make its parents' `train` calls skip it."""
    layer.eval()
    vars(layer)["train"] = lambda mode=True: layer
