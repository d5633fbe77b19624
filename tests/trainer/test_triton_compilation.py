"""The interpreter accepts code that Triton's compiler rejects, so compile the kernels too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNEL_NAMES = {
    "epilogue_forward",
    "epilogue_backward",
    "conv_forward",
    "add_weight_gradient",
    "head_forward_backward",
    "update_weights",
}
MAX_SHARED_BYTES = 99 * 1024  # per block on sm_86 and sm_89, the minimum of the supported GPUs


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_of_builtin_models_compile(capability, pytestconfig):
    pytest.importorskip("triton")
    # Triton keys its cache by source and compiler version, so a rerun compiles only what changed.
    env = os.environ | {"TRITON_CACHE_DIR": str(pytestconfig.cache.mkdir("triton"))}
    env.pop("TRITON_INTERPRET", None)
    script = Path(__file__).with_name("compile_triton_kernels.py")
    command = [sys.executable, script, str(capability)]
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    variants = json.loads(process.stdout)
    assert {variant["name"] for variant in variants} >= KERNEL_NAMES
    for variant in variants:
        assert variant["target"] == f"sm_{capability}"
        assert variant["cubin_bytes"] > 0 and variant["shared_bytes"] <= MAX_SHARED_BYTES
