import re
import shutil
import urllib.error
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from ssl_experiment.settings import Settings

from experiment_kit import data, folders
from experiment_kit.catalogue import DOWNLOADS
from experiment_kit.decoding import decode
from experiment_kit.errors import UserError

from .support import CLASSES, error_line, record_in, train, write_classes


def find(source, flags=""):
    settings, options = Settings.parse(["--data", str(source), "--out", "unused", *flags.split()])
    return settings.find_data(options), options


def load(source, flags=""):
    return data.load_data(*find(source, flags), torch.device("cpu"))


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("wide.JPG", Image.new("RGB", (900, 500), (200, 30, 90)), (200, 30, 90)),
        ("grey.Jpeg", Image.new("L", (20, 45), 77), (77, 77, 77)),
        ("print.jpg", Image.new("CMYK", (40, 40), (0, 255, 255, 0)), (255, 0, 0)),
        ("clear.PNG", Image.new("RGBA", (33, 31), (9, 9, 9, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (8, 8), (0, 128)), (127, 127, 127)),
        ("deep.png", Image.new("I;16", (40, 40), 100 * 256), (100, 100, 100)),
        ("palette.gif", Image.new("P", (40, 40), (0, 90, 250)), (0, 90, 250)),
        ("bits.bmp", Image.new("1", (1, 1), 1), (255, 255, 255)),
        ("scan.TIFF", Image.new("RGB", (64, 32), (1, 2, 3)), (1, 2, 3)),
    ],
)
def test_images_of_any_kind_become_rgb_squares(tmp_path, name, image, colour):
    pixels = decode(save(tmp_path / name, image), 32)
    assert (pixels.shape, pixels.dtype) == ((32, 32, 3), np.uint8)
    assert np.abs(pixels.astype(int) - colour).max() <= 2  # JPEG's rounding


def test_photos_are_turned_upright(tmp_path):
    image, exif = Image.new("L", (32, 32)), Image.Exif()
    image.paste(255, (0, 0, 16, 32))
    exif[0x0112] = 6  # the left side is the top
    pixels = decode(save(tmp_path / "photo.jpg", image, exif=exif), 32)
    assert pixels[:15].min() > 250 and pixels[17:].max() < 5


@pytest.mark.parametrize("test_folder", ["val", "test", "Validation"])
def test_a_folder_as_people_keep_it(tmp_path, capsys, test_folder):
    write_classes(tmp_path / "train", 2)
    write_classes(tmp_path / test_folder, 1)
    shutil.rmtree(tmp_path / test_folder / "blue")
    save(tmp_path / "train/red/2019/Été [1].WEBP", Image.new("RGB", (50, 70)))
    save(tmp_path / "train/.ipynb_checkpoints/0.png", Image.new("RGB", (32, 32)))
    (tmp_path / "train/red/again").symlink_to(tmp_path / "train/red")
    for clutter in (
        ".DS_Store",
        "train/.DS_Store",
        "train/red/._0.png",
        "train/red/Thumbs.db",
        "train/red/a.txt",
    ):
        (tmp_path / clutter).write_bytes(b"\0")
    loaded = load(tmp_path)
    assert loaded.train.labels.tolist() == [0, 0, 1, 1, 2, 2, 2]
    assert loaded.test.labels.tolist() == [1, 2]
    assert loaded.train.pixels.shape == (7, 3, 32, 32)
    assert "skipped 1 file(s)" in capsys.readouterr().err


def test_without_a_split_some_of_each_class_is_held_out(tmp_path, capsys):
    write_classes(tmp_path, 30, size=4)
    listing = folders.list_folder(tmp_path)
    assert [name for _, name in listing.test] == [name for name in CLASSES for _ in range(3)]
    assert len(listing.train) == 81 and not set(listing.train) & set(listing.test)
    assert re.search(r"\b9 .*held out", capsys.readouterr().err)


def test_images_without_classes_pretrain_and_get_metrics_but_no_probes(images, tmp_path, capsys):
    assert train(images / "train/red", tmp_path, "--quick --steps 1") == 0
    final = record_in(tmp_path)["final"]["running"]
    assert "anisotropy" in final and "knn_top1" not in final
    assert re.search(r"batch size\D+6\b", capsys.readouterr().err)
    assert train(images / "train/red", tmp_path / "other", "--method supervised") == 1
    assert "two class folders" in error_line(capsys)


