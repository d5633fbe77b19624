"""The report's output directory, which may also contain the user's files.

A manifest lists the digest of each generated file. A file that is not in the manifest, or whose
digest differs, belongs to the user and is never overwritten or deleted.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from scnnbench.errors import InputError
from scnnbench.system.files import write_atomically

MANIFEST_NAME = ".scnnbench-report.json"
_GENERATED_PATH = re.compile(r"((tables|figures)/)?[\w-]+\.(md|csv|tex|png|pdf)")


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        for directory in (path, path / "tables", path / "figures"):
            if directory.exists() and not directory.is_dir():
                raise InputError(f"{directory} is a file, not a directory. Choose another --out.")
        self.path = path
        self.manifest = _read_manifest(path / MANIFEST_NAME)

    def choose_index_name(self) -> str:
        """Return "README", which code hosts display, or "index" if the user has a README.md."""
        has_user_readme = (self.path / "README.md").exists() and "README.md" not in self.manifest
        return "index" if has_user_readme else "README"

    def replace_files(self, files: Mapping[str, bytes]) -> None:
        """Write `files` and delete the stale files of the previous report.

        Raises InputError, before any change, if a path in `files` is one of the user's files.
        """
        new_digests = {name: _compute_digest(name, content) for name, content in files.items()}
        names = new_digests.keys() | self.manifest.keys()
        disk_digests = {name: self._read_digest(name) for name in names}
        generated_digests = {
            name: digest
            for name, digest in disk_digests.items()
            if digest and digest in (new_digests.get(name), *self.manifest.get(name, ()))
        }
        conflicts = [name for name in files if disk_digests[name] and name not in generated_digests]
        if conflicts:
            suffix = f" and {len(conflicts) - 1} more" if len(conflicts) > 1 else ""
            raise InputError(
                f"The report would overwrite {self.path / conflicts[0]}{suffix}, which scnnbench "
                "did not write or which has been edited. Move it away, or choose another --out."
            )
        try:
            # List the old and new digests first, so that the next run recovers an interrupted one.
            self._write_manifest(generated_digests, new_digests)
            for name in generated_digests.keys() - new_digests.keys():
                (self.path / name).unlink()
            for name in reversed(new_digests):  # the index last, after its link targets
                if disk_digests[name] != new_digests[name]:
                    self._write_file(name, files[name])
            self._write_manifest(new_digests)
        except (PermissionError, NotADirectoryError) as error:
            raise InputError(f"Cannot write the report in {self.path}: {error.strerror}.") from None

    def _read_digest(self, name: str) -> str | None:
        """Return None for a missing file, and a non-digest for a symbolic link or directory."""
        path = self.path / name
        if path.is_symlink() or path.is_dir():
            return "not a regular file"
        return _compute_digest(name, path.read_bytes()) if path.exists() else None

    def _write_manifest(self, *digest_maps: Mapping[str, str]) -> None:
        entries = []
        for name in sorted({name for digest_map in digest_maps for name in digest_map}):
            digests = [digest_map[name] for digest_map in digest_maps if name in digest_map]
            entries.append(f"{json.dumps(name)}: {json.dumps(digests)}")
        self._write_file(MANIFEST_NAME, ("{\n" + ",\n".join(entries) + "\n}\n").encode())

    def _write_file(self, name: str, content: bytes) -> None:
        with write_atomically(self.path / name) as temporary_path:
            temporary_path.write_bytes(content)


def _read_manifest(path: Path) -> dict[str, list[str]]:
    """Treat a missing or corrupt manifest as empty, so that no file is deleted."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        entries = json.loads(path.read_bytes()).items()
        return {name: list(digests) for name, digests in entries if _GENERATED_PATH.fullmatch(name)}
    return {}


def _compute_digest(name: str, content: bytes) -> str:
    if name.endswith((".md", ".csv", ".tex")):  # git may check out text with CRLF line endings
        content = content.replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()[:16]
