"""Running a function over the chunks of a dataset on all usable cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from scnnbench.system.machine import get_usable_cpu_count


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order. An exception cancels the items that have not started."""
    pool = ThreadPoolExecutor(get_usable_cpu_count())
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def list_chunks(item_count: int, max_size: int) -> list[slice]:
    """Divide a range into slices of at most `max_size` items, with several for each core."""
    size = max(1, min(max_size, item_count // (4 * get_usable_cpu_count())))
    return [slice(start, min(start + size, item_count)) for start in range(0, item_count, size)]
