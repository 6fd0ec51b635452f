"""A folder's layout is understood, or refused by name."""

import os
import re
import subprocess
import sys

import pytest
from PIL import Image

from experiment_kit.errors import UserError
from experiment_kit.folders import list_few_shot_folder, list_folder

from .support import EXAMPLES, call, classify, error_line, record_in, write_classes


def make(root, layout, count=3):
    """Images in each folder of `layout`, where a * stands for both cat and dog."""
    for pattern in layout.split():
        for folder in {pattern.replace("*", name) for name in ("cat", "dog")}:
            (root / folder).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                Image.new("RGB", (4, 4)).save(root / folder / f"{index}.png")
    return root


def folders_of(split, root):
    assert all(path.parent.name == name for path, name in split)
    return sorted({path.parent.relative_to(root).as_posix() for path, _ in split})


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("training_set", "test_set", ""),
        ("Training", "Testing", ""),
        ("train", "eval", ""),
        ("TrainSet", "ValidationData", ""),
        ("train2017", "val2017", ""),
        ("01_Train-Images", "02_Hold-out", ""),
        ("pets_train", "pets_test", ""),
        ("archive/pets/train", "archive/pets/test", ""),
        ("training_set/training_set", "test_set/test_set", ""),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred"),
        ("train/images", "val/images", ""),
        ("train", "val", "test"),
        ("train", "test", "eval"),
        ("train", "test", "samples"),
    ],
)
def test_splits_are_found(tmp_path, capsys, train, test, others):
    listing = list_folder(make(tmp_path, f"{train}/* {test}/* {others and others + '/*'}"))
    assert folders_of(listing.train, tmp_path) == [f"{train}/cat", f"{train}/dog"]
    assert folders_of(listing.test, tmp_path) == [f"{test}/cat", f"{test}/dog"]
    notes = capsys.readouterr().err.splitlines()
    assert [str(tmp_path / others) in note for note in notes] == ([True] if others else [])


@pytest.mark.parametrize(
    ("layout", "classes"),
    [
        ("pets/*", "cat dog"),
        ("bullet_train test_tube oval trainers", "bullet_train oval test_tube trainers"),
        ("train/train train/bus", "bus train"),
        ("air/jet land/train land/bus", "air land"),
        ("cat/2019 cat/2020 dog/2019", "cat dog"),
        ("train/* test/cat/2019", "cat dog"),
    ],
)
def test_classes_are_not_taken_for_splits(tmp_path, layout, classes):
    listing = list_folder(make(tmp_path, layout))
    assert sorted({name for _, name in listing.train}) == classes.split()
    assert {name for _, name in listing.test} <= set(classes.split())


def test_a_cover_picture_does_not_hide_the_splits_in_a_wrapper(tmp_path, capsys):
    listing = list_folder(make(tmp_path, ". pets/train/* pets/test/*"))
    assert folders_of(listing.test, tmp_path) == ["pets/test/cat", "pets/test/dog"]
    assert "skipped 3 file(s)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("lernen/* pruefen/*", "lernen, pruefen.*cat, dog"),
        ("*/train */test", "cat/train.*split.*'cat'"),
        ("one/train/* two/train/*", "one/train.*split"),
        ("bus car train", "in train.*bus, car"),
        ("train/* unseen/*", "unseen.*classes"),
        ("pictures/* Testing/*", "Testing.*no.*train"),
        ("train1/* train2/* test/*", "train1.*train2.*split"),
    ],
)
def test_an_ambiguous_layout_is_refused_by_name(tmp_path, layout, message):
    with pytest.raises(UserError, match=message):
        list_folder(make(tmp_path, layout))


def test_few_shot_splits_have_classes_of_their_own(tmp_path):
    make(tmp_path, "split/meta-train/* split/val/elk split/test/fox flat/* flat/elk flat/fox flat/gnu")
    listing = list_few_shot_folder(tmp_path / "split", ways=2)
    assert folders_of(listing.val + listing.test, tmp_path) == ["split/test/fox", "split/val/elk"]
    listing = list_few_shot_folder(tmp_path / "flat", ways=2)
    train, test = ({name for _, name in split} for split in (listing.train, listing.test))
    assert (len(train), len(test), len(train | test)) == (3, 2, 5)
    with pytest.raises(UserError, match="has 5 class"):
        list_few_shot_folder(tmp_path / "flat", ways=3)
    with pytest.raises(UserError, match=r"'cat'.*both"):
        list_few_shot_folder(make(tmp_path / "shared", "train/* test/*"), ways=2)


@pytest.mark.parametrize("example", ["ssl", "classification", "few_shot"])
def test_the_data_is_shown_before_torch_is_imported(tmp_path, example):
    layout = "train/* test/elk test/fox" if example == "few_shot" else "train/* test/*"
    flags = "--ways 2 --shots 1 --queries 1 --test-queries 1" if example == "few_shot" else ""
    (tmp_path / "torch.py").write_text("raise SystemExit('torch is imported')")
    data = make(tmp_path / "data", layout)
    command = [sys.executable, EXAMPLES / example / "train.py", "--data", data, "--out", "out"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command + flags.split(), env=environment, cwd=tmp_path, capture_output=True)
    train, test, last = result.stderr.decode().splitlines()
    assert re.search(r"data/train\b.* 6 images.* 2 class.*cat, dog", train)
    assert re.search(rf"data/test\b.* 6 images.* 2 class.*{'elk, fox' if flags else 'same'}", test)
    assert last == "torch is imported"


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems insist on Unicode")
def test_names_that_are_not_utf8_train_resume_and_report(tmp_path, capsys):
    name = os.fsdecode("café".encode("latin-1"))
    data, out = tmp_path / name, tmp_path / f"{name} run"
    write_classes(data, 6, size=16)
    (data / "red").rename(data / name)
    flags = "--steps 2 --eval-every 0 --calibration-images 0"
    assert classify(data, out, f"{flags} --time-limit 1e-9") == classify(data, out, flags) == 0
    assert record_in(out)["class_names"] == ["blue", r"caf\xe9", "green"]
    assert call("report.py", out, "--out", out, example="classification") == 0
    assert r"## caf\\xe9" in (out / "report.md").read_text("utf-8")
    capsys.readouterr()
    assert classify(data / "absent", out) == 1
    assert r"caf\xe9/absent is not a folder" in error_line(capsys)
