"""Batched image augmentation, on the device that holds the images."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scnnbench.trainer.recipes import Recipe


@dataclass(frozen=True)
class AugmentationParams:
    """One epoch's random parameters for N images. A field is None if the recipe disables it."""

    flip_mask: Tensor | None  # N booleans
    crop_offsets: Tensor | None  # N×2: the crop's top and left in the padded image
    affine_matrices: Tensor | None  # N×2×3: output (x, y) to input (x, y), in pixels from center


def sample_augmentation(
    recipe: Recipe, shape: tuple[int, ...], rng: np.random.Generator, device: str
) -> AugmentationParams:
    """Sample the augmentation of every image in an epoch.

    Args:
        recipe: The source of `flip`, `shift`, `rotation`, `zoom` and `translate`.
        shape: The NCHW shape of the training images.
        rng: The epoch's random generator.
        device: The device that holds the images.

    Returns:
        The parameters, on `device`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> sample_augmentation(Recipe(shift=2), (5, 1, 8, 8), rng, "cpu").crop_offsets.shape
        torch.Size([5, 2])
    """
    image_count, _, height, width = shape
    flip_mask = crop_offsets = affine_matrices = None
    if recipe.flip:
        flip_mask = rng.random(image_count) < 0.5
    if recipe.shift:
        crop_offsets = rng.integers(2 * recipe.shift + 1, size=(image_count, 2))
    if recipe.rotation or recipe.zoom or recipe.translate:
        # As in Keras's ImageDataGenerator: rotation ∘ translation ∘ per-axis zoom.
        angles = np.deg2rad(rng.uniform(-recipe.rotation, recipe.rotation, image_count))
        cos, sin = np.cos(angles), np.sin(angles)
        rotations = np.stack([cos, -sin, sin, cos], 1).reshape(image_count, 2, 2)
        zooms = rng.uniform(1 - recipe.zoom, 1 + recipe.zoom, (image_count, 2))
        translations = rng.uniform(-1, 1, (image_count, 2)) * recipe.translate * [width, height]
        transforms = np.zeros((image_count, 2, 3))
        transforms[:, [0, 1], [0, 1]], transforms[:, :, 2] = zooms, translations
        affine_matrices = (rotations @ transforms).astype(np.float32)
    arrays = flip_mask, crop_offsets, affine_matrices
    return AugmentationParams(
        *(None if array is None else torch.from_numpy(array).to(device) for array in arrays)
    )


def augment_images(
    pixels: Tensor,
    params: AugmentationParams,
    param_slice: slice,
    padding: int,
    fill: Tensor | None = None,
) -> Tensor:
    """Flip, crop and warp a batch of images.

    Args:
        pixels: NCHW images, in uint8 or standardized.
        params: The result of `sample_augmentation`.
        param_slice: The N entries of `params` that apply to these images.
        padding: The recipe's `shift`.
        fill: The C×1×1 value of the padding. Default: 0.

    Returns:
        The images in float32, on the scale of `pixels`.

    Example:
        >>> pixels = torch.tensor([[[[0, 255]]]], dtype=torch.uint8)
        >>> params = AugmentationParams(torch.tensor([True]), None, None)
        >>> augment_images(pixels, params, slice(0, 1), 0).tolist()
        [[[[255.0, 0.0]]]]
    """
    image_count, _, height, width = pixels.shape
    if params.flip_mask is not None:
        is_flipped = params.flip_mask[param_slice, None, None, None]
        pixels = torch.where(is_flipped, pixels.flip(3), pixels)
    if params.crop_offsets is not None:
        padded = functional.pad(pixels, [padding] * 4)
        if fill is not None:
            padded.copy_(fill)[:, :, padding:-padding, padding:-padding] = pixels
        crops = padded.unfold(2, height, 1).unfold(3, width, 1)
        rows, columns = params.crop_offsets[param_slice].T
        pixels = crops[torch.arange(image_count, device=pixels.device), :, rows, columns]
    if params.affine_matrices is None:
        return pixels.float()
    return _warp_images(pixels.float(), params.affine_matrices[param_slice])


def _warp_images(images: Tensor, matrices: Tensor) -> Tensor:
    image_count, _, height, width = images.shape
    xs, ys = (torch.arange(size, device=images.device) - (size - 1) / 2 for size in (width, height))
    points = torch.stack(
        [xs.repeat(height), ys.repeat_interleave(width), xs.new_ones(height * width)]
    )
    # One matmul for all images is several times faster than affine_grid.
    normalized_matrices = matrices * matrices.new_tensor([[2 / width], [2 / height]])
    grid = (normalized_matrices.view(-1, 3) @ points).view(image_count, 2, height, width)
    return functional.grid_sample(
        images, grid.permute(0, 2, 3, 1), "bilinear", "border", align_corners=False
    )
