"""The results directory: a JSON file for each record, and the weights of training runs."""

import os
import re
import secrets
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from scnnbench.errors import InputError, format_suggestion
from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.private import load_private_value, save_private_value
from scnnbench.results.records import FORMAT_VERSION, CountRecord, ModelInfo, Record
from scnnbench.results.redaction import REDACTED, Redactor
from scnnbench.results.timing import ProfileRecord
from scnnbench.results.training import TrainRecord
from scnnbench.system.digest import compute_digest
from scnnbench.system.files import StrPath, write_atomically
from scnnbench.system.machine import get_library_versions, get_machine_info

_RECORD_TYPES: dict[str, type[Record]] = {
    "count": CountRecord,
    "train": TrainRecord,
    "profile": ProfileRecord,
    "evaluate": EvaluationRecord,
}
_PATH_REFERENCE = re.compile(r"private:([0-9a-f]{20})")
_opened_directories: dict[Path, None] = {}  # an ordered set


def list_opened_directories() -> list[Path]:
    """Return the directory of each `Store` that this process has created, oldest first.

    A row of a DataFrame has only its record's id, and the record is in one of these.
    """
    return list(_opened_directories)


def build_record_header(kind: str, key: str, model: ModelInfo) -> dict[str, Any]:
    """Return the fields that all records share, with a new id and the current time."""
    now = datetime.now(UTC)
    slug = re.sub(r"[^a-z0-9]+", "-", model.name.lower()).strip("-")[:32] or "model"
    return {
        "id": f"{kind}-{slug}-{now:%Y%m%d}-{secrets.token_hex(4)}",
        "key": key,
        "created": now.isoformat(timespec="milliseconds"),
        "command": _get_redacted_command(),
        "machine": get_machine_info(),
        "versions": get_library_versions(),
        "model": model,
    }


def _get_redacted_command() -> str:
    if "scnnbench" not in Path(sys.argv[0]).parts[-2:]:
        return "Python API"
    return Redactor().redact_command(shlex.join(["scnnbench", *sys.argv[1:]]))


