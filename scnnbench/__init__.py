"""What a CNN really costs: exact counts, accuracy and trustworthy latency."""

from importlib import import_module
from typing import Any

from scnnbench.errors import InputError, JobError
from scnnbench.version import __version__

# Imported on first access, so that importing the package loads neither torch nor pandas.
_MODULE_BY_NAME = {
    "analyze": "analyzer.api",
    "register_formula": "analyzer.api",
    "train": "trainer.api",
    "evaluate": "evaluator.api",
    "predict": "evaluator.api",
    "profile": "profiler.api",
    "compare": "profiler.api",
    "export": "exporter.api",
    "load_results": "report.api",
    "load_tables": "report.api",
    "write_report": "report.api",
    "plot_tradeoff": "plots",
    "plot_sweep": "plots",
    "plot_counts": "plots",
    "plot_latency": "plots",
    "plot_throughput": "plots",
    "plot_roofline": "plots",
    "plot_layers": "plots",
    "plot_training": "plots",
    "plot_confusion": "plots",
    "plot_all": "plots",
    "run": "suite.api",
    "doctor": "diagnostics.api",
}

__all__ = ["InputError", "JobError", "__version__"]
__all__ += list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'scnnbench' has no attribute {name!r}")
    return getattr(import_module(f"scnnbench.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
