"""Partitioning of a job's cases into groups whose samples are interleaved."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from scnnbench.backends.artifacts import ArtifactCache
from scnnbench.backends.case import Case
from scnnbench.backends.workers.config import GpuInfo
from scnnbench.errors import InputError, JobError
from scnnbench.system.machine import get_available_memory

MAX_GROUP_SIZE = 8  # the maximum number of concurrent workers
CUDA_CONTEXT_BYTES = 2**29


def group_cases(cases: Sequence[Case]) -> list[list[int]]:
    """Return groups of indices. Cases that differ only in model, backend or precision are kept
    in the same group where its size allows."""
    if len(cases) <= MAX_GROUP_SIZE:
        return [list(range(len(cases)))]
    indices_by_settings: dict[object, list[int]] = {}
    for index, case in enumerate(cases):
        settings = (case.mode, case.model.batch, case.threads)
        indices_by_settings.setdefault(settings, []).append(index)
    groups: list[list[int]] = [[]]
    for indices in indices_by_settings.values():
        chunk_size = math.ceil(len(indices) / math.ceil(len(indices) / MAX_GROUP_SIZE))
        chunk_size += chunk_size % 2  # usually keeps a model's two backends together
        for start in range(0, len(indices), chunk_size):
            chunk = indices[start : start + chunk_size]
            if len(groups[-1]) + len(chunk) > MAX_GROUP_SIZE:
                groups.append([])
            groups[-1] += chunk
    return groups


def split_by_memory(
    cases: dict[int, Case], artifacts: ArtifactCache, gpu: GpuInfo | None
) -> Iterator[list[int]]:
    """Yield groups of keys whose estimated memory is at most half of the available memory."""
    available_bytes = min(get_available_memory(), gpu.free_bytes if gpu else math.inf)
    group: list[int] = []
    group_bytes = 0
    for index, case in cases.items():
        case_bytes = CUDA_CONTEXT_BYTES if gpu else 0
        with suppress(InputError, JobError):
            counts = artifacts.get_counts(case)
            case_bytes += 3 * (counts.weight_bytes + counts.peak_activation_bytes)
            case_bytes += counts.bytes_moved if case.mode == "train" else 0  # saved activations
        if group and group_bytes + case_bytes > available_bytes / 2:
            yield group
            group, group_bytes = [], 0
        group.append(index)
        group_bytes += case_bytes
    if group:
        yield group
