import gzip
import hashlib
import pickle
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from scnnbench import InputError
from scnnbench.data import cache
from scnnbench.data.builtin import discovery, download
from scnnbench.data.builtin.registry import BUILTIN_DATASETS, CIFAR10_JPEG, IDX_FILES, MNIST
from scnnbench.data.formats import cifar
from scnnbench.data.loading import load_dataset


@pytest.fixture
def official_directory(tmp_path, monkeypatch, digit_arrays, write_idx):
    """A directory of small IDX files, whose hashes are registered as MNIST's."""
    directory = write_idx(tmp_path / "original", digit_arrays)
    contents = [gzip.decompress((directory / name).read_bytes()) for name in IDX_FILES]
    hashes = tuple(hashlib.sha256(content).hexdigest() for content in contents)
    monkeypatch.setitem(BUILTIN_DATASETS, "mnist", replace(MNIST, hashes=hashes))
    return directory


def test_real_mnist(shared_directory):
    dataset = load_dataset("MNIST", shared_directory / "data")
    assert (dataset.info.name, dataset.info.official) == ("mnist", True)
    assert dataset.info.digest == "070e656431bf03c27695"  # stored in released records
    assert dataset.train.images.shape == (60_000, 1, 28, 28)
    assert dataset.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert dataset.test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert dataset.train.images.mean() / 255 == pytest.approx(0.1307, abs=1e-4)
    with pytest.raises(InputError, match="contains mnist, not fashion-mnist"):
        load_dataset("fashion-mnist", shared_directory / "data/mnist")


def test_debians_fashion_mnist(monkeypatch):
    system_directory = Path("/usr/share/datasets")
    if not (system_directory / "fashion-mnist").is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    monkeypatch.setattr(discovery, "SYSTEM_DIRECTORY", system_directory)
    dataset = load_dataset("Fashion_MNIST")
    assert dataset.info.official and dataset.info.classes[dataset.train.labels[0]] == "Ankle boot"


def test_real_jpeg_copy_is_identified(shared_directory):
    dataset = load_dataset("cifar10-jpeg", shared_directory / "data")
    assert (dataset.info.name, dataset.info.official) == ("cifar10-jpeg", False)
    assert "not the original pixels" in dataset.info.notes[0]
    assert np.bincount(dataset.train.labels).tolist() == [5000] * 10
    assert dataset.test.images.shape == (10_000, *CIFAR10_JPEG.image_shape)
    assert load_dataset(shared_directory / "data/cifar10-jpeg.tar.xz").info == dataset.info


def test_missing_cifar10_suggests_the_jpeg_copy(tmp_path):
    (tmp_path / "cifar10-jpeg.tar.xz").touch()
    with pytest.raises(InputError, match="use --dataset cifar10-jpeg"):
        load_dataset("cifar10", tmp_path)


def test_real_cifar10(shared_directory):
    dataset = load_dataset("cifar10", shared_directory / "data")
    assert (dataset.info.name, dataset.info.official) == ("cifar10", True)
    assert np.bincount(dataset.train.labels).tolist() == [5000] * 10
    assert np.bincount(dataset.test.labels).tolist() == [1000] * 10
    assert dataset.train.labels[:5].tolist() == [6, 9, 9, 4, 1]
    assert dataset.test.labels[:5].tolist() == [3, 8, 8, 0, 6]
    assert dataset.train.images[0, :, 0, :2].tolist() == [[59, 43], [62, 46], [63, 45]]
    channel_means = dataset.train.images.mean(axis=(0, 2, 3)) / 255
    assert channel_means == pytest.approx([0.4914, 0.4822, 0.4465], abs=1e-4)


