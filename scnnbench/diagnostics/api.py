"""`scnnbench.doctor`."""

from dataclasses import asdict

from pandas import DataFrame

from scnnbench.diagnostics.checks import run_checks


def doctor(device: str = "cpu") -> DataFrame:
    """Check every backend, precision and training engine against the reference.

    Args:
        device: "cpu" or "cuda".

    Returns:
        One row per check, with `check`, `status` ("passed", "failed" or "skipped") and `detail`.
        A failed check raises no exception.

    Example:
        >>> import scnnbench
        >>> checks = scnnbench.doctor()
        >>> checks[checks.status == "failed"].empty
        True
    """
    return DataFrame([asdict(result) for result in run_checks(device)])
