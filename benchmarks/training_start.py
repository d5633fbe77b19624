"""Time to the first training steps of scnnb in a fresh process, and the run's peak memory."""

import subprocess
import sys
import tempfile
import time

from benchmark_output import print_table, save_results

TRAINING_SCRIPT = """
import re, time, scnnbench
def print_time(progress):
    if progress.loss is not None:
        print(time.time(), flush=True)
scnnbench.train("scnnb", "mnist", epochs=1, device="cpu", on_progress=print_time)
print(re.search(r"VmHWM:(.*)kB", open("/proc/self/status").read())[1])
"""


def main():
    for _ in range(2):  # the first run fills the caches of kernels and data
        with tempfile.TemporaryDirectory() as directory:
            start = time.time()
            output_values = subprocess.check_output(
                [sys.executable, "-c", TRAINING_SCRIPT], cwd=directory
            ).split()
    results = {
        "seconds_to_first_steps": float(output_values[0]) - start,
        "peak_memory_bytes": int(output_values[-1]) * 1024,
    }
    print_table([results])
    save_results("training-start", results)


if __name__ == "__main__":
    main()