def test_builtin_shape_does_not_import_numpy():
    code = (
        "import sys; from scnnbench.data.shapes import get_dataset_shape;"
        "print(get_dataset_shape('CIFAR-10'), 'numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"((3, 32, 32), 10) False\n"


@pytest.mark.parametrize(
    ("subdirectory", "names"),
    [
        (".", IDX_FILES),
        ("MNIST/raw", [name.removesuffix(".gz") for name in IDX_FILES]),
        ("data/mnist", [name.replace("-idx", ".idx").removesuffix(".gz") for name in IDX_FILES]),
    ],
)
def test_copies_on_disk(official_directory, digit_arrays, write_idx, tmp_path, subdirectory, names):
    write_idx(tmp_path / "root" / subdirectory, digit_arrays, names)
    dataset = load_dataset("mnist", tmp_path / "root")
    assert dataset.info.official and np.array_equal(dataset.test.images[:, 0], digit_arrays[2])


def test_keras_copy_is_found_by_default(official_directory, digit_arrays, tmp_path):
    (directory := tmp_path / "keras/datasets").mkdir(parents=True)
    keys = ("x_train", "y_train", "x_test", "y_test")
    np.savez(directory / "mnist.npz", **dict(zip(keys, digit_arrays, strict=True)))
    assert load_dataset("mnist").info.official


def test_data_directories_from_the_environment(official_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("SCNNBENCH_DATA_DIR", f"{tmp_path / 'absent'}:{official_directory}")
    assert load_dataset("mnist").info.official


def test_cached_copy_is_used_after_its_source_is_deleted(official_directory):
    first = load_dataset("mnist", official_directory)
    shutil.rmtree(official_directory)
    assert np.array_equal(load_dataset("mnist").train.images, first.train.images)


@pytest.mark.parametrize("offset", [0, 200, -400, -1])
def test_corrupt_cache_entry_is_not_used(official_directory, digit_arrays, offset):
    load_dataset("mnist", official_directory)
    content = bytearray(cache.get_entry_path("mnist").read_bytes())
    content[offset] ^= 1
    cache.get_entry_path("mnist").write_bytes(content)
    with pytest.raises(InputError, match="not on this machine"):
        load_dataset("mnist")
    assert np.array_equal(
        load_dataset("mnist", official_directory).test.images[:, 0], digit_arrays[2]
    )


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: content[:-9], lambda content: b"<html>404</html>", lambda content: b""],
)
def test_corrupt_file_is_reported_despite_a_valid_cache_entry(official_directory, corrupt):
    load_dataset("mnist", official_directory)
    path = official_directory / IDX_FILES[2]
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=f"{IDX_FILES[2]} is truncated"):
        load_dataset("mnist", official_directory)


def test_modified_copy_is_named_unofficial(official_directory, digit_arrays, write_idx, tmp_path):
    digit_arrays[1][0] = 7
    directory = write_idx(tmp_path / "MNIST", digit_arrays)
    with pytest.raises(InputError, match=r"differs from the official train-labels-idx1-ubyte\."):
        load_dataset("mnist", directory)
    info = load_dataset(directory).info
    assert info.name.startswith("unofficial-mnist-") and not info.official
    assert load_dataset(official_directory).info.name == "mnist"


def test_another_shape_is_another_dataset(official_directory):
    dataset = load_dataset("mnist", official_directory, image_shape=(3, 8, 8))
    assert (dataset.info.name, dataset.info.official) == ("mnist-at-3x8x8", False)
    assert dataset.train.images.shape == (30, 3, 8, 8)
    assert load_dataset("mnist").info.official


def test_unknown_name_and_missing_directory_are_rejected(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'mnist'"):
        load_dataset("mnsit")
    with pytest.raises(InputError, match="absent does not exist"):
        load_dataset("mnist", tmp_path / "absent")


def write_cifar(directory, monkeypatch, is_binary):
    """Write six batches of ten images, and register their hashes as the official ones."""
    directory.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (6, 10, 3072), np.uint8)
    hashes = cifar.BINARY_SHA1 if is_binary else cifar.PYTHON_MD5
    for name, batch in zip(list(hashes), pixels, strict=True):
        if is_binary:
            content = b"".join(bytes([label]) + row.tobytes() for label, row in enumerate(batch))
        else:
            content = pickle.dumps({"data": batch, "labels": list(range(10))}, protocol=2)
        (directory / name).write_bytes(content)
        monkeypatch.setitem(
            hashes, name, hashlib.new("sha1" if is_binary else "md5", content).hexdigest()
        )
    return pixels


@pytest.mark.parametrize("is_archived", [False, True])
@pytest.mark.parametrize("is_binary", [False, True])
def test_cifar_layouts(tmp_path, monkeypatch, is_binary, is_archived):
    directory = tmp_path / "root" / ("cifar-10-batches-bin" if is_binary else "cifar-10-batches-py")
    pixels = write_cifar(directory, monkeypatch, is_binary)
    if is_archived:
        name = "cifar-10-binary.tar.gz" if is_binary else "cifar-10-python.tar.gz"
        with tarfile.open(directory.parent / name, "w:gz") as archive:
            archive.add(directory, directory.name)
        shutil.rmtree(directory)
    dataset = load_dataset("cifar10", directory.parent)
    assert dataset.info.official and dataset.train.labels.tolist() == list(range(10)) * 5
    assert dataset.test.images[3, 1, 2, 5] == pixels[5, 3, 1024 + 2 * 32 + 5]


