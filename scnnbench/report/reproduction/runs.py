"""Selection of the training runs that follow the papers' protocol."""

from collections.abc import Sequence

from scnnbench.report.queries import group_by
from scnnbench.report.reproduction.datasets import get_original_dataset
from scnnbench.report.reproduction.papers import CIFAR10_JPEG, SCNNB_DATASETS
from scnnbench.report.seed_groups import SeedGroup, compute_experiment_key, compute_seed_group_key
from scnnbench.results.training import TrainRecord

PAPER_RECIPE, FAST_RECIPE, NO_AUGMENTATION = "paper", "fast", "no augmentation"

_RunKey = tuple[str, str, str | None]  # model, dataset, recipe variant


class PaperRuns:
    """Runs of built-in models, from scratch, on the papers' datasets, with an unchanged recipe."""

    def __init__(self, runs: Sequence[TrainRecord]) -> None:
        runs = [run for run in runs if _get_variant(run)]
        # Paired tests need identical images, and the JPEG copy is recognized by name only.
        latest_digests = {run.dataset.name: run.dataset.digest for run in runs}
        runs = [run for run in runs if run.dataset.digest == latest_digests[run.dataset.name]]
        self._seed_groups: dict[_RunKey, list[SeedGroup]] = {}
        for key, matching_runs in group_by(runs, _get_run_key).items():
            # Releases may revise a recipe, so use the settings of the latest run.
            latest_key = compute_experiment_key(matching_runs[-1])
            current_runs = (
                run for run in matching_runs if compute_experiment_key(run) == latest_key
            )
            self._seed_groups[key] = [
                SeedGroup.from_runs(key[0], group_runs)
                for group_runs in group_by(current_runs, compute_seed_group_key).values()
            ]

    def find_group(self, model: str, dataset: str, variant: str = PAPER_RECIPE) -> SeedGroup | None:
        """Return the group for the hardware and precision that have the most seeds."""
        groups = self._seed_groups.get((model, dataset, variant), [])
        return max(groups, key=lambda group: len(group.runs), default=None)

    def list_runs(self, model: str, dataset: str, variant: str) -> list[TrainRecord]:
        """Return the matching runs on all hardware."""
        groups = self._seed_groups.get((model, dataset, variant), [])
        return [run for group in groups for run in group.runs]

    def list_datasets(self) -> list[str]:
        """Return the papers' datasets. For CIFAR-10: the original, its JPEG copy, or both."""
        trained_datasets = {
            dataset
            for _, dataset, variant in self._seed_groups
            if variant in (PAPER_RECIPE, NO_AUGMENTATION)
        }
        cifar_names = [name for name in ("cifar10", CIFAR10_JPEG) if name in trained_datasets]
        return ["mnist", "fashion-mnist", *(cifar_names or ["cifar10"])]

    def choose_dataset(self, models: Sequence[str], dataset: str) -> str:
        """Return the dataset on which to evaluate a claim about `models` on the paper's `dataset`.

        For CIFAR-10 that is the original, unless only the JPEG copy has a run of every model.
        """
        names = [name for name in self.list_datasets() if get_original_dataset(name) == dataset]
        for name in names:
            if all(self.find_group(model, name) for model in models):
                return name
        return names[0]


def _get_run_key(run: TrainRecord) -> _RunKey:
    return run.model.name, run.dataset.name, _get_variant(run)


def _get_variant(run: TrainRecord) -> str | None:
    """Return the recipe's name or NO_AUGMENTATION, or None if `run` is not eligible."""
    model, dataset = run.model, run.dataset
    is_paper_dataset = dataset.name == CIFAR10_JPEG or (
        dataset.official and dataset.name in SCNNB_DATASETS
    )
    is_complete = len(run.history) == run.settings.get("epochs")
    if not (model.builtin and is_paper_dataset and is_complete) or model.weights or model.run_id:
        return None
    if not run.changed:
        return run.recipe
    overrides = {key: run.settings[key] for key in run.changed}
    is_cifar = run.recipe == PAPER_RECIPE and get_original_dataset(dataset.name) == "cifar10"
    return NO_AUGMENTATION if is_cifar and overrides == {"shift": 0, "flip": False} else None
