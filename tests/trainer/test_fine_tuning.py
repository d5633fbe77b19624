"""Matching the outputs of trained weights to the classes of a new dataset."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from sample_models import build_linear_model
from torch import nn

from scnnbench.errors import InputError
from scnnbench.trainer.class_matching import match_classes


def rename_classes(source, names):
    """Write `source` with class i named names[i], without the classes named None."""
    arrays, path = {}, source.with_name(f"{'-'.join(map(str, names))}.npz")
    with np.load(source) as original:
        for split in ("train", "test"):
            labels = np.array(list(map(str, names)))[original[f"y_{split}"]]
            arrays[f"x_{split}"] = original[f"x_{split}"][labels != "None"]
            arrays[f"y_{split}"] = labels[labels != "None"]
    np.savez(path, **arrays)
    return path


FROZEN_WEIGHT_OPTIONS = {"recipe": "default", "learning_rate": 1e-9}


@pytest.mark.parametrize(
    "names", [("zebra", "bee", "cat"), ("cat", None, "ant"), ("ant", "BEE", "cat")]
)
def test_fine_tuning_matches_outputs_by_class_name(train_model, model_path, dataset_path, names):
    old_names = ("cat", "bee", "ant") if None in names else ("ant", "bee", "cat")
    run = train_model(model_path, rename_classes(dataset_path, old_names), epochs=2)
    assert run.test_accuracy > 0.95
    assert (
        train_model(
            run.id, rename_classes(dataset_path, names), **FROZEN_WEIGHT_OPTIONS
        ).test_accuracy
        > 0.9
    )


def test_class_names_come_from_the_record_of_older_weights(train_model, dataset_path, tmp_path):
    run = train_model(
        build_linear_model(), rename_classes(dataset_path, ("ant", "bee", "cat")), epochs=2
    )
    path = tmp_path / f"results/weights/{run.id}.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    save_file(tensors, path, {"scaling": run.record.scaling.model_dump_json()})
    renamed_path = rename_classes(dataset_path, ("zebra", "bee", "cat"))
    assert (
        train_model(
            build_linear_model(), renamed_path, weights=path, **FROZEN_WEIGHT_OPTIONS
        ).test_accuracy
        > 0.95
    )


def test_unmatchable_outputs_are_rejected(train_model, dataset_path):
    class FunctionalHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(256, 3)

        def forward(self, x):
            return self.head(x.flatten(1)).flip(1)

    run = train_model(FunctionalHead(), rename_classes(dataset_path, ("ant", "bee", "cat")))
    with pytest.raises(InputError, match="cannot be matched by name"):
        train_model(run, rename_classes(dataset_path, ("zebra", "bee", "cat")))


def test_only_unambiguous_synonyms_match():
    old_names = ["crane, bird", "crane, machine", "tabby, tabby cat", "ant"]
    assert match_classes(old_names, ["crane", "Tabby_cat", "tabby"]) == {1: 2}


class_names = st.lists(st.sampled_from(["a", "A", "b", "B", "c", "d"]), min_size=1, unique=True)


@given(class_names, class_names)
def test_class_matching_is_one_to_one_and_keeps_equal_names(old_names, new_names):
    mapping = match_classes(old_names, new_names)
    assert len(set(mapping.values())) == len(mapping)
    for name in set(old_names) & set(new_names):
        assert mapping[new_names.index(name)] == old_names.index(name)
