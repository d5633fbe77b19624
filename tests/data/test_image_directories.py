import os
import shutil
import zipfile
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from scnnbench import InputError
from scnnbench.data import source
from scnnbench.data.decoding import images
from scnnbench.data.loading import load_dataset


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_images(root, *directories, image_count=5):
    for directory in directories:
        generator = np.random.default_rng(zlib.crc32(directory.encode()))
        for number in range(image_count):
            pixels = generator.integers(0, 256, (8, 6), np.uint8)
            save_image(root / directory / f"{number}.PNG", Image.fromarray(pixels))
    return root


@pytest.fixture
def root(tmp_path):
    return tmp_path / "pets"


@pytest.mark.parametrize(
    ("directories", "classes", "sizes", "note"),
    [
        ("train/a train/b test/a test/b", "a b", [10, 10], ""),
        ("x/Training/a x/Training/b x/TEST/A x/TEST/B", "a b", [10, 10], ""),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/b", "a b", [10, 5], ""),
        ("train/a train/b val/a val/b", "a b", [10, 10], "validation split is the test"),
        ("train/a train/b valid/a test/a test/b", "a b", [10, 10, 5], ""),
        ("a b", "a b", [8, 2], "20% of each class"),
        ("train/a train/b", "a b", [8, 2], "stratified"),
        ("train/a train/b test", "a b", [8, 2], "Left out 5 image"),
        ("train/a train/b val/a test/images", "a b", [10, 5], "Left out 5 image"),
        ("train/a train/b test/a predict", "a b", [10, 5], "such as predict/0.PNG"),
        ("bus car train", "bus car train", [12, 3], "stratified"),
        ("a/day a/night b", "a b", [12, 3], "stratified"),
        ("a/train a/test b/train b/test", "a b", [10, 10], ""),
        ("a/train a/test b/train b/test b/val", "a b", [10, 10, 5], ""),
        ("train/Caf\u00e9 train/b test/cafe\u0301", "Caf\u00e9 b", [10, 5], ""),
        ("data/train/a data/train/b data/test/a data/test/b docs", "a b", [10, 10], "docs/0"),
        ("x/y/train/a x/y/train/b x/y/val/a figures/loss", "a b", [10, 5], "figures/loss"),
        ("data/a data/b docs reports/plots", "a b", [8, 2], "Left out 10 image"),
        ("train/a train/b docs", "a b", [8, 2], "Left out 5 image"),
        ("test_negative test_positive", "test_negative test_positive", [8, 2], "stratified"),
        ("train/test_no train/test_yes test/test_no", "test_no test_yes", [10, 5], ""),
        ("land/bus land/train air/plane air/test_flight", "air land", [16, 4], "stratified"),
        ("a/x a/test_track b/y b/test_flight", "a b", [16, 4], "stratified"),
        ("expired invalid valid", "expired invalid valid", [12, 3], "stratified"),
        ("control test", "control test", [8, 2], "stratified"),
        ("figures photos tables", "figures photos tables", [12, 3], "stratified"),
        ("a/2019 a/2020 b/2019 b/2020", "a b", [16, 4], "stratified"),
        ("a b test/a test/b", "a b", [10, 10], ""),
        ("a a/test b b/test", "a b", [10, 10], ""),
        ("cats/cat_train cats/cat_test dogs/dog_train dogs/dog_test", "cats dogs", [10, 10], ""),
        ("bus/train bus/test train/train train/test", "bus train", [10, 10], ""),
        ("train/a train/b test/a test_results", "a b", [10, 5], "test_results/0"),
        ("train/a train/b test/a/night", "a b", [10, 5], ""),
        ("a b .ipynb_checkpoints __MACOSX/a", "a b", [8, 2], "stratified"),
    ],
)
def test_layouts(root, directories, classes, sizes, note):
    dataset = load_dataset(write_images(root, *directories.split()))
    assert dataset.info.classes == classes.split()
    assert [len(split.labels) for split in dataset.splits.values()] == sizes
    assert note in " ".join(dataset.info.notes) and bool(note) == bool(dataset.info.notes)
    assert (dataset.info.name, dataset.info.image_shape) == ("pets", (1, 8, 6))


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train/cat train/dog test/cats test/dog", "'cats' .* no training images. Did you mean"),
        ("train/cat train/dog test/cats", "'cats' .* no training images. Did you mean"),
        ("train test", "no class directories"),
        ("test/a test/b val/a val/b", "no training directory"),
        ("a", "two or more classes"),
        (".", "two or more classes"),
        ("train/a train/b other", "'other', 'train', or 'train' is a split"),
        ("train/a train/b test/a testing/b", "two test directories"),
        ("a b pets/a pets/b", "'pets' contains a copy"),
        ("train/a train/b train/train/a train/train/b test/a", "'train' contains a copy"),
        ("color/a color/b gray/a gray/b", "classes are 'color', 'gray', or they are 'a', 'b'"),
        ("a/images a/masks b/images b/masks", "or they are 'images', 'masks'"),
        ("data/a data/b scratch", "or the dataset is 'data', with the classes 'a', 'b'"),
        ("animals/a animals/b docs", "or the dataset is 'animals'"),
        ("x/train/a x/train/b x/test/a y/train/c y/train/d y/test/c", "several datasets"),
        ("a/train/x a/train/y a/test/x b/train b/test", "without the other 10 images"),
        ("images_part_1 images_part_2", "are not class names"),
        ("a b test", "'test' is a test split"),
        ("train_cat train_dog test_cat test_dog", "no class directories"),
        ("a/x a/test b/y", "a/test is ambiguous"),
        ("passport/valid passport/expired visa/valid visa/forged", "valid is ambiguous"),
    ],
)
def test_ambiguous_layouts_are_rejected(root, directories, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_images(root, *directories.split()))


