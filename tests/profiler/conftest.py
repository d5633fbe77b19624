import pytest

MODELS_SOURCE = """
import os
import signal
import sys
import time

import torch
from torch import nn


class Tiny(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU())
        self.head = nn.Linear(width, 4)

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))


class ExportMismatch(Tiny):
    def forward(self, x):
        print("this must not reach standard output")
        return super().forward(x) * (1.01 if torch.onnx.is_in_onnx_export() else 1)


class Crashing(Tiny):
    '''Fails in a different way at each batch size from 2 to 5.'''

    call_count = 0

    def forward(self, x):
        self.call_count += 1
        if len(x) == 2 and self.call_count > 2:
            os.kill(os.getpid(), signal.SIGSEGV)
        if len(x) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if len(x) == 4:
            torch.empty(2**50)
        if len(x) == 5 and self.call_count > 1:
            sys.exit(7)
        return super().forward(x)


class LargeActivation(Tiny):
    def forward(self, x):
        return super().forward(x) + torch.ones(len(x) * 2**23).sum()  # 32 MiB per image


class Delayed(Tiny):
    def __init__(self, seconds=0.0):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return super().forward(x)


class Blocking(Tiny):
    def forward(self, x):
        with open("pids.tmp", "w") as file:
            file.write(f"{os.getpid()} {os.getppid()}")
        os.rename("pids.tmp", "pids")
        time.sleep(1000)
"""


@pytest.fixture
def models_file(tmp_path):
    """Write nets.py to the working directory of the `cli` fixture."""
    (tmp_path / "nets.py").write_text(MODELS_SOURCE)
    return tmp_path / "nets.py"


@pytest.fixture(scope="session")
def short_timing_options():
    """Options for a timing whose measured values do not matter."""
    return "--threads", 1, "--budget", 0.01
