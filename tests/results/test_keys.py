"""Digests and keys of format version 1. Changing a literal here invalidates users' stored runs."""

from dataclasses import dataclass, replace

import pytest

from scnnbench.models.identity import compute_model_digest
from scnnbench.models.layers.types import LayerList, Pool
from scnnbench.models.resolve import create_layer_list_spec, resolve_model
from scnnbench.results.records import DatasetInfo
from scnnbench.trainer.job import TrainConfig, compute_training_key
from scnnbench.trainer.recipes import Recipe

MODEL_DIGESTS = {
    "scnnb": "0a17dcc3b18ca7974151",
    "scnnb-a": "14c48209264f60f6ee66",
    "scnnb-b": "cbc8c9cd8356d038a88f",
    "scnnb-gap": "3cd4ce612be49d94ae49",
    "icnn": "9a064f48c9dd7ad59443",
    "icnn-base": "085237428b07c39e0431",
    "icnn-da": "085237428b07c39e0431",
    "icnn-bn": "9a064f48c9dd7ad59443",
    "lenet5": "93908b3f13e8fa8f5cf9",
}


@pytest.mark.parametrize(("name", "expected"), MODEL_DIGESTS.items())
def test_builtin_model_digest(name, expected):
    assert compute_model_digest(resolve_model(name)) == expected


@pytest.mark.parametrize(
    ("name", "recipe", "changes", "expected"),
    [
        ("scnnb", None, {}, "285f84b7b4520ee9a302"),
        ("scnnb", "fast", {}, "4091f188d0ff00b92c9f"),
        ("icnn", None, {}, "872bee6b9cc14f08fcfa"),
        ("lenet5", "fast", {"epochs": 3}, "b2180f3314a0f04371d6"),
    ],
)
def test_training_key(name, recipe, changes, expected):
    dataset = DatasetInfo(
        name="mnist",
        digest="d",
        official=True,
        image_shape=(1, 28, 28),
        classes=list("0123456789"),
        train_size=60_000,
        test_size=10_000,
    )
    job = TrainConfig(resolve_model(name), "mnist", recipe=recipe, changes=changes)
    assert compute_training_key(job, dataset) == expected


def test_new_layer_field_is_hashed_only_when_set():
    @dataclass(frozen=True)
    class DilatedPool(Pool):
        dilation: int = 1  # a version 1 name, but of another layer type

    def compute_digest(layer):
        return compute_model_digest(create_layer_list_spec("model", LayerList((layer,))))

    extended = DilatedPool("max_pool")
    assert compute_digest(extended) == compute_digest(Pool("max_pool"))
    assert compute_digest(replace(extended, dilation=2)) != compute_digest(extended)


def test_new_recipe_field_is_hashed_only_when_set():
    class MixupRecipe(Recipe):
        mixup: float = 0.0

    expected = Recipe().select_key_fields()
    assert MixupRecipe().select_key_fields() == expected
    assert MixupRecipe(mixup=0.2).select_key_fields() == expected | {"mixup": 0.2}