def test_labels_follow_names_not_positions(root):
    for directory, level in (("train/a", 0), ("train/B", 1), ("train/c", 2), ("test/C", 5)):
        save_image(root / directory / "0.png", Image.new("L", (4, 4), level))
    dataset = load_dataset(root)
    for split in dataset.splits.values():
        names = [dataset.info.classes[label].lower() for label in split.labels]
        assert names == ["abc"[level % 3] for level in split.images[:, 0, 0, 0]]


def test_digest_ignores_system_files_symlink_cycles_and_archiving(root, tmp_path):
    expected_digest = load_dataset(write_images(root, "train/a", "train/b", "test/a")).info.digest
    for name in (".DS_Store", "train/a/._0.PNG", "train/a/Thumbs.db", "train/b/notes.txt"):
        (root / name).write_bytes(b"\0stray")
    for archive_format in ("zip", "gztar"):
        archive = shutil.make_archive(tmp_path / "packed", archive_format, tmp_path, "pets")
        assert load_dataset(archive).info.digest == expected_digest
    (root / "train/a/loop").symlink_to(root)
    info = load_dataset(root).info
    assert info.digest == expected_digest
    assert info.notes == ["Left out 1 other file(s), such as train/b/notes.txt."]


def decode_test_image(root, name, image, shape=None, **options):
    write_images(root, "train/a", "train/b")
    save_image(root / "test/a" / name, image, **options)
    return load_dataset(root, image_shape=shape).test.images[0]


@pytest.mark.parametrize(
    ("name", "mode", "color", "pixel"),
    [
        ("x.png", "RGBA", (10, 20, 30, 255), [10, 20, 30]),
        ("x.png", "RGBA", (10, 20, 30, 0), [255, 255, 255]),
        ("x.png", "LA", (40, 255), [40]),
        ("x.png", "I;16", 257 * 100, [100]),
        ("x.png", "1", 1, [255]),
        ("x.gif", "RGB", (200, 0, 0), [200, 0, 0]),
        ("x.tif", "CMYK", (255, 0, 0, 0), [0, 255, 255]),
        ("x.tif", "F", 0.2, [51]),
        ("x.jpg", "L", 77, [77]),
    ],
)
def test_modes_and_sizes(root, name, mode, color, pixel):
    image = decode_test_image(root, name, Image.new(mode, (90, 70), color))
    assert image.shape[1:] == (8, 6) and image[:, 3, 3].tolist() == pixel


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_any_sensor_depth_gives_the_8_bit_dataset(root, tmp_path, bits, suffix):
    write_images(root, "a", "b")
    save_image(root / "a" / "dark.png", Image.new("L", (6, 8), 3))  # is not brightened on its own
    for path in root.glob("*/*"):
        samples = np.rint(np.asarray(Image.open(path)) * ((2**bits - 1) / 255)).astype(np.uint16)
        save_image(
            tmp_path / "deep" / path.parent.name / f"{path.stem}.{suffix}", Image.fromarray(samples)
        )
    info = load_dataset(tmp_path / "deep").info
    assert info.digest == load_dataset(root).info.digest
    assert any(f"use {bits} bits" in note for note in info.notes) == (bits < 16)


def test_a_dark_16_bit_image_among_8_bit_ones_stays_dark(root):
    assert decode_test_image(root, "x.png", Image.new("I;16", (6, 8), 257 * 3)).max() == 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(root, suffix, orientation, rotation_count):
    upright = np.zeros((32, 16), np.uint8)
    upright[:16, :8] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.rot90(upright, rotation_count))
    image = decode_test_image(root, f"x.{suffix}", stored, (1, 32, 16), exif=exif)
    assert np.abs(image[0].astype(int) - upright).max() < 30


