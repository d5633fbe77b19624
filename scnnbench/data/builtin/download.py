"""Downloading a built-in dataset's files from its mirrors."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import requests

from scnnbench.data.builtin.registry import BuiltinDataset
from scnnbench.data.dataset import LoadProgressCallback
from scnnbench.errors import InputError

PROBE_TIMEOUT_S = 6.0  # for a mirror's first response, including DNS resolution
READ_TIMEOUT_S = 30.0
RETRY_DELAYS_S = (0.5, 2.0, 8.0)
MAX_FILE_BYTES = 2**28  # the largest official file has 163 MiB
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


def list_mirrors(builtin: BuiltinDataset) -> list[str]:
    """Return the base URLs. If SCNNBENCH_MIRROR is set, it replaces the public mirrors."""
    overrides = os.environ.get("SCNNBENCH_MIRROR", "").replace(",", " ").split()
    if overrides == ["none"] or not builtin.mirrors:
        return []
    return [f"{base.rstrip('/')}/{builtin.name}" for base in overrides] or list(builtin.mirrors)


def find_reachable_mirrors(base_urls: list[str], file_name: str) -> Iterator[str]:
    """Yield, in order, the mirrors that respond to a HEAD request for `file_name`.

    All are probed concurrently, so an offline machine waits for only one timeout. The threads are
    daemons because the request timeout does not cover DNS resolution.
    """
    reachable_urls = set()

    def probe_mirror(base_url: str) -> None:
        with suppress(requests.RequestException):
            send_request = partial(
                requests.head, f"{base_url}/{file_name}", timeout=PROBE_TIMEOUT_S
            )
            _call_with_retries(send_request, RETRY_DELAYS_S[:1])
            reachable_urls.add(base_url)

    threads = [
        threading.Thread(target=probe_mirror, args=[base_url], daemon=True)
        for base_url in base_urls
    ]
    deadline = time.monotonic() + PROBE_TIMEOUT_S
    for thread in threads:
        thread.start()
    for base_url, thread in zip(base_urls, threads, strict=True):
        thread.join(max(0, deadline - time.monotonic()))
        if base_url in reachable_urls:
            yield base_url


def download_file(
    base_url: str, file_name: str, directory: Path, progress: LoadProgressCallback
) -> None:
    """Download a file into `directory`, retrying connection errors and transient statuses."""
    transfer = partial(_stream_to_file, f"{base_url}/{file_name}", directory / file_name, progress)
    try:
        _call_with_retries(transfer, RETRY_DELAYS_S)
    except requests.RequestException as error:
        # The exception's text is omitted because its URL may contain a password.
        response = error.response
        cause = type(error).__name__ if response is None else f"HTTP {response.status_code}"
        attempt_count = len(RETRY_DELAYS_S) + 1
        raise InputError(
            f"Downloading {file_name} failed {attempt_count} times ({cause})."
        ) from None


def _call_with_retries(send_request: Callable[[], object], delays: Sequence[float]) -> None:
    for delay in delays:
        with suppress(requests.RequestException):
            send_request()
            return
        time.sleep(delay)
    send_request()


def _stream_to_file(url: str, path: Path, progress: LoadProgressCallback) -> None:
    with (
        requests.get(url, stream=True, timeout=READ_TIMEOUT_S) as response,
        path.open("wb") as file,
    ):
        if response.status_code in _TRANSIENT_STATUS_CODES:
            response.raise_for_status()
        if not response.ok:
            raise InputError(f"HTTP {response.status_code} for {path.name}.")
        total_bytes = int(response.headers.get("Content-Length", 0))
        for chunk in response.iter_content(2**16):
            file.write(chunk)
            if file.tell() > MAX_FILE_BYTES:
                raise InputError(f"{path.name} exceeds the limit of {MAX_FILE_BYTES >> 20} MiB.")
            progress(f"Downloading {path.name}", file.tell(), max(total_bytes, file.tell()))


def get_host(base_url: str) -> str:
    """Return the URL's host and port, without credentials."""
    return urlsplit(base_url).netloc.rpartition("@")[2] or base_url