@pytest.fixture
def tiny_imagenet(tmp_path):
    for path in ("train/n02/images/n02_0", "train/n01/images/n01_0", "val/images/val_0", "val/images/val_1"):
        save(tmp_path / f"{path}.JPEG", Image.new("RGB", (64, 64)))
    save(tmp_path / "test/images/test_0.JPEG", Image.new("RGB", (64, 64)))
    (tmp_path / "train/n01/n01_boxes.txt").write_text("n01_0.JPEG\t0\t0\t63\t63\n")
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        "val_0.JPEG\tn02\t0\t32\t44\t62\nval_1.JPEG\tn01\t52\t55\t57\t59\n",
        "\ufeffval_1.JPEG n01\r\n\r\nval_0.JPEG n02",
        '"val_0.JPEG";"n02";0\n"val_1.JPEG";"n01";52\n;;\n',
    ],
    ids=["as distributed", "edited on Windows", "saved by a spreadsheet"],
)
def test_tiny_imagenet(tiny_imagenet, text):
    (tiny_imagenet / "val/val_annotations.txt").write_bytes(text.encode())
    catalogue, _ = find(tiny_imagenet)
    assert (catalogue.name, catalogue.image_size, catalogue.classes) == ("tiny-imagenet", 64, 2)
    assert [(path.name, label) for path, label in catalogue.train] == [("n01_0.JPEG", 0), ("n02_0.JPEG", 1)]
    assert [(path.name, label) for path, label in catalogue.test] == [("val_0.JPEG", 1), ("val_1.JPEG", 0)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "val_annotations.txt.*missing"),
        (b"val_0.JPEG\n", "line 1.*file name.*class"),
        (b"val_0.JPEG\tn01\nval_9.JPEG\tn01\n", "line 2.*'val_9.JPEG'"),
        (b"val_0.JPEG\tn07\n", "line 1.*'n07'"),
        (b"val_0.JPEG\tn01\nval_0.JPEG\tn02\n", "line 2.*'val_0.JPEG'.*already"),
        (b"val_0.JPEG\tn01\n", "1 image.*val_1"),
        ("val_0.JPEG\tn01\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_annotations_are_named(tiny_imagenet, text, message):
    if text:
        (tiny_imagenet / "val/val_annotations.txt").write_bytes(text)
    with pytest.raises(UserError, match=message):
        find(tiny_imagenet)


@pytest.mark.parametrize("flags", ["", "--image-size 32", "--image-size 32 --max-resident 0 --workers 1"])
@pytest.mark.parametrize("kept_bytes", [0, 200], ids=["empty", "truncated"])
def test_a_corrupt_image_is_named_in_one_line(images, tmp_path, capsys, flags, kept_bytes):
    broken = shutil.copytree(images, tmp_path / "data") / "test/green/2.png"
    broken.write_bytes(broken.read_bytes()[:kept_bytes])
    assert train(tmp_path / "data", tmp_path / "out", flags) == 1
    assert str(broken) in error_line(capsys)


def test_missing_and_empty_folders_are_named_in_one_line(tmp_path, capsys):
    assert train(tmp_path / "absent", tmp_path / "out") == 1
    assert f"{tmp_path / 'absent'} is not a folder" in error_line(capsys)
    assert train(tmp_path, tmp_path / "out") == 1
    assert "holds no images" in error_line(capsys)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", DOWNLOADS)
def test_a_failed_download_is_named_in_one_line(tmp_path, capsys, monkeypatch, name):
    def fail(self):
        raise urllib.error.URLError("no route")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(getattr(torchvision.datasets, name.upper()), "download", fail)
    assert train(name, tmp_path / "out") == 1
    assert re.search(f"download.*{name}.*data.*no route", error_line(capsys))


def test_downloads_are_split_as_in_the_paper(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    cifar = {True: rng.integers(256, size=(5, 32, 32, 3), dtype=np.uint8)}
    cifar[False] = cifar[True][:2]
    stl = rng.integers(256, size=(4, 3, 96, 96), dtype=np.uint8)
    counts = {"train": 3, "test": 2, "unlabeled": 4}

    def fake_cifar(root, train, download):
        return SimpleNamespace(data=cifar[train], targets=list(range(len(cifar[train]))))

    def fake_stl(root, split, download):
        return SimpleNamespace(data=stl[: counts[split]], labels=np.arange(counts[split], dtype=np.uint8))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", fake_cifar)
    monkeypatch.setattr(torchvision.datasets, "STL10", fake_stl)
    assert np.array_equal(load("cifar10").train.pixels.permute(0, 2, 3, 1), cifar[True])
    pretraining = load("stl10")
    assert pretraining.train.labels.tolist() == [0, 1, 2, -1, -1, -1, -1] and pretraining.labelled == 3
    assert np.array_equal(pretraining.test.pixels, stl[:2])
    assert load("stl10", "--method supervised --image-size 32").train.pixels.shape == (3, 3, 32, 32)


def test_an_image_that_vanishes_while_streaming_is_named(images, tmp_path):
    streamed = load(shutil.copytree(images, tmp_path / "data"), "--max-resident 0 --workers 1").test
    (tmp_path / "data/test/blue/0.png").unlink()
    with pytest.raises(UserError, match=r"^.*0\.png.*$"):
        next(streamed.batches([torch.tensor([0])]))


def test_streamed_batches_equal_resident_ones(images):
    indices = [torch.tensor([5, 23, 0]), torch.tensor([7, 8])]
    resident, streamed = load(images).train, load(images, "--max-resident 0 --workers 2").train
    assert isinstance(streamed, data.StreamedImages) and resident.pixels.dtype == torch.uint8
    torch.testing.assert_close(
        list(streamed.batches(indices)), list(resident.batches(indices)), rtol=0, atol=0
    )
