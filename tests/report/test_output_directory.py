"""Replacement of a report in a directory that may contain the user's files."""

import json

import pytest

from scnnbench.errors import InputError
from scnnbench.report.output_directory import MANIFEST_NAME, OutputDirectory

OLD_FILES = {"README.md": b"one\n", "old.md": b"old\n", "figures/old.png": b"\r\n"}
NEW_FILES = {"README.md": b"two\n", "tables/new.csv": b"new\n"}


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_NAME)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def directory(tmp_path):
    OutputDirectory(tmp_path / "out").replace_files(OLD_FILES)
    return tmp_path / "out"


def test_stale_files_are_deleted_and_user_files_preserved(directory):
    user_files = {
        "notes.md": b"user content",
        "figures/user.png": b"user content",
        "old.md": b"edited",
    }
    for name, content in user_files.items():
        (directory / name).write_bytes(content)
    OutputDirectory(directory).replace_files(NEW_FILES)
    assert read_files(directory) == NEW_FILES | user_files


@pytest.mark.parametrize("name", ["README.md", "tables/new.csv"])
def test_conflict_with_a_user_file_changes_nothing(directory, name):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_bytes(b"user content")
    with pytest.raises(InputError, match="Move it away"):
        OutputDirectory(directory).replace_files(NEW_FILES)
    assert read_files(directory) == OLD_FILES | {name: b"user content"}


def test_generated_files_are_recognized_after_crlf_conversion(directory):
    for name in ("README.md", "old.md", MANIFEST_NAME):
        (directory / name).write_bytes((directory / name).read_bytes().replace(b"\n", b"\r\n"))
    OutputDirectory(directory).replace_files(NEW_FILES)
    assert read_files(directory) == NEW_FILES


def test_next_write_recovers_from_an_interrupted_write(directory, monkeypatch):
    write_file = OutputDirectory._write_file

    def interrupt_on_index(self, name, content):
        if name == "README.md":
            raise KeyboardInterrupt
        write_file(self, name, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputDirectory, "_write_file", interrupt_on_index)
        OutputDirectory(directory).replace_files(NEW_FILES)
    OutputDirectory(directory).replace_files({"README.md": b"three\n"})
    assert read_files(directory) == {"README.md": b"three\n"}


def test_manifest_cannot_delete_files_outside_the_directory(directory):
    (directory.parent / "old.md").write_bytes(OLD_FILES["old.md"])
    manifest = json.loads((directory / MANIFEST_NAME).read_text())
    (directory / MANIFEST_NAME).write_text(json.dumps(manifest | {"../old.md": manifest["old.md"]}))
    OutputDirectory(directory).replace_files(NEW_FILES)
    assert (directory.parent / "old.md").exists()


def test_corrupt_manifest_deletes_nothing(directory):
    (directory / MANIFEST_NAME).write_text("[")
    OutputDirectory(directory).replace_files({"new.md": b"new"})
    assert read_files(directory) == OLD_FILES | {"new.md": b"new"}
