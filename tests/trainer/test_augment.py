import numpy as np
import pytest
import torch
from scipy.ndimage import affine_transform

from scnnbench.trainer.augment import augment_images, sample_augmentation
from scnnbench.trainer.recipes import Recipe

ICNN_AUGMENTATION = {"rotation": 10, "zoom": 0.05, "translate": 0.05}


def apply_augmentation(images, **changes):
    recipe = Recipe(**changes)
    params = sample_augmentation(recipe, images.shape, np.random.default_rng(0), "cpu")
    augmented = augment_images(torch.from_numpy(images), params, slice(None), recipe.shift)
    return augmented.numpy(), params


@pytest.fixture
def images():
    return np.random.default_rng(1).integers(256, size=(40, 3, 14, 19), dtype=np.uint8)


def test_warp_matches_scipy_bilinear_with_edge_padding(images):
    warped, params = apply_augmentation(images, rotation=30, zoom=0.2, translate=0.2)
    center = (np.array(images.shape[2:]) - 1) / 2
    for image, actual, affine in zip(
        images, warped, params.affine_matrices.double().numpy(), strict=True
    ):
        matrix, translation = affine[::-1, 1::-1], affine[::-1, 2]  # (x, y) to (row, column)
        offset = center + translation - matrix @ center
        expected = affine_transform(image[1].astype(float), matrix, offset, order=1, mode="nearest")
        np.testing.assert_allclose(actual[1], expected, atol=2e-3)


def test_affine_params_span_exactly_the_recipe_ranges():
    matrices = sample_augmentation(
        Recipe(**ICNN_AUGMENTATION), (5000, 1, 20, 40), np.random.default_rng(0), "cpu"
    ).affine_matrices.numpy()
    angles = np.arctan2(matrices[:, 1, 0], matrices[:, 0, 0])
    zooms = np.linalg.norm(matrices[:, :, :2], axis=1)
    translations = np.einsum("nij,ni->nj", matrices[:, :, :2] / zooms[:, None], matrices[:, :, 2])
    assert np.rad2deg([angles.min(), angles.max()]) == pytest.approx([-10, 10], abs=0.05)
    assert [zooms.min(), zooms.max()] == pytest.approx([0.95, 1.05], abs=1e-3)
    assert abs(np.corrcoef(zooms.T)[0, 1]) < 0.05
    assert np.abs(translations).max(0) == pytest.approx([2, 1], abs=0.01)


def test_flip_is_horizontal(images):
    flipped, params = apply_augmentation(images, flip=True)
    flip_mask = params.flip_mask.numpy()
    assert 10 < flip_mask.sum() < 30
    assert (flipped[flip_mask] == images[flip_mask, :, :, ::-1]).all()
    assert (flipped[~flip_mask] == images[~flip_mask]).all()


def test_shift_crops_from_zero_padding(images):
    shifted, params = apply_augmentation(images, shift=2)
    padded = np.pad(images, [(0, 0), (0, 0), (2, 2), (2, 2)])
    assert set(params.crop_offsets.flatten().tolist()) == {0, 1, 2, 3, 4}
    for image, actual, (top, left) in zip(
        padded, shifted, params.crop_offsets.tolist(), strict=True
    ):
        assert (actual == image[:, top : top + 14, left : left + 19]).all()


def test_disabled_augmentation_is_identity(images):
    assert (apply_augmentation(images)[0] == images).all()
