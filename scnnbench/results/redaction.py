"""Removal of user names, home directories and secrets from the text of a record."""

import ast
import getpass
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from scnnbench.results.evaluation import EvaluationRecord
from scnnbench.results.records import DatasetInfo, Record
from scnnbench.results.timing import ProfileRecord
from scnnbench.results.training import TrainRecord

REDACTED = "<redacted>"

_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|(api|access|private)key|cookie"
    r"|(?<![a-z])(key|auth|authorization|bearer|pass|pwd?|pat|pin|signature|session"
    r"|user|username|login|email|author|owner))(?![a-z])"
)
_SECRET_VALUE = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA|AIza|eyJ)[\w.-]{12,}"
    r"|(?<=Bearer )\S+"
    r"|(?<=://)[^/\s]+(?=@)"  # the user name and password of a URL
)
_URL_QUERY = re.compile(r"(://[^\s?]+\?)[^\s'\"]+")
_ANY_HOME = (
    r"[A-Za-z]:[/\\]+Users[/\\]+[^/\\'\"\n]+"
    r"|(?<![^/\\])(home\d?|Users)[/\\]+[^/\\\s'\",;]+"
    r"|(?<!\w)~[A-Za-z][\w.-]*(?=/)"
)
_ABSOLUTE_DIRECTORY = re.compile(r"^(file://)?(/|~[/\\]|[A-Za-z]:[/\\]|\\\\).*[/\\](?=.)")


class Redactor:
    """Redacts any user's home directory, and the current user's name wherever it is a word."""

    def __init__(self) -> None:
        home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises without one)
        user_names = {home.name}
        with suppress(OSError, KeyError):  # a container's uid may have no account
            user_names.add(getpass.getuser())
        home_patterns = [rf"{re.escape(str(home))}(?![\w.-])"] if home.name else []
        self._home_pattern = re.compile(
            rf"[^\s'\"=(\[,]*?({'|'.join([*home_patterns, _ANY_HOME])})"
        )
        # "root" identifies nobody, and is a common parameter name.
        alternatives = "|".join(map(re.escape, sorted(user_names - {"", "root"}))) or "(?!)"
        self._user_name_pattern = re.compile(
            rf"(?<![^\W_])({alternatives})(?![^\W_])", re.IGNORECASE
        )
        self._command_cache: dict[str, str] = {}

    def redact_text(self, text: str) -> str:
        text = _SECRET_VALUE.sub(REDACTED, _URL_QUERY.sub(rf"\1{REDACTED}", text))
        return self._user_name_pattern.sub("…", self._home_pattern.sub("…", text))

    def redact_args(self, args: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._redact_argument(name, value) for name, value in args.items()}

    def redact_command(self, command: str) -> str:
        if command not in self._command_cache:
            try:
                words = shlex.split(command)
            except ValueError:  # unbalanced quotes in an edited record
                words = command.split()
            redacted = list(map(self._redact_word, words))
            self._command_cache[command] = command if redacted == words else shlex.join(redacted)
        return self._command_cache[command]

    def redact_record[R: Record](self, record: R) -> R:
        """Return a redacted copy. `Store` redacts `model.path` and `dataset_path` itself."""
        model = record.model
        args = self.redact_args(model.args)
        secrets = [str(model.args[name]) for name, value in args.items() if value == REDACTED]

        def redact_notes(notes: list[str]) -> list[str]:
            for secret in (secret for secret in secrets if len(secret) >= 4):
                notes = [note.replace(secret, REDACTED) for note in notes]
            return list(map(self.redact_text, notes))

        def redact_dataset(dataset: DatasetInfo) -> DatasetInfo:
            name = dataset.name if dataset.official else self.redact_text(dataset.name)
            return dataset.model_copy(update={"name": name, "notes": redact_notes(dataset.notes)})

        weights = model.weights and self.redact_text(model.weights)
        update: dict[str, Any] = {
            "command": self.redact_command(record.command),
            "model": model.model_copy(update={"args": args, "weights": weights}),
        }
        if (counts := record.counts) and counts.notes:
            update["counts"] = counts.model_copy(update={"notes": redact_notes(counts.notes)})
        if isinstance(record, TrainRecord | EvaluationRecord):
            update["dataset"] = redact_dataset(record.dataset)
        if isinstance(record, ProfileRecord | EvaluationRecord):
            update["notes"] = redact_notes(record.notes)
        if isinstance(record, EvaluationRecord) and record.calibration:
            (update["calibration"],) = redact_notes([record.calibration])
        if isinstance(record, ProfileRecord) and (accuracy := record.accuracy):
            dataset = redact_dataset(accuracy.dataset)
            update["accuracy"] = accuracy.model_copy(update={"dataset": dataset})
        return record.model_copy(update=update)

    def _redact_argument(self, name: str, value: Any) -> Any:
        if _is_secret(name, value):
            return REDACTED
        if isinstance(value, Mapping):
            return {key: self._redact_argument(str(key), item) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            items = [self._redact_argument("", item) for item in value]
            return value if items == list(value) else items
        if isinstance(value, str | Path):
            return self._redact_word(str(value))
        return value

    def _redact_word(self, word: str) -> str:
        """`word` is a path, a URL, a Python literal or `name=value`, which may nest."""
        name, separator, value = word.partition("=")
        if separator and re.fullmatch(r"[\w. -]+", name):
            with suppress(ValueError, SyntaxError):
                literal = ast.literal_eval(value.title() if value in ("true", "false") else value)
                redacted = self._redact_argument(name, literal)
                return word if redacted == literal else f"{name}={redacted}"
            return f"{name}={self._redact_argument(name, value)}"
        if word.startswith(("{", "[")):  # JSON text, which may hold null, true or false
            word = re.sub(
                r"""(["']?([\w-]+)["']?\s*:\s*)("[^"]*"|'[^']*'|[^\s,{}\[\]]+)""",
                lambda match: match[1] + REDACTED if _is_secret(*match.group(2, 3)) else match[0],
                word,
            )
        redacted_word = self.redact_text(word)
        return re.sub(r"^….*[/\\](?=.)", "…/", _ABSOLUTE_DIRECTORY.sub("…/", redacted_word))


def _is_secret(name: str, value: Any) -> bool:
    """`class_token=True` and `key_dim=64` are hyperparameters; `pin=1234` is not."""
    if value is None or isinstance(value, bool):
        return False
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()
    match_ends = [match.end() for match in _SECRET_NAME.finditer(snake_case_name)]
    is_suffix = len(snake_case_name) in match_ends
    return is_suffix or (bool(match_ends) and isinstance(value, str | bytes))
