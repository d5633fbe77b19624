"""Worker-side measurement of the device's peak FLOP/s, bandwidth and launch overhead in PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from scnnbench.backends.microbenchmark import (
    LAUNCH_OPERATOR_COUNT,
    Workload,
    measure_max_flops,
    measure_min_seconds,
    measure_ms_per_operator,
)
from scnnbench.backends.pytorch.runner import HALF_DTYPES
from scnnbench.backends.pytorch.timer import create_timer
from scnnbench.system.torch_settings import set_tf32


def measure_peak_flops(device: str, thread_count: int, precision: str) -> float:
    """Return the higher FLOP/s of matmuls and convolutions, which use different libraries."""
    make_synchronous = _configure_torch(device, thread_count)
    if device == "cuda":
        set_tf32(precision == "tf32")
    dtype = HALF_DTYPES.get(precision, torch.float32)
    create_random = partial(torch.rand, device=device, dtype=dtype)

    def build_matmul(size: int) -> tuple[Workload, float]:
        left, right, output = (create_random(size, size) for _ in range(3))
        return make_synchronous(lambda: torch.mm(left, right, out=output)), 2 * size**3

    def build_convolution(batch_size: int) -> tuple[Workload, float]:
        images, filters = (
            create_random(shape).to(memory_format=torch.channels_last)
            for shape in ((batch_size, 64, 30, 30), (64, 64, 3, 3))
        )
        flops = 2 * batch_size * 64**2 * 9 * 28**2
        return make_synchronous(lambda: nn.functional.conv2d(images, filters)), flops

    return max(
        measure_max_flops(build_matmul, [128 * 2**exponent for exponent in range(7)]),
        measure_max_flops(build_convolution, [4**exponent for exponent in range(5)]),
    )


def measure_bandwidths(device: str, thread_count: int, sizes_bytes: list[int]) -> list[float]:
    """Return bytes/s for each working set size: the higher of reading it and copying within it."""
    make_synchronous = _configure_torch(device, thread_count)
    if device == "cuda":
        max_bytes = torch.cuda.mem_get_info()[0] // 2**21 * 2**20  # half of the free memory
        sizes_bytes = [min(size, max_bytes) for size in sizes_bytes]
    buffer = torch.ones(max(sizes_bytes) // 4, device=device)
    vector = torch.ones(1024, device=device)
    bandwidths = []
    for size in sizes_bytes:
        working_set = buffer[: size // 4]
        destination, source = working_set.chunk(2)
        workloads = (
            working_set.sum,
            partial(torch.mv, working_set.view(-1, 1024), vector),
            partial(destination.copy_, source),
        )
        times_s = [measure_min_seconds(make_synchronous(workload), 0.02) for workload in workloads]
        bandwidths.append(size / min(times_s))
    return bandwidths


def measure_launch_ms(device: str, thread_count: int, use_cuda_graph: bool) -> float:
    """Return the time of an operator with negligible computation."""
    make_synchronous = _configure_torch(device, thread_count)
    blocks = ((nn.Conv2d(1, 1, 3, padding=1), nn.ReLU()) for _ in range(LAUNCH_OPERATOR_COUNT // 2))
    network = nn.Sequential(*(layer for block in blocks for layer in block)).to(device)
    workload: Workload = partial(network, torch.ones(1, 1, 4, 4, device=device))
    if use_cuda_graph:
        make_synchronous(workload)()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            workload()
        return measure_ms_per_operator(make_synchronous(graph.replay))
    return measure_ms_per_operator(make_synchronous(workload))


def _configure_torch(device: str, thread_count: int) -> Callable[[Workload], Workload]:
    """Return a decorator that makes a workload wait for `device`."""
    torch.set_num_threads(thread_count)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    timer = create_timer(device)

    def run_and_synchronize(workload: Workload) -> None:
        workload()
        timer.synchronize()

    return lambda workload: partial(run_and_synchronize, workload)