def test_color_image_outside_the_header_sample_keeps_its_color(root, monkeypatch):
    monkeypatch.setattr(images, "SHAPE_SAMPLE_SIZE", 1)
    assert decode_test_image(root, "x.png", Image.new("RGB", (6, 8), "red"))[:, 0, 0].tolist() == [
        255,
        0,
        0,
    ]


def test_photographs_are_scaled_down_and_a_shape_can_be_chosen(root):
    for name in ("a/red", "a/blue", "b/green", "b/yellow"):
        save_image(root / f"{name}.jpg", Image.new("RGB", (1200, 900), name[2:]))
    info = load_dataset(root).info
    assert info.image_shape == (3, 168, 224) and "resized to 168×224" in info.notes[0]
    assert load_dataset(root, image_shape=(1, 20, 30)).train.images.shape == (2, 1, 20, 30)
    with pytest.raises(InputError, match="1 or 3 channels"):
        load_dataset(root, image_shape=(20, 30, 3))
    with pytest.raises(InputError, match=r"the limit is .* --image-shape"):
        load_dataset(root, image_shape=(3, 10**5, 10**5))


def test_error_lists_every_unreadable_image(root):
    write_images(root, "a", "b")
    (root / "a/0.PNG").write_bytes((root / "a/0.PNG").read_bytes()[:60])
    (root / "b/page.jpg").write_text("<html>")
    (root / "b/gone.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"a/0\.PNG .*b/gone\.png .*b/page\.jpg"):
        load_dataset(root)


def test_cache_is_used_and_invalidated_by_changes(root):
    def load_with_progress():
        events = []
        return load_dataset(root, progress=lambda *event: events.append(event)).info.digest, events

    path = save_image(write_images(root, "a", "b") / "a/x.bmp", Image.new("L", (6, 8), 1))
    original_digest, events = load_with_progress()
    assert events and load_with_progress() == (original_digest, [])
    original_status = path.stat()
    save_image(path, Image.new("L", (6, 8), 2))
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    edited_digest, _ = load_with_progress()
    path.rename(root / "b/x.bmp")
    moved_digest, _ = load_with_progress()
    (root / "b").rename(root / "c")
    assert len({original_digest, edited_digest, moved_digest, load_with_progress()[0]}) == 4


def test_unwritable_cache_is_ignored(root, tmp_path):
    (tmp_path / "cache").write_text("a file, not a directory")
    assert load_dataset(write_images(root, "a", "b")).info.train_size == 8


def test_cache_entry_of_another_reader_version_is_not_used(root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(source, "_READER_VERSION", 2)  # that of 0.2.1
        load_dataset(write_images(root, "a", "b"))
    events = []
    load_dataset(root, progress=lambda *event: events.append(event))
    assert ("Decoding images", 10, 10) in events


def test_project_directory_beside_classes_is_rejected(root):
    write_images(write_images(root, "a", "b"), "docs", image_count=1)
    with pytest.raises(InputError, match="or 'docs' is a project directory"):
        load_dataset(root)
    (write_images(root, "docs") / "train.py").touch()
    with pytest.raises(InputError, match="or 'docs' is a project directory"):
        load_dataset(root)


def test_idx_files_beside_image_classes_are_rejected(root, digit_arrays, write_idx):
    write_idx(write_images(root, "docs", "figures") / "raw", digit_arrays)
    assert load_dataset(root).info.train_size == 30
    with pytest.raises(InputError, match=r"two datasets: .*idx3.*a/0\.PNG"):
        load_dataset(write_images(root, "a", "b"))


def test_windows_archive_equals_its_directory(root, tmp_path):
    expected = load_dataset(write_images(root, "a", "b")).info
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        archive.writestr("pets\\a\\", "")
        archive.writestr("pets\\a\\Thumbs.db", "")
        for path in root.glob("*/*"):
            archive.write(path, f"pets\\{path.parent.name}\\{path.name}")
        archive.extractall(tmp_path / "extracted/pets")
    assert load_dataset(tmp_path / "pets.zip").info == expected
    assert load_dataset(tmp_path / "extracted/pets").info.digest == expected.digest


def test_deflate64_archive_is_rejected_with_the_cause(tmp_path):
    with zipfile.ZipFile(tmp_path / "large.zip", "w") as archive:
        archive.writestr("a/0.png", "content")
        archive.infolist()[0].compress_type = 9
    with pytest.raises(InputError, match="unsupported compression method 9"):
        load_dataset(tmp_path / "large.zip")
