"""`scnnbench train`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from scnnbench.cli import options
from scnnbench.cli.output import create_progress_bar, print_results, print_warning
from scnnbench.errors import InputError
from scnnbench.models.inputs import parse_shape
from scnnbench.models.layers.types import format_shape
from scnnbench.tables.table import Column, Table

if TYPE_CHECKING:
    from rich.progress import Progress

    from scnnbench.data.dataset import Dataset
    from scnnbench.results.training import TrainRecord
    from scnnbench.trainer.run import TrainingProgress

_MAX_LISTED_CLASSES = 30


def _create_recipe_option(description: str, *flags: str) -> Any:
    help_text = f"Recipe: {description}."
    return typer.Option(*flags, help=help_text, show_default=False)


def command(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    dataset: Annotated[
        str,
        typer.Option(
            metavar="NAME_OR_PATH",
            help="mnist, fashion-mnist, cifar10, or a directory, archive, .csv or .npz file.",
        ),
    ],
    data_dir: options.DataDir = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="default|fine-tune|paper|fast|FILE.toml",
            help="Hyperparameter set. Default: fine-tune for pretrained weights, paper for the "
            "papers' models, else default.",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(help="Seed for initialization, shuffling, augmentation and dropout.")
    ] = 0,
    device: Annotated[
        str, typer.Option(metavar="auto|cpu|cuda", help="Device to train on.")
    ] = "auto",
    precision: Annotated[
        str, typer.Option(metavar="auto|fp32|bf16", help="Precision of the training step.")
    ] = "auto",
    threads: Annotated[
        int | None, typer.Option(help="Thread count. Default: all usable cores.")
    ] = None,
    engine: Annotated[
        str,
        typer.Option(
            metavar="auto|stock|triton",
            help="stock is plain PyTorch, without custom kernels. triton needs CUDA.",
        ),
    ] = "auto",
    image_shape: Annotated[
        str | None,
        typer.Option(
            "--image-shape", "--input", metavar="SHAPE", help="Resize the images, e.g. 3x64x64."
        ),
    ] = None,
    args: options.Args = None,
    weights: options.Weights = None,
    results: options.Results = options.DEFAULT_RESULTS_DIRECTORY,
    output_format: options.Format = "table",
    epochs: Annotated[int | None, _create_recipe_option("number of epochs")] = None,
    batch_size: Annotated[
        int | None, _create_recipe_option("images per step", "--batch-size", "--batch")
    ] = None,
    optimizer: Annotated[str | None, _create_recipe_option("sgd, adam or adamw")] = None,
    learning_rate: Annotated[
        float | None, _create_recipe_option("peak learning rate", "--learning-rate", "--lr")
    ] = None,
    momentum: Annotated[float | None, _create_recipe_option("SGD momentum, or Adam beta1")] = None,
    weight_decay: Annotated[
        float | None, _create_recipe_option("L2 penalty on every parameter; decoupled for adamw")
    ] = None,
    schedule: Annotated[
        str | None, _create_recipe_option("constant, or linear or cosine decay to 0")
    ] = None,
    warmup: Annotated[
        float | None, _create_recipe_option("fraction of the steps for learning-rate warmup")
    ] = None,
    label_smoothing: Annotated[float | None, _create_recipe_option("from 0 to 1")] = None,
    validation: Annotated[
        float | None, _create_recipe_option("fraction of the training images to hold out")
    ] = None,
    scaling: Annotated[
        str | None,
        _create_recipe_option(
            "standard (zero mean, unit variance), unit (0 to 1) or model (its own)"
        ),
    ] = None,
    flip: Annotated[
        bool | None, _create_recipe_option("flip a random half of the training images")
    ] = None,
    flip_test: Annotated[
        bool | None, _create_recipe_option("flip a fixed half of the test images")
    ] = None,
    shift: Annotated[
        int | None, _create_recipe_option("black padding of the random crop, in pixels")
    ] = None,
    rotation: Annotated[float | None, _create_recipe_option("maximum angle, in degrees")] = None,
    zoom: Annotated[
        float | None, _create_recipe_option("maximum zoom of each axis, as a fraction")
    ] = None,
    translate: Annotated[
        float | None, _create_recipe_option("maximum translation, as a fraction of the image size")
    ] = None,
    fan_in_limit: Annotated[
        int | None,
        _create_recipe_option("fan-in above which a layer's learning rate is reduced; 0 disables"),
    ] = None,
    head_rate_factor: Annotated[
        float | None, _create_recipe_option("factor on the learning rate of the head")
    ] = None,
    freeze: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Recipe: layers not to train, by name or glob. backbone is all but the head. "
            "Repeatable.",
        ),
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Train a model. After an interruption, the same command resumes."""
    from scnnbench.data.preprocessing import prepare_splits
    from scnnbench.results.store import Store
    from scnnbench.trainer.job import TrainConfig, compute_training_key, load_job_dataset
    from scnnbench.trainer.recipes import Recipe, resolve_recipe

    parameters = context.params | {"freeze": freeze or None}
    parsed_options = {
        "changes": {
            key: parameters[key] for key in Recipe.model_fields if parameters[key] is not None
        },
        "image_shape": _parse_image_shape(image_shape) if image_shape else None,
    }
    (spec,) = options.resolve_models([model], None, None, args, weights, results)
    job = TrainConfig.from_options(spec, parameters | parsed_options).with_model_geometry()
    if job.device == "cuda":  # fail before any download if CUDA is unavailable
        from scnnbench.system.torch_settings import select_device

        select_device("cuda")
    with create_progress_bar() as bar:
        display = _TrainingDisplay(bar, job.model.name)
        loaded_dataset = load_job_dataset(job, display.show_loading)
        for note in loaded_dataset.info.notes:
            print_warning(note)
        # This rejects a model that is invalid for the dataset before torch is imported.
        compute_training_key(job, loaded_dataset.info)
        recipe_values = resolve_recipe(
            job.model, loaded_dataset.info, job.recipe, job.changes
        ).values
        if spec.is_pretrained and recipe_values.scaling == "standard" and not recipe_values.mean:
            print_warning(
                f"Normalizing with the dataset's statistics. To keep the normalization that "
                f"{spec.name} was trained with, pass its --mean and --std."
            )
        print_warning(_describe_dataset(prepare_splits(loaded_dataset, dict(recipe_values))))
        from scnnbench.trainer.run import run_training

        record = run_training(job, Store(results), display.show_training, loaded_dataset)
    if record.is_collapsed:
        print_warning(record.describe_collapse())
    print_results(output_format, [record.to_summary()], [_build_summary_table(record)])


