import pytest

from scnnbench import InputError
from scnnbench.models.identity import compute_model_digest
from scnnbench.models.inputs import InputSpec, parse_input
from scnnbench.models.layers.parser import BUILTIN_MODELS, parse_layer_list, read_builtin
from scnnbench.models.resolve import parse_args, resolve_model

VALID_TOML = (
    'layers = [\n{ type = "conv", filters = 4, padding = "same" },\n{ type = "max_pool" },\n]\n'
)


def resolve_toml(directory, text):
    (directory / "net.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return resolve_model(directory / "net.toml")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_TOML.replace("\n", "\r\n"),
        VALID_TOML.upper(),
        VALID_TOML.replace("max_pool", "MaxPool").replace("4,", "4, kernel = [3, 3],"),
        '[[layers]]\ntype = "conv"\nfilters = 4\npadding = "same"\n[[layers]]\ntype = "max-pool"',
    ],
)
def test_equivalent_spellings_have_the_same_digest(tmp_path, text):
    assert compute_model_digest(resolve_toml(tmp_path, text)) == compute_model_digest(
        resolve_toml(tmp_path, VALID_TOML)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            VALID_TOML.replace("filters", "filter"),
            "layer 1: Unknown key 'filter'. Did you mean 'filters'",
        ),
        (VALID_TOML.replace("max_pool", "maxpol"), "layer 2: .*Did you mean 'max_pool'"),
        (VALID_TOML.replace("4", "0"), "'filters' must be an integer"),
        (VALID_TOML.replace("4", "true"), "'filters' must be an integer"),
        (VALID_TOML.replace("4", "4, groups = 2"), "2 groups, which must divide"),
        (VALID_TOML.replace("filters = 4, ", ""), "needs 'filters'"),
        (
            VALID_TOML.replace('"conv", filters = 4, padding = "same"', '"flatten"'),
            "before the first",
        ),
        ("description = 'x'", "no layers"),
        (VALID_TOML[:30], "not valid TOML"),
        (VALID_TOML.encode("utf-16"), "UTF-8"),
        ("", "is empty"),
    ],
)
def test_invalid_file_reports_location_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        resolve_toml(tmp_path, text).infer_shapes()


@pytest.mark.parametrize("name", BUILTIN_MODELS)
def test_builtin_list_accepts_any_size_and_round_trips(name):
    assert resolve_model(name, dataset_shape=((3, 40, 33), 7)).infer_shapes()[-1].output_shape == (
        7,
    )
    assert parse_layer_list(read_builtin(name).to_table(), name) == read_builtin(name)


def test_model_table_in_bench_toml_resolves(tmp_path):
    (config := tmp_path / "bench.toml").write_text(f"[models.Mine]\n{VALID_TOML}")
    assert resolve_model("mine", config=config).infer_shapes()[-1].output_shape == (4, 14, 14)


@pytest.mark.parametrize("text", ["1x3x8x8", "1,3,8,8", "[1, 3, 8, 8]", "(1 3 8 8)", "1×3×8×8"])
def test_shape_notations_are_equivalent(text):
    assert parse_input(text) == InputSpec((1, 3, 8, 8))
    assert parse_input(f"ids={text}:Long") == InputSpec((1, 3, 8, 8), "int64", "ids")


@pytest.mark.parametrize("text", ["", "1x0", "1x-3", "Nx3", "1.5x3", "1x3:int65", "9" * 5000])
def test_invalid_input_is_rejected(text):
    with pytest.raises(InputError):
        parse_input(text)


def test_arguments_parse_as_literals_or_strings():
    pairs = ["a=1", "b=true", "c=(1, 2)", "d=relu", "e=x=y"]
    assert parse_args(pairs) == {"a": 1, "b": True, "c": (1, 2), "d": "relu", "e": "x=y"}
