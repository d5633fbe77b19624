"""The configuration and the keys of timing cases."""

from dataclasses import asdict, dataclass

from scnnbench.backends.case import Case
from scnnbench.backends.durations import DEFAULT_TIMEOUT_S, validate_duration
from scnnbench.backends.failures import CaseFailure, list_failures
from scnnbench.backends.planning import BACKENDS, DEVICES, MODES, PRECISIONS, plan_cases
from scnnbench.errors import InputError, match_choice
from scnnbench.system.digest import compute_digest, compute_file_digest

# A timing job's callers also import the planning names from this module.
__all__ = ["ALLOCATORS", "PAPER_MODELS", "Case", "TimingConfig", "compute_case_key"]
__all__ += ["BACKENDS", "DEVICES", "MODES", "PRECISIONS"]
__all__ += ["CaseFailure", "list_failures", "plan_cases"]

PAPER_MODELS = ("scnnb", "scnnb-a", "scnnb-b", "icnn-base", "icnn-da", "icnn-bn", "icnn")
ALLOCATORS = ("held", "system")


@dataclass(frozen=True)
class TimingConfig:
    """How cases are sampled. The field names are hashed into `compute_case_key`."""

    layers: bool = False
    budget_s: float | None = None  # sampling time per case; None: derived from the case count
    target: float = 0.01  # the interval's relative half-width at which sampling stops early
    allocator: str = "held"
    timeout_s: float = DEFAULT_TIMEOUT_S  # per worker call

    def __post_init__(self) -> None:
        object.__setattr__(self, "allocator", match_choice(self.allocator, ALLOCATORS, "allocator"))
        validate_duration("budget", self.budget_s)
        validate_duration("timeout", self.timeout_s)
        if not 0 <= self.target < 1:
            raise InputError(
                f"The target must be at least 0% and less than 100%, not {self.target:.0%}."
            )


def compute_case_key(case: Case, config: TimingConfig, data_key: object = None) -> str:
    """Return a key that is equal for two cases only if, on this machine, a record of one is valid
    for the other. `data_key` identifies the images of `case.dataset`, if the case used them."""
    from scnnbench.models.identity import compute_model_digest
    from scnnbench.system.machine import get_library_versions, get_machine_info

    model, machine = case.model, get_machine_info()
    weights_digest = compute_file_digest(model.weights) if model.weights else None
    return compute_digest(
        [model.name, compute_model_digest(model), weights_digest, model.run_id],
        [list(map(str, model.inputs)), model.batch, model.classes],
        [case.backend, case.device, case.mode, case.threads or machine.cores, case.precision],
        asdict(config) | {"timeout_s": None},
        [machine.id, get_library_versions()],
        *([] if data_key is None else [data_key]),
    )
