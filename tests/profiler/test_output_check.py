"""Detection of incorrect outputs, and of a fallback to another execution provider."""

from types import SimpleNamespace

import numpy as np
import pytest

from scnnbench.backends.onnxruntime.runner import CPU_PROVIDER, CUDA_PROVIDER, require_provider
from scnnbench.backends.output_check import check_outputs
from scnnbench.backends.workers.config import Reference
from scnnbench.errors import JobError


def test_check_measures_the_error_and_rejects_a_mismatch():
    expected = np.array([[3.0, 4.0, -np.inf]], np.float32)
    reference = Reference([], [expected], "torch fp32")
    perturbed = expected + np.float32([0.05, 0, 0])
    assert check_outputs([perturbed], reference, "bf16").error == pytest.approx(0.01, rel=1e-4)
    for outputs in ([perturbed], [expected * np.nan], [expected.T], [], [expected, expected]):
        with pytest.raises(JobError, match="mismatch"):
            check_outputs(outputs, reference, "fp32")


def test_large_int8_error_is_accepted_only_with_labels():
    logits = np.float32([[1, 2]])
    reference = Reference([], [logits], "torch fp32")
    assert check_outputs([1.5 * logits], reference, "int8", has_labels=True).error == 0.5
    with pytest.raises(JobError, match="mismatch"):
        check_outputs([1.5 * logits], reference, "int8")


def test_fallback_to_the_cpu_fails_the_case():
    with pytest.raises(JobError, match="fell back"):
        require_provider(SimpleNamespace(get_providers=lambda: [CPU_PROVIDER]), CUDA_PROVIDER)
