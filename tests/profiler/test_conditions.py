"""The conditions of a measurement: contention notes, energy counters and the timing lock."""

import threading

import pytest

from scnnbench.profiler import record_builder
from scnnbench.system import energy
from scnnbench.system.lock import acquire_timing_lock


@pytest.mark.parametrize("can_detect", [True, False])
def test_note_mentions_repeated_blocks_only_with_contention_detection(monkeypatch, can_detect):
    monkeypatch.setattr(record_builder, "can_detect_contention", lambda: can_detect)
    (note,) = record_builder.list_contention_notes(is_contended=False, background_cores=3)
    assert ("were repeated" in note) == can_detect


def test_rapl_counts_each_package_once_and_handles_counter_overflow(tmp_path):
    def write_zone(directory_name, zone_name, energy_uj):
        (tmp_path / directory_name).mkdir(exist_ok=True)
        attributes = {"name": zone_name, "energy_uj": energy_uj, "max_energy_range_uj": 10_000_000}
        for key, value in attributes.items():
            (tmp_path / directory_name / key).write_text(f"{value}\n")

    def process_images(seconds):
        write_zone("intel-rapl:0", "package-0", 1_000_000)
        write_zone("intel-rapl:0:0", "core", 900_000)
        return 100

    assert energy.measure_cpu_energy(process_images, tmp_path) is None
    write_zone("intel-rapl:0", "package-0", 9_000_000)
    write_zone("intel-rapl:0:0", "core", 0)
    assert energy.measure_cpu_energy(process_images, tmp_path).joules_per_image == pytest.approx(
        0.02
    )


def test_second_job_waits_for_the_lock():
    events, is_waiting = [], threading.Event()

    def run_second_job():
        with acquire_timing_lock(is_waiting.set):
            events.append("second starts")

    thread = threading.Thread(target=run_second_job)
    with acquire_timing_lock(lambda: events.append("first waits")):
        thread.start()
        assert is_waiting.wait(60)
        events.append("first ends")
    thread.join()
    assert events == ["first ends", "second starts"]