class Store:
    """Reads and writes the records in one results directory.

    Args:
        directory: The results directory. It is created on the first write.

    Example:
        records, errors = Store("results").read_all()
    """

    def __init__(self, directory: StrPath) -> None:
        self.directory = Path(directory).expanduser()
        _opened_directories[self.directory.absolute()] = None

    def check_writable(self) -> None:
        """Create the directory, or raise InputError if it is not writable. Call before a job."""
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot store results in {self.directory}: {error.strerror}."
            ) from None
        if not os.access(self.directory, os.W_OK):
            raise InputError(f"Cannot store results in {self.directory}: it is read-only.")

    def add(self, record: Record) -> Path:
        """Write a redacted copy of `record` atomically, and return the file's path."""
        path = self.directory / f"{record.id}.json"
        if path.exists():
            raise FileExistsError(f"{path} exists, and records are never overwritten.")
        with write_atomically(path) as temporary_path:
            text = self._redact_record(record).model_dump_json()
            temporary_path.write_text(f"{text}\n", encoding="utf-8")
        return path

    def _redact_record(self, record: Record) -> Record:
        """Return a publishable copy of `record`, and store the removed values privately."""
        model = record.model
        self.save_private_args(model)
        if model.path:
            model = model.model_copy(update={"path": self._redact_path(model.path)})
        update: dict[str, Any] = {"model": model}
        if isinstance(record, TrainRecord) and record.dataset_path:
            update["dataset_path"] = self._redact_path(record.dataset_path)
        return Redactor().redact_record(record.model_copy(update=update))

    def save_private_args(self, model: ModelInfo) -> None:
        """Store `model.args` for the current user if redaction would change them."""
        if not _has_redacted_args(model) and Redactor().redact_args(model.args) != model.args:
            args = to_json(model.args).decode()
            save_private_value(f"args-{compute_digest(model.digest)}", args)

    def load_args(self, model: ModelInfo) -> dict[str, Any]:
        """Return `model.args`, with redacted values restored from the user's private store."""
        if not _has_redacted_args(model):
            return model.args
        args_json = load_private_value(f"args-{compute_digest(model.digest)}")
        if args_json is None:
            raise InputError(
                f"The record omits private arguments of {model.name}, which are stored only for "
                "the user and machine that wrote it. Pass the model with --arg and --weights."
            )
        args: dict[str, Any] = from_json(args_json)
        return args

    def encode_path(self, path: StrPath) -> str:
        """Return `path` as a record holds it: relative to the results directory, or, if that
        would disclose a private directory, as a reference to a privately stored value."""
        path = Path(path).expanduser()
        try:
            path = Path(os.path.relpath(path, self.directory))
        except ValueError:  # on another Windows drive
            path = path.absolute()
        return self._redact_path(path.as_posix())

    def decode_path(self, text: str) -> Path:
        """Return the absolute path for a result of `encode_path`, or for any relative path."""
        if reference := _PATH_REFERENCE.fullmatch(text):
            private_path = load_private_value(f"path-{reference[1]}")
            if private_path is None:
                raise InputError(
                    f"The record omits the private path {text}, which is stored only for the "
                    "user and machine that wrote the record. Pass the model's file with "
                    "--weights, and the dataset's path."
                )
            text = private_path
        lexical_path = Path(os.path.normpath(self.directory.absolute() / text))
        # Version 0.2.1 resolved symbolic links before it made a dataset's path relative.
        resolved_path = Path(os.path.normpath(self.directory.resolve() / text))
        return (
            resolved_path if resolved_path.exists() and not lexical_path.exists() else lexical_path
        )

    def _redact_path(self, text: str) -> str:
        if _PATH_REFERENCE.fullmatch(text):
            return text
        redactor, directory = Redactor(), Path(os.path.normpath(self.directory.absolute()))
        # A relative path that ascends to the root discloses the absolute path.
        is_absolute = Path(text).anchor or text.split("/").count("..") >= len(directory.parents)
        if not is_absolute and redactor.redact_text(text) == text:
            return text
        reference = compute_digest(text)
        save_private_value(f"path-{reference}", text)
        return f"private:{reference}"

    def list_record_paths(self) -> list[Path]:
        """Return the paths of the directory's JSON files, sorted, without hidden files."""
        return sorted(self.directory.glob("[!.]*.json"), key=str)

    def read_all(self) -> tuple[list[Record], list[str]]:
        """Return the records, oldest first, and an error message for each unreadable file."""
        records, errors = [], []
        for path in self.list_record_paths():
            try:
                records.append(read_record(path))
            except InputError as error:
                errors.append(str(error))
        return sorted(records, key=lambda record: (record.created, record.id)), errors

    def load_training_run(self, run_id: str) -> TrainRecord:
        """Return the training record with id `run_id`, or raise InputError."""
        path = self.directory / f"{run_id}.json"
        record = read_record(path) if path.is_file() else None
        if not isinstance(record, TrainRecord):
            run_ids = sorted(path.stem for path in self.directory.glob("train-*.json"))
            hint = (
                format_suggestion(run_id, run_ids)
                if run_ids
                else "Pass its directory as --results."
            )
            raise InputError(f"There is no training run '{run_id}' in {self.directory}. {hint}")
        return record

    def get_weights_path(self, run_id: str) -> Path:
        return self.directory / "weights" / f"{run_id}.safetensors"

    def get_checkpoint_path(self, key: str) -> Path:
        return self.directory / "checkpoints" / f"{key}.safetensors"


def _has_redacted_args(model: ModelInfo) -> bool:
    return any(marker in str(model.args) for marker in (REDACTED, "…"))


def read_record(path: Path) -> Record:
    """Parse and validate the record at `path`, or raise an InputError that names the file."""
    try:
        fields = from_json(path.read_text(encoding="utf-8-sig"))
        if fields["format_version"] <= FORMAT_VERSION:
            return _RECORD_TYPES[fields["kind"]].model_validate(fields)
        cause = f"format_version={fields['format_version']} requires a newer scnnbench"
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
    except OSError as error:
        cause = str(error.strerror)
    except ValueError:
        cause = "it is truncated or invalid JSON"
    except (KeyError, TypeError):
        cause = "it is not a scnnbench record"
    raise InputError(f"Cannot read {path.name}: {cause}.")
