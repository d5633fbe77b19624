"""Machine information on other platforms, with mocks of /proc, /sys and libc."""

import platform
import subprocess
import sys

import psutil
import pytest

from scnnbench.errors import InputError
from scnnbench.system import allocator, cgroups, contention, machine

GIB = 2**30
V1_MOUNT = "37 36 0:33 {subtree} {root}/{controller} rw - cgroup cgroup rw,{controller}"


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(cgroups, "PROC_SELF", tmp_path / "proc")

    def write_cgroups(membership, files, subtree="/"):
        mounts = [
            V1_MOUNT.format(subtree=subtree, root=tmp_path, controller=controller)
            for controller in ("cpu", "memory")
        ]
        files = files | {"proc/cgroup": membership, "proc/mountinfo": "\n".join(mounts)}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return write_cgroups


@pytest.mark.parametrize("subtree", ["/", "/docker/abc"])
def test_cgroup_v1_limits_of_an_ancestor_apply(write_cgroups, subtree):
    group = f"{subtree.rstrip('/')}/job/step"
    files = {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/job/memory.limit_in_bytes": GIB}
    for directory, quota in {"": -1, "job": 300_000, "job/step": -1, "other": 100_000}.items():
        files[f"cpu/{directory}/cpu.cfs_quota_us"] = quota
        files[f"cpu/{directory}/cpu.cfs_period_us"] = 100_000
    membership = f"4:memory:{group}\n3:cpuset:/other\n2:cpu,cpuacct:{group}\n0::/"
    root = write_cgroups(membership, files, subtree)
    assert (machine.get_usable_cpu_count(root), machine.get_memory_limit(root)) == (3, GIB)


def test_cgroup_v2_limits_of_an_ancestor_apply(write_cgroups):
    files = {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}
    root = write_cgroups("0::/a/b", files | {"a/memory.max": GIB, "a/b/memory.max": "max"})
    assert (machine.get_usable_cpu_count(root), machine.get_memory_limit(root)) == (2, GIB)


def test_memory_limit_without_cgroups_is_physical_memory(write_cgroups):
    assert machine.get_memory_limit(write_cgroups("0::/", {})) == psutil.virtual_memory().total


def run_python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce RLIMIT_AS")
def test_address_space_limit_is_recorded_and_keeps_the_machine_id():
    code = (
        "import resource; from scnnbench.system.machine import get_machine_info;"
        f"resource.setrlimit(resource.RLIMIT_AS, ({GIB}, -1));"
        "print(get_machine_info().memory_bytes, get_machine_info().id)"
    )
    assert run_python(code) == [str(GIB), machine.get_machine_info().id]


def format_arm_cpuinfo(*ids):
    return "\n\n".join(
        f"processor\t: {index}\nFeatures\t: fp asimd\nCPU implementer\t: {implementer}\n"
        f"CPU architecture: 8\nCPU variant\t: 0x1\nCPU part\t: {part}\nCPU revision\t: 1"
        for index, (implementer, part) in enumerate(ids)
    )


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        (format_arm_cpuinfo(("0x41", "0xd0c"), ("0x41", "0xd0c")), "Neoverse-N1"),
        (format_arm_cpuinfo(("0x41", "0xd05"), ("0x41", "0xd0b")), "Cortex-A55 + Cortex-A76"),
        (format_arm_cpuinfo(("0xc0", "0xac3")), "ARM implementer 0xc0 part 0xac3"),
        ("model name\t: AMD EPYC\nflags\t\t: sse2 avx2\n", "AMD EPYC (AVX2)"),
    ],
)
def test_cpu_name_on_linux(monkeypatch, cpuinfo, expected):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(machine, "_read_cpuinfo", lambda: cpuinfo)
    assert machine.get_machine_info().cpu == expected


def test_cpu_name_on_macos(monkeypatch):
    sysctl_result = subprocess.CompletedProcess([], 0, stdout="Apple M3 Pro\n")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(subprocess, "run", lambda *args, **options: sysctl_result)
    monkeypatch.setattr(machine, "_read_cpuinfo", str)
    monkeypatch.setattr(machine, "_get_macos_name", machine._get_macos_name.__wrapped__)
    assert machine.get_machine_info().cpu == "Apple M3 Pro"


def test_require_posix(monkeypatch):
    machine.require_posix("export")
    monkeypatch.delattr("os.fork")
    with pytest.raises(InputError, match=r"scnnbench export.*Windows"):
        machine.require_posix("export")


@pytest.mark.parametrize(
    ("content", "expected"), [(None, False), ("0 0 0", False), ("9 0 1", True)]
)
def test_contention_detection_needs_schedstat(tmp_path, monkeypatch, content, expected):
    (tmp_path / "1").mkdir()
    if content:
        (tmp_path / "1/schedstat").write_text(content)
    monkeypatch.setattr(contention, "_TASK_DIRECTORY", tmp_path)
    assert contention.can_detect_contention() is expected


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("mock_statement", ["", "allocator._set_options = lambda options: True"])
def test_disable_malloc_trim_succeeds_only_if_page_faults_stop(mock_statement):
    """The mock is a mallopt that reports success and has no effect."""
    is_retained, fault_count = run_python(f"""
import resource
from scnnbench.system import allocator
{mock_statement}
print(allocator.disable_malloc_trim())
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 2**26
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
""")
    assert is_retained == str(int(fault_count) < 8)


def test_allocator_is_unchanged_on_aarch64(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(allocator, "_set_options", lambda options: pytest.fail("mallopt called"))
    assert not allocator.disable_malloc_trim()
