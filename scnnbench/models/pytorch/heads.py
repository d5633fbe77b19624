"""Resizing a module's head, so that it loads weights that were fine-tuned on other classes."""

from collections.abc import Mapping

from torch import Tensor, nn

_WIDTH_ATTRIBUTES = ("out_features", "out_channels", "num_features")


def resize_head(module: nn.Module, weights: Mapping[str, Tensor], class_count: int) -> None:
    """Resize each tensor that differs from `weights` only by their `class_count` rows.

    The resized tensors are uninitialized, so load `weights` next.
    """
    for key, tensor in module.state_dict(keep_vars=True).items():
        if key not in weights or not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
            continue
        shape = weights[key].shape
        if shape != tensor.shape and shape == (class_count, *tensor.shape[1:]):
            tensor.data = tensor.new_empty(shape)
            layer = module.get_submodule(key.rpartition(".")[0])
            for name in vars(layer).keys() & _WIDTH_ATTRIBUTES:
                setattr(layer, name, class_count)
            if "num_classes" in vars(module):  # timm's convention
                vars(module)["num_classes"] = class_count
