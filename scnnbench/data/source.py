"""Listing and opening the files of a dataset, in a directory or an archive."""

import hashlib
import io
import lzma
import os
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from scnnbench.data.limits import MAX_FILES, check_memory_limit, get_data_memory_limit
from scnnbench.errors import InputError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_READER_VERSION = 3  # increment when the same files would be decoded or split differently
TABLE_SUFFIXES = (".csv", ".tsv")
# Includes formats that Pillow may lack, so that such a file is reported instead of skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".jxl"),
)
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
_SYSTEM_FILES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file on disk, or an archive member in memory."""

    parts: tuple[str, ...]  # its path inside the source
    path: str
    content: bytes | None = None  # set for an archive member

    def open(self) -> IO[bytes]:
        return open(self.path, "rb") if self.content is None else io.BytesIO(self.content)  # noqa: PTH123


def is_image(file: SourceFile) -> bool:
    return file.parts[-1].lower().endswith(IMAGE_SUFFIXES)


def is_table(file: SourceFile) -> bool:
    return file.parts[-1].lower().endswith(TABLE_SUFFIXES)


def split_path(path: str) -> tuple[str, ...]:
    """Split a POSIX or Windows path into its components."""
    return tuple(part for part in path.replace("\\", "/").split("/") if part not in ("", "."))


def normalize_text(text: str) -> str:
    """Return NFC text that JSON can encode. macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())


@contextmanager
def wrap_read_errors(path: object, expected_format: str) -> Iterator[None]:
    """Convert the exceptions from reading an unreadable or corrupt file to InputError."""
    try:
        yield
    except InputError:
        raise
    except (*_READ_ERRORS, ValueError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        raise InputError(
            f"{path} is truncated, corrupt or not {expected_format}. Replace it with a valid copy."
        ) from None


class Source:
    """A dataset's file, directory or archive.

    `fingerprint` changes whenever a file is added, removed, renamed or modified. With
    `include_images`, a source that is one file also lists the images under its directory.
    """

    def __init__(self, path: Path, recursive: bool = True, include_images: bool = False) -> None:
        self.path = path
        self._files: list[SourceFile] = []
        if path.is_dir():
            self._scan_directory(str(path), (), recursive, {os.path.realpath(path)})
        else:
            if include_images:
                self._scan_directory(
                    str(path.parent), (), recursive, {os.path.realpath(path.parent)}
                )
            self._files = [*filter(is_image, self._files), SourceFile((path.name,), str(path))]
        self._files.sort(key=lambda file: file.parts)
        file_states = repr([_READER_VERSION, path.resolve(), *map(_read_file_state, self._files)])
        self.fingerprint = hashlib.sha256(file_states.encode()).hexdigest()

    def list_files(self) -> list[SourceFile]:
        """Return the files sorted by path. An archive's members are read into memory."""
        if self.path.is_dir() or not self.path.name.lower().endswith(ARCHIVE_SUFFIXES):
            return self._files
        files: list[SourceFile] = []
        total_bytes, limit_bytes = 0, get_data_memory_limit()
        with wrap_read_errors(self.path, "an archive"):
            for name, member_size, member in _iterate_archive_members(self.path):
                parts = split_path(name)
                if (total_bytes := total_bytes + member_size) > limit_bytes:
                    check_memory_limit(total_bytes, f"The files in {self.path}", "Extract it")
                if parts and not any(map(_is_ignored_name, parts)):
                    self._check_file_count(files)
                    files.append(SourceFile(parts, f"{self.path}/{name}", member.read()))
        return sorted(files, key=lambda file: file.parts)

    def _scan_directory(
        self, directory: str, parts: tuple[str, ...], recursive: bool, ancestors: set[str]
    ) -> None:
        with wrap_read_errors(directory, "a directory"), os.scandir(directory) as listing:
            entries = [entry for entry in listing if not _is_ignored_name(entry.name)]
        for entry in entries:
            if not entry.is_dir():
                # Extracting a Windows archive on POSIX can leave whole paths as top-level names.
                file_parts = (*parts, entry.name) if parts else split_path(entry.name)
                if parts or (file_parts and not any(map(_is_ignored_name, file_parts))):
                    self._files.append(SourceFile(file_parts, entry.path))
            elif (
                recursive and (real_path := os.path.realpath(entry.path)) not in ancestors
            ):  # skip symlink cycles
                self._scan_directory(
                    entry.path, (*parts, entry.name), recursive, ancestors | {real_path}
                )
        self._check_file_count(self._files)

    def _check_file_count(self, files: list[SourceFile]) -> None:
        if len(files) > MAX_FILES:
            raise InputError(f"{self.path} contains more files than the limit of {MAX_FILES:,}.")


def _is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _read_file_state(file: SourceFile) -> tuple[object, ...]:
    try:
        status = os.stat(file.path)  # noqa: PTH116
    except OSError:  # a broken symlink, which is reported if it is read
        return (file.parts,)
    # Copying tools can preserve mtime, but not ctime.
    return file.parts, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _iterate_archive_members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.flag_bits & 1:
                    raise InputError(f"{path} is encrypted. Extract it.")
                if entry.filename.endswith(("/", "\\")):
                    continue
                try:
                    stream = archive.open(entry)
                except NotImplementedError:  # such as Deflate64, from Windows Explorer
                    raise InputError(
                        f"{path} uses unsupported compression method {entry.compress_type}. "
                        "Extract it and pass the directory."
                    ) from None
                yield entry.filename, entry.file_size, stream
        return
    with tarfile.open(path) as tar:
        for member in tar:
            if member.issym() or member.islnk():
                raise InputError(f"{path} contains a link, {member.name}. Extract it.")
            if content := tar.extractfile(member):
                yield member.name, member.size, content
