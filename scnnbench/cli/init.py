"""`scnnbench init`."""

from pathlib import Path
from typing import Annotated

import typer

from scnnbench.cli.output import print_warning
from scnnbench.errors import InputError

TEMPLATE_PATH = Path(__file__).parents[1] / "suite" / "template.toml"
CONFIG_FILE_NAME = Path("bench.toml")


def command(
    path: Annotated[
        Path, typer.Argument(help="The file to write, or its directory.")
    ] = CONFIG_FILE_NAME,
) -> None:
    """Write a commented bench.toml template."""
    if path.is_dir() or path.suffix.lower() != ".toml":
        path /= CONFIG_FILE_NAME
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(TEMPLATE_PATH.read_bytes())
    except FileExistsError as error:
        raise InputError(
            f"{error.filename} already exists. Give another path: scnnbench init new.toml"
        ) from None
    print_warning(f"Wrote {path}. List its jobs with: scnnbench run --config {path} --dry-run")
