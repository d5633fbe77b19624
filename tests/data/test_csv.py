import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scnnbench import InputError
from scnnbench.data.formats.csv import files as csv_files
from scnnbench.data.loading import load_dataset

LABELS = ["cat", "dog"] * 5
PIXEL_NAMES = [f"pixel{index}" for index in range(16)]


def write_csv(path, rows, delimiter=",", prefix="", newline="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = prefix + "".join(delimiter.join(map(str, row)) + newline for row in rows)
    path.write_bytes(text.encode())
    return path


def collect_labels(dataset, *split_names):
    """Map the H×W×C bytes of each image to its class name."""
    return {
        image.transpose(1, 2, 0).tobytes(): dataset.info.classes[label]
        for name in split_names or dataset.splits
        for image, label in zip(
            dataset.splits[name].images, dataset.splits[name].labels, strict=True
        )
    }


def pair_labels(images, labels):
    return {image.tobytes(): str(label) for image, label in zip(images, labels, strict=True)}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def images(write_image):
    return [write_image(f"data/images_part_{1 + i // 5}/{i:03}.png") for i in range(10)]


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(0, 256, (10, 16), np.uint8)


def build_pixel_rows(pixels, labels=LABELS):
    return [["label", *PIXEL_NAMES], *([y, *x] for y, x in zip(labels, pixels, strict=True))]


@pytest.mark.parametrize(
    ("header", "build_row"),
    [
        ("image_id,label", lambda i, label: f"{i:03},{label}"),
        ("ID, Class ", lambda i, label: f"{i}, {label.upper() if i > 7 else label} "),
        ("", lambda i, label: f"{i:03}.PNG,{label}"),
        ("Bild,Tier", lambda i, label: f"{i:03}.png,{label}"),
        (",label,file,age", lambda i, label: f"{9 - i},{label},{i:03}.png,{i}"),
        (",id,label", lambda i, label: f"{9 - i},{i},{label}"),
        ("path,label", lambda i, label: f"C:\\me\\images_part_{1 + i // 5}\\{i:03}.png,{label}"),
        ("file,class_id,class_name", lambda i, label: f"{i:03}.png,{i % 2},{label}"),
        ("image,cat,dog", lambda i, label: f"{i:03},{1.0 - i % 2},{i % 2}"),
    ],
)
def test_label_columns(root, images, header, build_row):
    write_csv(root / "labels.csv", [[header], *([build_row(*row)] for row in enumerate(LABELS))])
    for path in (root, root / "labels.csv"):
        assert collect_labels(load_dataset(path)) == pair_labels(images, LABELS)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(
    delimiter=st.sampled_from(",;\t"),
    prefix=st.sampled_from(["", "\ufeff", "\n\n", "Pets, by image; 2024\n\n", "sep=;\n"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    empty_row=st.integers(0, 11),
    has_title=st.booleans(),
)
def test_spreadsheet_export_variants(
    tmp_path, root, images, pixels, delimiter, prefix, newline, empty_row, has_title
):
    label_rows = [["image", "label"], *([f"{i:03}.png", y] for i, y in enumerate(LABELS))]
    for path, rows, expected in (
        (root / "labels.csv", label_rows, images),
        (tmp_path / "pixels.csv", build_pixel_rows(pixels), pixels),
    ):
        padding = [""] * (len(rows[0]) - 2)
        rows.insert(empty_row, ["", "", *padding])
        title = [["Exported", "2024-01-02", *padding]] * has_title
        write_csv(path, title + rows, delimiter, prefix, newline)
        assert collect_labels(load_dataset(path)) == pair_labels(expected, LABELS)


@pytest.mark.parametrize(
    ("extra_row", "message"),
    [
        ("gone.png,cat", r"row 2: 'gone\.png' matches no image file"),
        ("003.png,cat", "two labels, 'cat' and 'dog'"),
        ("extra.png,cat,black", "row 2 has more cells than the header"),
        ("extra.png,#REF!", "'#REF!' .* does not match the other labels"),
        ("extra.png,cat.", r"'cat\.' .* does not match the other labels"),
        ("extra.png,cat|dog", "lists several classes"),
    ],
)
def test_invalid_label_row(root, images, write_image, extra_row, message):
    write_image("data/images_part_1/extra.png")
    rows = [[f"{i:03}.png", label] for i, label in enumerate(LABELS)]
    write_csv(root / "labels.csv", [["file", "label"], [extra_row], *rows])
    with pytest.raises(InputError, match=message):
        load_dataset(root)


@pytest.mark.parametrize(
    ("header", "build_cells", "message"),
    [
        ("color,size", lambda i: f"c{i % 2},s{i % 3}", "no label column among"),
        ("class,category", lambda i: f"c{i % 2},s{i % 3}", "several columns"),
        ("cat,dog", lambda i: f"1,{i % 2}", "row 3: 2 of the columns"),
        ("target", lambda i: i % 2 if i else "about 0", "'about 0' .* does not match"),
        ("target", lambda i: i % 2 / 2, "'0.5' .* is not an integer"),
        ("label,split", lambda i: f"{i % 2},{'train' if i else 'other'}", "'other' .* not a split"),
    ],
)
def test_invalid_label_columns(root, images, header, build_cells, message):
    rows = [[f"{i:03}.png", build_cells(i)] for i in range(10)]
    write_csv(root / "labels.csv", [["file", header], *rows])
    with pytest.raises(InputError, match=message):
        load_dataset(root)


def test_other_encodings_are_rejected(root, images):
    text = "file,label\n" + "".join(f"{i:03}.png,{'éè'[i % 2]}\n" for i in range(10))
    for encoding in ("utf-16", "cp1252"):
        (root / "labels.csv").write_text(text, encoding)
        with pytest.raises(InputError, match="not UTF-8"):
            load_dataset(root)


def test_kaggle_competition(root, write_image, tmp_path):
    train = [write_image(f"data/train/{i}.png") for i in range(10)]
    test = [write_image(f"data/test/{i}.png") for i in range(4)]
    labels = [2, 10] * 5
    write_csv(root / "train.csv", [["id", "label"], *enumerate(labels)])
    write_csv(root / "sample_submission.csv", [["id", "label"], *enumerate(labels[1:5])])
    for test_rows in (
        [["id"], *zip(range(4))],
        [["id", "age"], *enumerate(labels[1:5])],
        [["id", "label"], *enumerate([0] * 4)],
    ):
        write_csv(root / "test.csv", test_rows)
        dataset = load_dataset(root)
        assert dataset.info.classes == ["2", "10"]
        assert collect_labels(dataset) == pair_labels(train, labels)
    write_csv(root / "test.csv", [["id", "label"], *enumerate(labels[:4])])
    for path in (root, shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "data")):
        assert collect_labels(load_dataset(path), "test") == pair_labels(test, labels[:4])


def test_splits_from_a_column_or_from_directories(root, write_image):
    splits = ["train"] * 6 + ["test"] * 4
    images = [write_image(f"data/{split}/{i}.png") for i, split in enumerate(splits)]
    write_csv(root / "labels.csv", [["id", "label"], *enumerate(LABELS)])
    assert collect_labels(load_dataset(root), "test") == pair_labels(images[6:], LABELS[6:])
    rows = zip(range(10), LABELS, reversed(splits), strict=True)
    write_csv(root / "labels.csv", [["id", "label", "Split"], *rows])
    assert collect_labels(load_dataset(root), "test") == pair_labels(images[:4], LABELS[:4])


def test_csv_beside_class_directories(root, write_image):
    images = [write_image(f"data/{label}/{i}.png") for i, label in enumerate(LABELS)]
    expected_digest = load_dataset(root).info.digest
    for rows in (
        [["file", "label"], *([f"{i}.png", i % 2] for i in range(14))],  # 4 files were deleted
        [["file", "photographer"], *([f"{i}.png", i % 3] for i in range(10))],
        [["id", "label"], [0, "dog"], [1, "cat"]],
        [["epoch", "loss"], *([i, 1 / (i + 1)] for i in range(10))],
    ):
        write_csv(root / "metadata.csv", rows)
        assert load_dataset(root).info.digest == expected_digest
    health = ["ill"] * 5 + ["well"] * 5
    path = write_csv(root / "metadata.csv", [["id", "label"], *enumerate(health)])
    with pytest.raises(InputError, match="directories 'cat', 'dog', and 'ill', 'well' in"):
        load_dataset(root)
    assert collect_labels(load_dataset(path)) == pair_labels(images, health)


def test_csv_labels_the_test_images_of_class_directories(root, write_image):
    for index, label in enumerate(LABELS):
        write_image(f"data/Train/{label}/{index}.png")
    test = [write_image(f"data/Test/{index}.png") for index in range(4)]
    rows = [[label, f"Test/{index}.png"] for index, label in enumerate(LABELS[:4])]
    write_csv(root / "Test.csv", [["ClassId", "Path"], *rows])
    dataset = load_dataset(root)
    assert dataset.info.train_size == 10
    assert collect_labels(dataset, "test") == pair_labels(test, LABELS[:4])


@pytest.mark.parametrize(
    ("header", "build_row"),
    [
        (["Label", *PIXEL_NAMES], lambda x, y, i: [y, *x]),
        (["", *PIXEL_NAMES, "digit"], lambda x, y, i: [i, *x, f"{y}.0"]),
        ([*PIXEL_NAMES[::-1], "y"], lambda x, y, i: [*x[::-1] / 255, y]),
        (
            ["label", *PIXEL_NAMES],
            lambda x, y, i: [y, *(f"{v}".replace(".", ",") for v in x / 255)],
        ),
        ([*range(16), "label"], lambda x, y, i: [*x, y]),
        (["id", *PIXEL_NAMES, "0", "1"], lambda x, y, i: [i, *x, 1 - y, y]),
        (["emotion", "pixels"], lambda x, y, i: [y, " ".join(map(str, x))]),
        (list(range(17)), lambda x, y, i: [y, *x]),
        ([], lambda x, y, i: [y, *x]),
        ([], lambda x, y, i: [*x, y]),
    ],
)
def test_pixel_columns(root, pixels, monkeypatch, header, build_row):
    monkeypatch.setattr(csv_files, "_CELLS_PER_CHUNK", 80)
    labels = [0, 1] * 5
    rows = map(build_row, pixels, labels, range(10))
    dataset = load_dataset(write_csv(root / "digits.csv", [header, *rows], ";"))
    assert (dataset.info.name, dataset.info.image_shape) == ("digits", (1, 4, 4))
    assert collect_labels(dataset) == pair_labels(pixels, labels)


def test_pixel_file_pairs(root, pixels):
    write_csv(root / "train.csv", build_pixel_rows(pixels))
    write_csv(root / "test.csv", [PIXEL_NAMES, *~pixels])
    write_csv(root / "sample_submission.csv", [["ImageId", "Label"], *enumerate(LABELS)])
    dataset = load_dataset(root)
    assert collect_labels(dataset) == pair_labels(pixels, LABELS)
    assert "Left out test.csv" in dataset.info.notes[0]
    with pytest.raises(InputError, match="no label column"):
        load_dataset(root / "test.csv")
    write_csv(root / "test.csv", build_pixel_rows(~pixels))
    assert collect_labels(load_dataset(root), "test") == pair_labels(~pixels, LABELS)
    write_csv(root / "other.csv", build_pixel_rows(pixels))
    with pytest.raises(InputError, match="are two datasets"):
        load_dataset(root)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["interleaved", "planar"])
def test_color_order_is_inferred(root, pixels, axes):
    images = pixels[:, :3].reshape(10, 1, 1, 3) // 2 + pixels.reshape(10, 4, 4, 1) // 16
    rows = build_pixel_rows(images.transpose(axes).reshape(10, -1))
    rows[0] = ["label", *(f"p{index}" for index in range(48))]
    dataset = load_dataset(write_csv(root / "color.csv", rows))
    assert collect_labels(dataset) == pair_labels(images, LABELS)


def test_non_square_images_need_a_shape(root, pixels):
    path = write_csv(root / "a.csv", [row[:-1] for row in build_pixel_rows(pixels)])
    with pytest.raises(InputError, match=r"15 pixel values .* --image-shape"):
        load_dataset(path)
    dataset = load_dataset(path, image_shape=(1, 3, 5))
    assert collect_labels(dataset) == pair_labels(pixels[:, :15], LABELS)


@pytest.mark.parametrize(
    ("last_cells", "message"),
    [
        ([], "row 6, column 17: expected a pixel value, found an empty cell"),
        (["#REF!"], "row 6, column 17: expected a pixel value, found '#REF!'"),
        ([1, 2], "row 6 has more than 17 cells"),
        ([999], "run from 0 to 999"),
    ],
)
def test_invalid_pixel_row(root, pixels, last_cells, message):
    pixels[0, 0] = 0
    rows = build_pixel_rows(pixels)
    rows[5][-1:] = last_cells
    with pytest.raises(InputError, match=message):
        load_dataset(write_csv(root / "a.csv", rows))


def test_command_line(cli, root, images):
    rows = [["file", "label"], *([f"{i:03}.png", label] for i, label in enumerate(LABELS))]
    write_csv(root / "labels.csv", [*rows, ["gone.png", "cat"]], ";", "\ufeff")
    assert "row 12: 'gone.png'" in " ".join(
        cli.get_error_message("complexity", "scnnb", "--dataset", root).split()
    )


def test_numbered_one_hot_columns_are_not_pixels(root, write_image):
    images = [write_image(f"data/{index}.png") for index in range(18)]
    classes = [f"class_{index}" for index in range(9)]
    rows = [[f"{index}.png", *np.eye(9, dtype=int)[index % 9]] for index in range(18)]
    write_csv(root / "labels.csv", [["file", *classes], *rows])
    assert collect_labels(load_dataset(root)) == pair_labels(images, classes * 2)


def test_pixel_file_pair_with_another_label_header(root, pixels):
    for name, values in (("train.csv", pixels), ("test.csv", ~pixels)):
        write_csv(root / name, [["Tier", *PIXEL_NAMES], *build_pixel_rows(values)[1:]])
    assert collect_labels(load_dataset(root), "test") == pair_labels(~pixels, LABELS)
