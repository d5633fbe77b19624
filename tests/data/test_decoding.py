import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from scnnbench import InputError
from scnnbench.data.loading import load_dataset

PATHS = [f"data/{split}/{name}/{i}" for split in ("train", "test") for name in "ab" for i in (0, 1)]


@pytest.fixture
def pixels():
    """One 6×5 RGB image for each of PATHS."""
    return np.random.default_rng(0).integers(0, 256, (len(PATHS), 6, 5, 3), np.uint8)


@pytest.fixture
def decode_files(tmp_path):
    """Write encoded files to PATHS, and return their pixels as N×H×W×C."""

    def decode_files(raw_dataset, shape=None):
        for name, content in zip(PATHS, raw_dataset, strict=True):
            (path := tmp_path / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)  # the format is detected from the content
        dataset = load_dataset(tmp_path / "data", image_shape=shape)
        return np.concatenate([dataset.train.images, dataset.test.images]).transpose(0, 2, 3, 1)

    return decode_files


def encode_image(array, image_format="PNG", **options):
    Image.fromarray(array).save(stream := io.BytesIO(), image_format, **options)
    return stream.getvalue()


def encode_png_chunk(tag, body):
    return struct.pack(">I", len(body)) + tag + body + struct.pack(">I", zlib.crc32(tag + body))


def encode_png16(samples):
    height, width, channel_count = samples.shape
    color_type = {2: 4, 3: 2, 4: 6}[channel_count]
    rows = samples.astype(">u2").reshape(height, -1).view(np.uint8)
    filtered = rows - np.pad(rows, ((0, 0), (2 * channel_count, 0)))[:, : rows.shape[1]]  # Sub
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\1" + row.tobytes() for row in filtered)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_png_chunk(*chunk) for chunk in chunks.items())


def encode_tiff16(samples, order="<", compression=1, planar_configuration=1):
    body = samples.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if compression == 8 else body
    height, width, _ = samples.shape
    tags = {256: width, 257: height, 258: 16, 259: compression, 262: 2, 273: 8, 277: 3}
    tags |= {278: height, 279: len(body), 284: planar_configuration}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, tags[tag]) for tag in tags)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def scale_to_depth(pixels, bits):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


