"""The command line. Each command is a module whose function `command` parses, calls and prints."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from scnnbench.errors import InputError, JobError
from scnnbench.version import __version__

COMMANDS = (
    "models",
    "complexity",
    "train",
    "evaluate",
    "predict",
    "profile",
    "compare",
    "export",
    "init",
    "run",
    "report",
    "doctor",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"scnnbench {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Measure the computational cost, accuracy and latency of CNNs."""


def main() -> None:
    """Run the command in `sys.argv`, and turn expected errors into a message and an exit status."""
    app = typer.Typer(
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # Import only the requested command, to reduce start-up time.
    for name in [name for name in COMMANDS if sys.argv[1:2] == [name]] or COMMANDS:
        app.command(name)(import_module(f"scnnbench.cli.{name}").command)
    try:
        app(prog_name="scnnbench")
    except InputError as error:
        _exit_with_error(str(error), 2)
    except JobError as error:
        _exit_with_error(str(error), 1)
    except OSError as error:
        path_suffix = f": {os.fsdecode(error.filename)}" if error.filename else ""
        _exit_with_error(f"{error.strerror or error}{path_suffix}", 1)


def _exit_with_error(message: str, exit_status: int) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(exit_status)
