"""The CPU quota and memory limit that Linux control groups (v1 and v2) set for this process."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROC_SELF = Path("/proc/self")


def get_cpu_quota(root: Path) -> float:
    """Return the quota in cores, or infinity if there is none."""
    quotas = [math.inf]
    for directory in _list_directories(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # v2 writes "max" for no quota
                quota, period = " ".join((directory / name).read_text() for name in names).split()
                quotas.append(int(quota) / int(period))
    return min(quota for quota in quotas if quota > 0)  # v1 writes -1 for no quota


def get_memory_quota(root: Path) -> float:
    """Return the limit in bytes, or infinity if there is none."""
    limits = [math.inf]
    for directory in _list_directories(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # v2 writes "max" for no limit
                limits.append(int((directory / name).read_text()))
    return min(limits)


def _list_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors: a limit on any of them applies."""
    yield root
    # A container mounts a subtree, while /proc/self/cgroup may name the path from the host's root.
    subtrees = {Path(fields[4]): fields[3] for fields in map(str.split, _read_lines("mountinfo"))}
    for line in _read_lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount_point = (root / controller if controllers else root).resolve()  # v2 lists none
        group, subtree = PurePosixPath(path), subtrees.get(mount_point, "/")
        relative = group.relative_to(subtree) if group.is_relative_to(subtree) else PurePosixPath()
        yield from (mount_point / ancestor for ancestor in (relative, *relative.parents))


def _read_lines(name: str) -> list[str]:
    path = PROC_SELF / name
    return path.read_text(errors="surrogateescape").splitlines() if path.exists() else []
