"""The result of one check."""

import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from scnnbench.errors import InputError, JobError
from scnnbench.results.redaction import Redactor

Status = Literal["passed", "failed", "skipped"]
Verdict = tuple[Status, str]  # the status and its detail


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: Status
    detail: str


def run_check(name: str, check: Callable[[], Verdict]) -> CheckResult:
    """Any exception fails this check only."""
    try:
        return CheckResult(name, *check())
    except (InputError, JobError) as error:
        detail = str(error)
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
    return CheckResult(name, "failed", _redact_message(detail))


def _redact_message(message: str) -> str:
    """Apply a record's redaction, and also remove every directory and the host name."""
    message = Redactor().redact_text(" ".join(message.split()))
    message = re.sub(r"(?<![\w/…])(?:…|[A-Za-z]:)?[/\\](?:[^\s/\\'\"]+[/\\])+", "…/", message)
    host_name = platform.node()
    return re.sub(rf"\b{re.escape(host_name)}\b", "…", message) if host_name else message
