"""Joins the layer samples of a case's workers with the analyzer's counts per layer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from scnnbench.analyzer.aggregation import Counts
from scnnbench.backends.runner import LayerSamples
from scnnbench.results.timing import LayerTime

_LAYER_KIND_BY_COUNT_KIND = {"linear": "dense", "matmul": "dense"} | {
    kind: kind for kind in ("conv", "pool", "norm", "activation")
}


def summarize_layers(
    passes: Sequence[tuple[list[LayerSamples], bool]], counts: Counts | None, is_module_tree: bool
) -> list[LayerTime]:
    """Return one row per timed layer.

    `passes` has each worker's samples and whether they were contended. `is_module_tree` says that
    the names are the dotted paths of nested modules, not the nodes of a flat graph.
    """
    uncontended_passes = [layers for layers, is_contended in passes if not is_contended]
    samples_by_name: dict[str, list[LayerSamples]] = defaultdict(list)
    for layers in uncontended_passes or [layers for layers, _ in passes]:
        for layer in layers:
            samples_by_name[layer.name].append(layer)
    timed_names = {
        name for samples in samples_by_name.values() for name in samples[0].source_layers
    }
    counts_by_name = defaultdict(list)
    for layer_counts in counts.layers if counts else ():
        # A fused or scripted module computes its submodules without calling them.
        ancestors = _walk_ancestors(layer_counts.name) if is_module_tree else ()
        matches = (name for name in (layer_counts.name, *ancestors) if name in timed_names)
        counts_by_name[next(matches, None)].append(layer_counts)
    parent_names = {ancestor for name in samples_by_name for ancestor in _walk_ancestors(name)}
    rows = []
    for name, samples in samples_by_name.items():
        sources = [source for key in samples[0].source_layers for source in counts_by_name[key]]
        sources.sort(key=lambda source: -source.macs)
        is_container = is_module_tree and name in parent_names
        if counts and is_container and not any(source.bytes_moved for source in sources):
            continue  # it only calls submodules, so its self time is interpreter overhead
        kind = samples[0].kind
        if kind == "other" and sources:
            kind = _LAYER_KIND_BY_COUNT_KIND.get(sources[0].kind, kind)
        times_ms = [time_ms for layer in samples for time_ms in layer.samples_ms]
        rows.append(
            LayerTime(
                name=name or "(model)",
                kind=kind,
                median_ms=max(0, median(times_ms)),
                conv_macs=sum(source.conv_macs for source in sources) if sources else None,
                macs=sum(source.macs for source in sources) if sources else None,
            )
        )
    return rows


def _walk_ancestors(name: str) -> Iterator[str]:
    """Yield the module's ancestors from its parent to the root, whose name is empty."""
    while name:
        name = name.rpartition(".")[0]
        yield name
