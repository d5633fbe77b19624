"""Writing and reading records."""

import json
import sys

import pytest

from scnnbench.errors import InputError, match_choice
from scnnbench.models.resolve import resolve_model
from scnnbench.results.records import CountRecord
from scnnbench.results.store import Store, build_record_header, read_record
from scnnbench.system.files import write_atomically
from scnnbench.system.machine import get_usable_cpu_count


@pytest.fixture
def record(tmp_path):
    return CountRecord(
        **build_record_header("count", "key", resolve_model("scnnb").to_info(tmp_path))
    )


def test_record_is_never_overwritten(tmp_path, record):
    original_bytes = Store(tmp_path).add(record).read_bytes()
    with pytest.raises(FileExistsError):
        Store(tmp_path).add(record.model_copy(update={"key": "another"}))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_bytes]


def test_failed_write_preserves_the_existing_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "a") as temporary_path:
        temporary_path.write_text("incomplete")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_record_with_bom_and_crlf_is_read(tmp_path, record):
    path = Store(tmp_path).add(record)
    expected = read_record(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert read_record(path) == expected


@pytest.mark.parametrize(
    ("corrupt_text", "expected"),
    [
        (lambda text: text[:200], "truncated or invalid JSON"),
        (lambda text: "[]", "not a scnnbench record"),
        (lambda text: text.replace('"format_version":1', '"format_version":2'), "newer scnnbench"),
        (lambda text: text.replace('"cores":', '"kernels":'), "machine.cores"),
    ],
)
def test_corrupt_record_is_named_and_skipped(tmp_path, record, corrupt_text, expected):
    (tmp_path / "corrupt.json").write_text(corrupt_text(Store(tmp_path).add(record).read_text()))
    records, (message,) = Store(tmp_path).read_all()
    assert [loaded.id for loaded in records] == [record.id]
    assert "corrupt.json" in message
    assert expected in message


def test_command_omits_home_directories(tmp_path, monkeypatch):
    arguments = ["train", "/home/ann/nets.py:Tiny", "--data-dir=/home/ann/mnist/", "--seed", "1"]
    monkeypatch.setattr(sys, "argv", ["/home/ann/bin/scnnbench", *arguments])
    header = build_record_header("count", "key", resolve_model("scnnb").to_info(tmp_path))
    assert header["command"] == "scnnbench train '…/nets.py:Tiny' '--data-dir=…/mnist/' --seed 1"


@pytest.mark.parametrize(("quota", "expected"), [("max", 8), ("250000", 2), ("50000", 1)])
def test_cgroup_quota_limits_the_cpu_count(tmp_path, monkeypatch, quota, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(8), raising=False)
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    assert get_usable_cpu_count(tmp_path) == expected


def test_transposed_letters_suggest_the_intended_name():
    with pytest.raises(InputError, match="Did you mean 'models'"):
        match_choice("modles", ["modes", "models"], "key")
