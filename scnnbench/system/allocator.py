"""Settings of glibc's allocator. Each lasts until the process exits."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_MAX_THRESHOLD = 2**31 - 1
_PROBE_BYTES = 40 * 2**20  # above the 32 MiB to which glibc raises its mmap threshold by itself


def disable_malloc_trim() -> bool:
    """Keep freed blocks mapped in the heap.

    By default, each large tensor is unmapped when freed and page-faults again in the next step.

    Returns:
        Whether the setting took effect.

    Example:
        >>> is_retained = disable_malloc_trim()  # doctest: +SKIP
    """
    if platform.machine() == "aarch64":  # torch allocates with mimalloc, which ignores mallopt
        return False
    options = {_M_MMAP_THRESHOLD: _MAX_THRESHOLD, _M_TRIM_THRESHOLD: _MAX_THRESHOLD}
    return _set_options(options) and _is_freed_block_retained()


def lower_mmap_threshold() -> None:
    """Allocate blocks of 64 KiB or more with mmap.

    Resident memory then tracks live allocations instead of heap fragmentation.

    Example:
        >>> lower_mmap_threshold()  # doctest: +SKIP
    """
    _set_options({_M_MMAP_THRESHOLD: 2**16})


def _set_options(options: dict[int, int]) -> bool:
    if platform.libc_ver()[0] != "glibc":
        return False
    return all(ctypes.CDLL(None).mallopt(option, value) for option, value in options.items())


def _is_freed_block_retained() -> bool:
    """Test whether a freed block keeps its contents, which requires that its pages stay mapped.

    mallopt's return value is insufficient: glibc up to 2.34 caps the threshold, and LD_PRELOAD can
    replace malloc.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    retained = False
    # A small allocation between two attempts can shift the block, so allow a second comparison.
    for _ in range(3):
        if not (block := libc.malloc(_PROBE_BYTES)):
            break
        marker = ctypes.c_uint64.from_address(block + _PROBE_BYTES // 2)
        retained, marker.value = retained or marker.value == block, block
        libc.free(block)
    return retained