def _describe_dataset(dataset: "Dataset") -> str:
    info = dataset.info
    names = ", ".join(info.classes[:_MAX_LISTED_CLASSES])
    ellipsis = ", …" if len(info.classes) > _MAX_LISTED_CLASSES else ""
    sizes = ", ".join(f"{name} {len(split.labels):,}" for name, split in dataset.splits.items())
    return (
        f"{info.name} has {len(info.classes):,} classes: {names}{ellipsis}. "
        f"Images of {format_shape(info.image_shape)}: {sizes}."
    )


def _parse_image_shape(text: str) -> tuple[int, ...]:
    """Parse channels, height and width, ignoring a leading batch dimension."""
    shape = parse_shape(text)
    if len(shape) not in (3, 4):
        raise InputError(
            f"--image-shape takes channels, height and width, such as 3x64x64, not '{text}'."
        )
    return shape[-3:]


class _TrainingDisplay:
    """Shows a progress bar on a terminal, and otherwise logs a line for each epoch."""

    def __init__(self, bar: "Progress", model_name: str) -> None:
        self._bar, self._model_name = bar, model_name
        self._task_id = bar.add_task("Loading", total=None, status="")
        self._previous_done = 0.0
        self._reported_epochs: int | None = None

    def show_loading(self, label: str, completed: int, total: int) -> None:
        self._bar.update(self._task_id, description=label, completed=completed, total=total or None)

    def show_training(self, progress: "TrainingProgress") -> None:
        last_epoch = progress.last
        completed_epochs = last_epoch.epoch if last_epoch else 0
        if self._reported_epochs is None:
            self._bar.reset(
                self._task_id,
                description=self._model_name,
                completed=completed_epochs,
                total=progress.epochs,
                status="starting",
            )
            if completed_epochs:
                print_warning(f"Resuming from the checkpoint after epoch {completed_epochs}.")
        elif progress.done < self._previous_done:
            print_warning(
                "The model collapsed to one class. Restarting with a lower learning rate."
            )
        elif last_epoch and completed_epochs > self._reported_epochs and self._bar.disable:
            print_warning(
                f"epoch {completed_epochs}/{progress.epochs}  loss {last_epoch.train_loss:.4f}  "
                f"test accuracy {last_epoch.test_accuracy:.2%}  {last_epoch.seconds:.1f} s"
            )
        self._reported_epochs, self._previous_done = completed_epochs, progress.done
        if progress.loss is not None:
            status = f"epoch {completed_epochs + 1}/{progress.epochs}  loss {progress.loss:.4f}  "
            status += f"train {progress.accuracy:.1%}"
            status += f"  test {last_epoch.test_accuracy:.2%}" if last_epoch else ""
            self._bar.update(self._task_id, completed=progress.done, status=status)


def _build_summary_table(record: "TrainRecord") -> Table:
    columns = [
        *(Column(key, key) for key in ("model", "dataset", "recipe")),
        *(Column(key, key, numeric=True) for key in ("seed", "epochs")),
        Column("test_accuracy", "test accuracy", lambda row: f"{row['test_accuracy']:.2%}", True),
        Column("train_seconds", "training s", lambda row: f"{row['train_seconds']:,.1f}", True),
    ]
    hardware = "; ".join(record.epochs_by_hardware)
    notes = [f"{record.precision}, {record.engine} engine, on {hardware}."]
    if record.changed:
        changes = (
            f"{key} {record.settings[key]} (was {recipe_value})"
            for key, recipe_value in record.changed.items()
        )
        notes.append(f"Changed from the recipe: {', '.join(changes)}.")
    notes.append(f"Run id, usable as MODEL: {record.id}")
    return Table(columns, [record.to_summary()], notes=notes)
