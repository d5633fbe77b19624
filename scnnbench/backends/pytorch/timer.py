"""Timestamps in a device's command stream, which time part of a call without synchronizing."""

import time
from typing import Any

import torch


class Timer:
    """The CPU implementation, whose events are `perf_counter` values."""

    def record_event(self) -> Any:
        return time.perf_counter()

    def synchronize(self) -> None:
        """Block until the device has finished all queued work."""

    def get_elapsed_ms(self, start: Any, end: Any) -> float:
        return float(1000 * (end - start))


class CudaTimer(Timer):
    def record_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def get_elapsed_ms(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end))


def create_timer(device: str) -> Timer:
    return CudaTimer() if device == "cuda" else Timer()