def test_no_pickle_is_loaded_before_its_hash_is_checked(tmp_path, monkeypatch):
    write_cifar(tmp_path / "root", monkeypatch, is_binary=False)
    (tmp_path / "root/data_batch_1").write_bytes(pickle.dumps({"data": [], "labels": []}))
    monkeypatch.setattr(pickle, "loads", lambda *args, **options: pytest.fail("it was loaded"))
    with pytest.raises(InputError, match="data_batch_1 is not the official"):
        load_dataset("cifar10", tmp_path / "root")


@pytest.fixture
def server(official_directory):
    """Serve /BEHAVIOR/mnist/FILE on loopback, and record the requested paths."""

    class MirrorHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.end_headers()

        def do_GET(self):
            http_server.requested_paths.append(self.path)
            _, behavior, _, name = self.path.split("/")
            content = (official_directory / name).read_bytes()
            if behavior == "wrong":
                content = gzip.compress(gzip.decompress(content)[:-1] + b"\x01")
            if behavior == "flaky":
                behavior = ("good", "busy", "truncated")[
                    http_server.requested_paths.count(self.path) % 3
                ]
            self.send_response({"missing": 404, "busy": 503}.get(behavior, 200))
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:20] if behavior == "truncated" else content)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as http_server:
        http_server.requested_paths, http_server.base_url = (
            [],
            f"http://127.0.0.1:{http_server.server_port}",
        )
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield http_server
        http_server.shutdown()


@pytest.fixture
def bound_socket():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket


def test_download_skips_failing_mirrors(server, bound_socket, monkeypatch):
    mirrors = [
        f"{server.base_url}/{behavior}" for behavior in ("missing", "truncated", "wrong", "good")
    ]
    unreachable_url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
    monkeypatch.setenv("SCNNBENCH_MIRROR", ",".join([unreachable_url, *mirrors]))
    events = []
    assert load_dataset("mnist", progress=lambda *event: events.append(event)).info.official
    assert any(
        label == f"Downloading {IDX_FILES[0]}" and completed == total > 0
        for label, completed, total in events
    )
    server.requested_paths.clear()
    assert load_dataset("mnist").info.official and not server.requested_paths


def test_download_retries_transient_failures(server, monkeypatch):
    monkeypatch.setenv("SCNNBENCH_MIRROR", f"{server.base_url}/flaky")
    assert load_dataset("mnist").info.official
    assert len(server.requested_paths) == 3 * len(IDX_FILES)


@pytest.mark.parametrize(
    ("behavior", "request_count", "message"),
    [("busy", 4, r"failed 4 times \(HTTP 503\)"), ("missing", 1, "HTTP 404")],
)
def test_download_retries_are_bounded(server, monkeypatch, behavior, request_count, message):
    monkeypatch.setenv("SCNNBENCH_MIRROR", f"{server.base_url}/{behavior}")
    with pytest.raises(InputError, match=message):
        load_dataset("mnist")
    assert len(server.requested_paths) == request_count


def test_concurrent_callers_download_once(server, monkeypatch):
    monkeypatch.setenv("SCNNBENCH_MIRROR", f"{server.base_url}/good")
    with ThreadPoolExecutor(3) as pool:
        assert all(dataset.info.official for dataset in pool.map(load_dataset, ["mnist"] * 3))
    assert len(server.requested_paths) == len(IDX_FILES)


def test_download_with_wrong_content_is_deleted(server, monkeypatch):
    monkeypatch.setenv("SCNNBENCH_MIRROR", f"{server.base_url}/wrong")
    with pytest.raises(InputError, match="Its files are not the official ones"):
        load_dataset("mnist")
    cache_paths = cache.get_entry_path("mnist").parent.rglob("*")
    assert [path for path in cache_paths if path.is_file() and path.suffix != ".lock"] == []


@pytest.mark.parametrize("is_listening", [False, True])
def test_offline_error_lists_the_required_files_without_credentials(
    bound_socket, monkeypatch, is_listening
):
    if is_listening:
        bound_socket.listen()
    monkeypatch.setattr(download, "PROBE_TIMEOUT_S", 0.1)
    monkeypatch.setenv(
        "SCNNBENCH_MIRROR", f"http://me:pw@127.0.0.1:{bound_socket.getsockname()[1]}"
    )
    with pytest.raises(InputError, match="No response") as error_info:
        load_dataset("mnist")
    assert all(word in str(error_info.value) for word in (*IDX_FILES, "--data-dir"))
    assert "me:pw" not in str(error_info.value)
