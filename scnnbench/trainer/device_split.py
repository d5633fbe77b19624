"""A split's images and labels as tensors, from which batches are read on the training device."""

import warnings
from functools import cached_property

import torch
from torch import Tensor

from scnnbench.data.dataset import Split
from scnnbench.data.preprocessing import get_pixel_transform
from scnnbench.results.training import Scaling

_MAX_GPU_MEMORY_FRACTION = 0.4  # of the free memory; the rest is for the model and its activations


class DeviceSplit:
    """A split, with the run's input scaling.

    On the CPU, `pixels` shares the memory of `split.images`, which may be a read-only memory map.
    It is copied to a GPU only if it fits there. Otherwise `read_pixels` transfers each batch.

    `scaling` may be None only for standardized images, which are never scaled again.
    """

    def __init__(self, split: Split, scaling: Scaling | None, device: str) -> None:
        self.device, self._is_standardized = device, split.is_standardized
        with warnings.catch_warnings():  # the tensor is never written to
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            self.pixels = torch.from_numpy(split.images)
        if device == "cuda" and _fits_in_gpu_memory(split.images.nbytes):
            self.pixels = self.pixels.to(device)
        self.labels = torch.tensor(split.labels, device=device)
        arrays = get_pixel_transform(scaling) if scaling else ()
        self._transform = [torch.tensor(array, device=device) for array in arrays]

    def __len__(self) -> int:
        return len(self.labels)

    def read_pixels(self, indices: Tensor | slice) -> Tensor:
        """Return the unscaled images at `indices`, in new memory on the training device."""
        if isinstance(indices, slice):
            return self.pixels[indices].to(self.device, copy=True)
        return self.pixels.index_select(0, indices.to(self.pixels.device)).to(self.device)

    def scale_pixels(self, pixels: Tensor) -> Tensor:
        """Convert the result of `read_pixels` to the model's float32 input."""
        if self._is_standardized:
            return pixels
        factor, offset = self._transform
        return torch.addcmul(offset, pixels.float(), factor)

    def read_inputs(self, indices: Tensor | slice) -> Tensor:
        """Return the model's input for the images at `indices`."""
        return self.scale_pixels(self.read_pixels(indices))

    @cached_property
    def black_pixel(self) -> Tensor | None:
        """The C×1×1 value of black in standardized images, or None for 8-bit images.

        If the normalization is unknown, it is each channel's minimum.
        """
        if not self._is_standardized:
            return None
        if self._transform:
            return self._transform[1]
        return self.pixels.amin((0, 2, 3)).to(self.device)[:, None, None]


def _fits_in_gpu_memory(byte_count: int) -> bool:
    cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return byte_count <= _MAX_GPU_MEMORY_FRACTION * (torch.cuda.mem_get_info()[0] + cached_bytes)