COLOR_ENCODERS = {
    "png": encode_png16,
    "png with alpha": lambda rgb: encode_png16(np.dstack([rgb, np.full((6, 5), 65535)])),
    "little-endian tiff": encode_tiff16,
    "big-endian tiff": lambda rgb: encode_tiff16(rgb, ">"),
    "compressed tiff": lambda rgb: encode_tiff16(rgb, ">", compression=8),
    "ppm": lambda rgb: b"P6 5 6 65535\n" + rgb.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("encoder", COLOR_ENCODERS)
def test_16_bit_color_uses_the_full_range(decode_files, pixels, encoder, bits):
    raw_dataset = map(COLOR_ENCODERS[encoder], scale_to_depth(pixels, bits))
    assert np.array_equal(decode_files(raw_dataset), pixels)


def test_16_bit_gray_with_alpha(decode_files, pixels):
    samples = scale_to_depth(pixels[..., :2], 10)
    samples[..., 1] = 65535
    assert np.array_equal(decode_files(map(encode_png16, samples))[..., 2], pixels[..., 0])


def test_full_range_16_bit_color_keeps_its_high_bytes(decode_files, pixels):
    """Released digests depend on truncation."""
    assert np.array_equal(decode_files(map(encode_png16, pixels * np.uint16(256) + 255)), pixels)


def test_planar_16_bit_tiff_is_rejected(decode_files, pixels):
    with pytest.raises(InputError, match="separate color planes"):
        decode_files(encode_tiff16(rgb, planar_configuration=2) for rgb in pixels)


def test_8_bit_12_bit_and_float_files_in_one_dataset(decode_files, pixels):
    gray = pixels[..., 0]
    arrays = [*gray[:3], *scale_to_depth(gray[3:6], 12), *(gray[6:] / 255).astype(np.float32)]
    assert np.array_equal(decode_files(encode_image(x, "TIFF") for x in arrays)[..., 0], gray)


def test_12_bit_files_beside_full_range_files_are_rejected(decode_files, pixels):
    arrays = [*scale_to_depth(pixels[:4, ..., 0], 12), *scale_to_depth(pixels[4:, ..., 0], 16)]
    with pytest.raises(InputError, match="either 12-bit images or nearly black"):
        decode_files(map(encode_image, arrays))


@pytest.mark.parametrize(
    "convert",
    [
        lambda gray: gray * np.uint16(4) + 29_000,
        lambda gray: (gray / 1e5).astype(np.float32),
        lambda gray: np.select([gray == 0, gray == 255], [-0.02, 1.03], gray / 255).astype("f4"),
    ],
    ids=["thermal", "small floats", "overshoot"],
)
def test_gray_levels_are_preserved(decode_files, pixels, convert):
    gray = pixels[..., 0]
    gray[0, 0, :2] = 0, 255
    assert np.array_equal(
        decode_files(encode_image(x, "TIFF") for x in convert(gray))[..., 0], gray
    )


def draw_strokes(pixels, levels):
    rgba = np.empty((*pixels.shape[:3], 4), np.uint8)
    rgba[..., :3] = np.resize(levels, len(pixels))[:, None, None, None]
    rgba[..., 3] = 255 * (pixels[..., 0] > 127)
    return rgba


@pytest.mark.parametrize(("levels", "background"), [([0], 255), ([250], 0), ([0, 255], 128)])
def test_strokes_on_transparency_stay_visible(decode_files, pixels, tmp_path, levels, background):
    rgba = draw_strokes(pixels, levels)
    expected = np.where(rgba[..., 3:], rgba[..., :3], background)
    assert np.array_equal(decode_files(map(encode_image, rgba)), expected)
    assert np.array_equal(decode_files(map(encode_image, rgba[..., 2:])), expected[..., :1])
    labels = [0, 0, 1, 1]
    np.savez(tmp_path / "a.npz", x_train=rgba[:4], y_train=labels, x_test=rgba[4:], y_test=labels)
    convert_image_shape = load_dataset(tmp_path / "a.npz", image_shape=(3, 6, 5)).train.images
    assert np.array_equal(convert_image_shape.transpose(0, 2, 3, 1), expected[:4])


def test_strokes_of_every_gray_level_are_rejected(decode_files, pixels):
    with pytest.raises(InputError, match="No gray background"):
        decode_files(map(encode_image, draw_strokes(pixels, [0, 64, 128, 192, 255])))


def test_unused_alpha_channel_is_ignored(decode_files, pixels):
    rgba = np.pad(pixels, ((0, 0), (0, 0), (0, 0), (0, 1)))
    assert np.array_equal(decode_files(map(encode_image, rgba)), pixels)


@pytest.mark.parametrize("location", ["after pixels", "text chunk"])
def test_png_orientation(decode_files, pixels, location):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    text = PngImagePlugin.PngInfo()
    if location == "text chunk":
        text.add_text("Raw profile type exif", f"\nexif\n0\n{exif.tobytes().hex()}")
    chunk = encode_png_chunk(b"eXIf", exif.tobytes()[6:]) if location == "after pixels" else b""
    raw_dataset = [encode_image(np.rot90(rgb), pnginfo=text) for rgb in pixels]
    assert np.array_equal(
        decode_files(png[:-12] + chunk + png[-12:] for png in raw_dataset), pixels
    )


@pytest.mark.filterwarnings("error")
def test_200_megapixel_photo(decode_files, pixels):
    photo = Image.new("L", (16_320, 12_240))
    photo.paste(200, (0, 0, 16_320, 6_120))
    photo.save(stream := io.BytesIO(), "JPEG")
    default_limit = Image.MAX_IMAGE_PIXELS
    image = decode_files([stream.getvalue(), *map(encode_image, pixels[1:])])[0]
    assert image[[0, -1], 0, 0].tolist() == [200, 0]
    assert default_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("dtype", "shape", "expected_digest"),
    [
        ("u1", (20, 20, 4), "7dce799b6f17af54f60f"),
        ("u1", (20, 20, 2), "1604868ee135a2f524a4"),
        ("u2", (20, 20), "6430c97b3a2a05fd4e22"),
    ],
)
def test_digest_equals_that_of_version_0_2_1(tmp_path, write_image, dtype, shape, expected_digest):
    for index in range(10):
        values = np.arange(np.prod(shape)) ** 2 * (2 * index + 37) % 65521
        write_image(f"data/{index % 2}/{index}.png", values.astype(dtype).reshape(shape))
    assert load_dataset(tmp_path / "data", image_shape=(3, 12, 12)).info.digest == expected_digest
