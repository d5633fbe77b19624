"""Counting a ModelSpec, and storing its counts as a record."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from scnnbench.analyzer.aggregation import Counts, aggregate_counts, merge_layer_counts
from scnnbench.models.spec import ModelSpec

if TYPE_CHECKING:
    from scnnbench.results.records import CountRecord
    from scnnbench.results.store import Store

MAX_RECORD_LAYERS = 200
_RULES_VERSION = 2  # increment when any count changes, to invalidate stored records


def count_model(model: ModelSpec, example: Any = None) -> Counts:
    """Count a model with the reader for its kind.

    Args:
        model: The resolved model.
        example: `(args, kwargs)` for a PyTorch model. By default, inputs are generated from
            `model.inputs`.

    Returns:
        The counts of one forward pass.
    """
    if model.kind == "layers":
        from scnnbench.analyzer.layer_lists import read_layers

        return aggregate_counts(model.name, read_layers(model))
    if model.kind == "onnx":
        from scnnbench.analyzer.onnx.reader import read_onnx

        return aggregate_counts(model.name, read_onnx(model))
    from scnnbench.analyzer.pytorch.reader import read_torch

    return aggregate_counts(model.name, read_torch(model, example))


def compute_record_counts(model: ModelSpec) -> dict[str, Any]:
    """Return the model's counts in the form that a record stores."""
    return truncate_layers(count_model(model)).to_json()


def truncate_layers(counts: Counts, limit: int = MAX_RECORD_LAYERS) -> Counts:
    """Return `counts` with at most `limit` rows.

    The most expensive layers keep their order, and the last row holds the sum of the others.
    """
    if len(counts.layers) <= limit:
        return counts
    ranked = sorted(counts.layers, key=lambda layer: (-layer.macs, -layer.params, -layer.other_ops))
    top_names = {layer.name for layer in ranked[: limit - 1]}
    top_layers = [layer for layer in counts.layers if layer.name in top_names]
    remainder_name = f"({len(ranked) - len(top_names):,} others)"
    remainder = merge_layer_counts(remainder_name, "", ranked[limit - 1 :])
    return replace(counts, layers=[*top_layers, remainder])


def compute_count_key(model: ModelSpec) -> str:
    """Return the key that identifies the count record of `model`."""
    from scnnbench.models.identity import compute_model_digest
    from scnnbench.system.digest import compute_digest, compute_file_digest

    # Weights can determine which branch runs, except in a layer list.
    weights_digest = (
        compute_file_digest(model.weights) if model.weights and not model.is_layer_list else None
    )
    sizes = [str(model_input) for model_input in model.inputs], model.batch, model.classes
    return compute_digest(
        "count", _RULES_VERSION, model.name, compute_model_digest(model), sizes, weights_digest
    )


def store_count_record(
    model: ModelSpec, store: "Store", counts: Counts | None = None
) -> "CountRecord":
    """Add a count record to `store` and return it. `counts` is computed if it is None."""
    from scnnbench.results.counts import CountsInfo
    from scnnbench.results.records import CountRecord
    from scnnbench.results.store import build_record_header

    counts_json = truncate_layers(counts or count_model(model)).to_json()
    header = build_record_header("count", compute_count_key(model), model.to_info(store.directory))
    record = CountRecord(**header, counts=CountsInfo.model_validate(counts_json))
    store.add(record)
    return record
