"""Reporting exceptions from the user's code without library frames."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

from scnnbench.errors import InputError, UserCodeError


@contextlib.contextmanager
def wrap_user_errors() -> Iterator[None]:
    """Run user code, with its standard output redirected to standard error.

    Raises:
        UserCodeError: The block raised, or called `sys.exit`. An InputError propagates unchanged.

    Example:
        >>> try:
        ...     with wrap_user_errors():
        ...         1 / 0
        ... except UserCodeError as error:
        ...     print(str(error).splitlines()[-1])
        ZeroDivisionError: division by zero
    """
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except SystemExit as error:
        hint = 'Move the script\'s top-level code under `if __name__ == "__main__":`.'
        raise UserCodeError(f"{describe_error(error)}\n{hint}") from error
    except Exception as error:
        raise UserCodeError(describe_error(error)) from error


def describe_error(error: BaseException) -> str:
    """Format an exception from the user's code.

    Args:
        error: The exception.

    Returns:
        A heading, the user's frames, and the exception's type and message.

    Example:
        >>> print(describe_error(ValueError("width must be even")))
        The model's code raised:
        ValueError: width must be even
    """
    message = "".join(traceback.format_exception_only(error)).rstrip()
    return "\n".join(["The model's code raised:", *format_user_frames(error), message])


def format_user_frames(error: BaseException) -> list[str]:
    """Format a traceback without the frames of scnnbench, torch and the import system.

    Args:
        error: The exception.

    Returns:
        The lines of the remaining frames.

    Example:
        >>> format_user_frames(ValueError("never raised"))
        []
    """
    packages = [sys.modules.get(name) for name in ("scnnbench", "torch", "importlib")]
    directories = [
        directory + os.sep for package in packages if package for directory in package.__path__
    ]
    internal_prefixes = (*directories, contextlib.__file__, "<frozen", "<eval_with_key>")
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(internal_prefixes)]
    return "".join(traceback.format_list(user_frames)).splitlines()
