"""Finding a classifier's head, and replacing it for the classes of another dataset."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from scnnbench.errors import InputError, UserCodeError
from scnnbench.models.pytorch.heads import resize_head
from scnnbench.trainer.logits import compute_logits


def find_head(module: nn.Module, example: Tensor) -> list[str]:
    """Find the tensors that have one row per class.

    Args:
        module: A classifier, which is left in eval mode.
        example: A batch of its inputs.

    Returns:
        Their names in the state dict. They belong to the last Linear or convolution layer that
        has one unit per logit, or to a later layer, such as a batch norm. The list is empty if
        the forward pass calls no such layer.

    Example:
        >>> find_head(nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2)), torch.zeros(1, 4))
        ['1.weight', '1.bias']
    """
    layers: list[nn.Module] = []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: layers.append(layer)):
        logits = compute_logits(module, example)
    class_shape = logits.shape[1:]
    indices = [
        index
        for index, layer in enumerate(layers)
        if isinstance(layer, nn.Linear | _ConvNd) and layer.weight.shape[:1] == class_shape
    ]
    tensor_ids = {
        id(tensor)
        for layer in (layers[indices[-1] :] if indices else ())
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
        if tensor.shape[:1] == class_shape
    }
    state = module.state_dict(keep_vars=True)
    return [name for name, tensor in state.items() if id(tensor) in tensor_ids]


@torch.no_grad()
def replace_head(
    module: nn.Module,
    head: Sequence[str],
    class_count: int,
    kept_rows: Mapping[int, int],
    example: Tensor,
) -> None:
    """Give a classifier `class_count` outputs, in place.

    If no row is kept, the head is reinitialized. Otherwise a new class starts from the mean of the
    old rows, so that its logit has the same offset as the kept ones.

    Args:
        module: The classifier.
        head: The result of `find_head`.
        class_count: The new number of outputs.
        kept_rows: The old output's index for each new output that keeps its weights.
        example: A batch of inputs, on which the result is verified.

    Raises:
        InputError: The logits are not the rows of `head`.

    Example:
        >>> module = nn.Linear(4, 10)
        >>> replace_head(module, ["weight", "bias"], 3, {0: 7}, torch.zeros(1, 4))
        >>> module.out_features
        3
    """
    new_indices, old_indices = list(kept_rows), list(kept_rows.values())
    expected = compute_logits(module, example)[:, old_indices]
    old_state = module.state_dict()
    new_tensors = {}
    for name in head:
        old_rows = old_state[name]
        new_tensors[name] = old_rows.new_empty(class_count, *old_rows.shape[1:])
        new_tensors[name].copy_(old_rows.double().mean(0))[new_indices] = old_rows[old_indices]
    resize_head(module, new_tensors, class_count)
    module.load_state_dict(old_state | new_tensors)
    if not kept_rows:
        for layer_name in dict.fromkeys(name.rpartition(".")[0] for name in head):
            layer = module.get_submodule(layer_name)
            if isinstance(layer, nn.Linear | _ConvNd | nn.modules.batchnorm._NormBase):
                layer.reset_parameters()
    if not _has_expected_logits(module, example, class_count, new_indices, expected):
        raise InputError(
            "The dataset's classes differ from the model's, and its outputs cannot be matched by "
            "name or replaced, because its logits are not the rows of its last Linear or "
            f"convolution layer. Pass a model with one output for each of the {class_count} "
            "classes, in the dataset's order."
        )


def _has_expected_logits(
    module: nn.Module, example: Tensor, class_count: int, indices: list[int], expected: Tensor
) -> bool:
    try:
        logits = compute_logits(module, example)
    except UserCodeError:  # the forward pass depends on the old class count
        return False
    # Normalize first: a final log-softmax adds a per-image constant that depends on the classes.
    return logits.shape == (len(example), class_count) and torch.allclose(
        logits[:, indices].log_softmax(1), expected.log_softmax(1), atol=1e-3
    )
