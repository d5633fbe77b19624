"""The `models` command."""

from scnnbench.analyzer.job import count_model
from scnnbench.cli import options
from scnnbench.cli.output import print_results
from scnnbench.models.layers.parser import BUILTIN_MODELS, read_builtin
from scnnbench.models.resolve import create_layer_list_spec
from scnnbench.tables.table import Column, Table


def command(format: options.Format = "table") -> None:
    """List the built-in models."""
    rows = []
    for name in BUILTIN_MODELS:
        layer_list = read_builtin(name)
        counts = count_model(create_layer_list_spec(name, layer_list))
        totals = {key: getattr(counts, key) for key in ("conv_macs", "macs", "params")}
        rows.append({"model": name, "description": layer_list.description, **totals})
    columns = [
        Column("model", "model"),
        Column("macs", "MACs", numeric=True),
        Column("params", "params", numeric=True),
        Column("description", "description"),
    ]
    print_results(format, rows, [Table(columns, rows, notes=["Counts are for one 1×28×28 image."])])
