import pytest

from scnnbench.analyzer.job import count_model
from scnnbench.backends.workers.config import ModelPayload, WorkerConfig
from scnnbench.models.resolve import resolve_model
from scnnbench.profiler.roofline.limits import WORKING_SET_BYTES, HardwareLimits
from scnnbench.profiler.roofline.model import compute_roofline


@pytest.mark.parametrize(
    ("model_name", "batch_size", "median_ms", "bound"),
    [
        ("scnnb", 1, 0.4, "memory"),
        ("scnnb", 128, 20, "compute"),
        ("lenet5", 1, 0.06, "overhead"),
        ("scnnb", 128, 400, None),
        ("lenet5", 1, 1, None),
    ],
)
def test_bound_is_reported_only_near_the_measured_time(model_name, batch_size, median_ms, bound):
    model = resolve_model(model_name, batch=batch_size)
    counts = count_model(model)
    config = WorkerConfig(ModelPayload(model), "torch", "cpu", "inference", 1, "fp32", None)
    limits = HardwareLimits(100e9, [40e9] * len(WORKING_SET_BYTES), 0.005)
    roofline = compute_roofline(counts, config, median_ms, limits)
    floor_ms = 1000 * max(counts.flops / 100e9, counts.bytes_moved / 40e9)
    assert (roofline.bound, roofline.share) == (bound, pytest.approx(floor_ms / median_ms))
    assert roofline.achieved_flops_per_s == pytest.approx(1000 * counts.flops / median_ms)
    legacy_roofline = roofline.model_copy(update={"bound": bound or "compute"})
    assert legacy_roofline.attained_bound == bound
