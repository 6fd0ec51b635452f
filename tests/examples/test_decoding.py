"""Images of more than 8 bits are read rightly, or the cause is named."""

import re
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from experiment_kit import catalogue
from experiment_kit.data import load_data
from experiment_kit.errors import UserError
from experiment_kit.settings import Options

from .support import classify, error_line, write_classes

RAMP = np.arange(256).reshape(16, 16)
SHADES = {"bright": RAMP, "dim": RAMP // 4}  # which a scale for each image would make equal


def write(root, convert, suffix=".tif"):
    for split in ("train", "test"):
        for name, values in SHADES.items():
            (root / split / name).mkdir(parents=True, exist_ok=True)
            for index in range(2):
                Image.fromarray(convert(values)).save(root / split / name / f"{index}{suffix}")
    return root


def read(root, pixel_range=None, after_measuring=lambda: None):
    options = Options(str(root), root / "out", progress=False, pixel_range=pixel_range)
    found = catalogue.find_images(options, None, None)
    after_measuring()
    return load_data(found, options, torch.device("cpu")).train.pixels


def assert_shades(pixels):
    expected = torch.tensor(np.stack([SHADES["bright"]] * 2 + [SHADES["dim"]] * 2), dtype=torch.uint8)
    assert torch.equal(pixels, expected[:, None].expand(-1, 3, -1, -1))


@pytest.mark.parametrize(
    ("dtype", "step", "suffix"),
    [
        ("float32", 1 / 255, ".tif"),
        ("float32", 1, ".tif"),
        ("float32", 257, ".tif"),
        ("int32", 1, ".tif"),
        ("int32", 2**4, ".tif"),
        ("int32", 2**23, ".tif"),
        ("uint16", 1, ".png"),
        ("uint16", 2**2, ".png"),
        ("uint16", 2**4, ".TIFF"),
        ("uint16", 2**6, ".png"),
        ("uint16", 257, ".png"),
        (">u2", 2**2, ".tif"),
    ],
)
def test_deep_images_equal_their_8_bit_originals(tmp_path, dtype, step, suffix):
    assert_shades(read(write(tmp_path, lambda values: (values * step).astype(dtype), suffix)))


@pytest.mark.parametrize(
    ("dtype", "black", "white", "message"),
    [
        ("int32", -1024, 3072, "negative"),
        ("float32", -1, 1, "negative"),
        ("float32", 0, 2, "nearly blank"),
        ("float32", 290, 306, "nearly blank"),
    ],
)
def test_an_unclear_range_is_asked_for(tmp_path, dtype, black, white, message):
    write(tmp_path, lambda values: (black + values * (white - black) / 256).astype(dtype))
    with pytest.raises(UserError, match=f"{message}.*--pixel-range"):
        read(tmp_path)
    assert_shades(read(tmp_path, (black, white)))


def test_a_hot_pixel_does_not_darken_the_rest(tmp_path):
    write(tmp_path, lambda values: (4 * values).astype("uint16"))
    Image.fromarray(np.where(RAMP == 0, 65535, RAMP).astype("uint16")).save(tmp_path / "test/dim/hot.tif")
    with pytest.raises(UserError, match=r"hot\.tif.*65535"):
        read(tmp_path)
    assert_shades(read(tmp_path, (0, 1024)))


def test_deep_images_that_were_not_measured_are_not_read_as_black(tmp_path):
    """Only a sample of a large folder is measured."""
    write(tmp_path, lambda values: values.astype("uint8"))
    with pytest.raises(UserError, match="8 images"):
        read(tmp_path, after_measuring=lambda: write(tmp_path, lambda values: (4 * values).astype("uint16")))


def test_nan_pixels_are_named(tmp_path):
    write(tmp_path, lambda values: (values / 255).astype("float32"))
    Image.fromarray(np.full((16, 16), np.nan, "float32")).save(tmp_path / "test/dim/nan.tif")
    with pytest.raises(UserError, match=r"nan\.tif.*NaN"):
        read(tmp_path)


def colour_png(values):
    """With 16 bits a channel, which Pillow cannot write."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def test_deep_colour_is_read_at_full_range_and_refused_in_the_low_bits(tmp_path):
    def rewrite(step):
        for path in tmp_path.rglob("*.png"):
            path.write_bytes(colour_png(step * SHADES[path.parent.name]))
        return tmp_path

    write(tmp_path, lambda values: values.astype("uint8"), ".png")
    assert_shades(read(rewrite(257)))
    with pytest.raises(UserError, match=r"16-bit colour.*12 bits"):
        read(rewrite(4))


def test_a_run_does_not_resume_on_another_range(tmp_path, capsys):
    data = write(tmp_path / "data", lambda values: (4 * values).astype("uint16"))
    flags = "--batch-size 4 --eval-every 0 --time-limit 1e-9"
    assert classify(data, tmp_path / "out", flags) == 0
    assert re.search(r"black\D+0\D+white\D+1024", capsys.readouterr().err)
    assert classify(data, tmp_path / "out", f"{flags} --pixel-range 0:2000") == 1
    assert "pixel_range" in error_line(capsys)


@pytest.mark.parametrize("flags", ["", "--max-resident 0"])
def test_all_corrupt_files_are_listed_at_once(tmp_path, capsys, flags):
    write_classes(tmp_path / "data/train", 3, size=16)
    write_classes(tmp_path / "data/test", 1, size=16)
    broken = [tmp_path / "data" / name for name in ("train/blue/0.png", "train/red/2.png", "test/red/0.png")]
    for kept, path in enumerate(broken):
        path.write_bytes(path.read_bytes()[: 100 * kept])
    assert classify(tmp_path / "data", tmp_path / "out", flags) == 1
    *listed, last = capsys.readouterr().err.splitlines()[-4:]
    assert all(str(path) in line for path, line in zip(broken, listed, strict=True))
    assert last.startswith("error: ") and "3 images" in last
