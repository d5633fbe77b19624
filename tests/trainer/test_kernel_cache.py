"""The location of numba's cache."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("is_cache_writable", [True, False])
def test_kernels_compile_in_a_read_only_installation(tmp_path, is_cache_writable):
    """A regular file at a directory's path makes it unwritable, even for root."""
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    (tmp_path / "script.py").write_text(
        "import numpy as np\n"
        "from scnnbench.trainer.engines.cpu.kernels.vectors import jit_kernel\n"
        "@jit_kernel\n"
        "def fill_array(values):\n"
        "    values[:] = 7\n"
        "fill_array(values := np.zeros(1))\n"
        "print(values)\n"
    )
    cache = tmp_path / ("cache" if is_cache_writable else "home/cache")
    environment = {name: str(tmp_path / "home") for name in ("HOME", "XDG_CACHE_HOME")}
    environment |= {"SCNNBENCH_CACHE": str(cache), "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, tmp_path / "script.py"]
    assert subprocess.check_output(command, env=os.environ | environment, text=True) == "[7.]\n"
    assert any(tmp_path.rglob("*.nbi")) == is_cache_writable
