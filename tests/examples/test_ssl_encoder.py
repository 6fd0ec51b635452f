"""Using the encoder of a finished run."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from ssl_experiment.encoder import Encoder
from ssl_experiment.settings import WHITENINGS, Settings
from ssl_experiment.trained import load_encoder
from torchvision.transforms.v2 import functional as tv

import whiten
from experiment_kit.errors import UserError

from .support import CLASSES, call, error_line, record_in, train

FLAGS = "--method supervised --steps 2 --eval-every 0"


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert train(images, out, f"{FLAGS} --whiten iternorm") == 0
    return out


def test_an_embedded_folder_has_the_features_that_the_run_measured(images, run, tmp_path):
    arguments = run / "encoder.pt", "--data", images / "test"
    assert call("embed.py", *arguments, "--out", tmp_path / "features.npz") == 0
    with np.load(tmp_path / "features.npz") as stored:
        features, paths = stored["features"], stored["paths"].tolist()
    assert paths == [f"{name}/{index}.png" for name in CLASSES for index in range(4)]
    measured = record_in(run)["final"]["running"]
    assert whiten.metrics.mean_std(features) == pytest.approx(measured["std"], rel=1e-4)
    assert whiten.metrics.anisotropy(features) == pytest.approx(measured["anisotropy"], rel=1e-4)


def test_the_file_says_all_that_other_code_needs(images, run):
    content, path = torch.load(run / "encoder.pt", weights_only=True), images / "test/red/0.png"
    assert (content["format_version"], content["classes"]) == (2, list(CLASSES))
    steps = content["preprocessing"]
    encoder = Encoder(Settings(**content["settings"]), steps["image_size"]).eval()
    encoder.load_state_dict(content["encoder"])
    x = tv.normalize(tv.to_image(np.array(Image.open(path))) / 255, steps["mean"], steps["std"])
    torch.testing.assert_close(load_encoder(run / "encoder.pt").on_files([path]), encoder(x[None]))


def test_floats_are_refused_rather_than_normalised_twice(run):
    with pytest.raises(ValueError, match="expected uint8"):
        load_encoder(run / "encoder.pt")(torch.rand(1, 3, 32, 32))


def test_format_one_is_migrated(images, run, tmp_path):
    content, paths = torch.load(run / "encoder.pt", weights_only=True), sorted(images.glob("test/red/*"))
    old = tmp_path / "encoder.pt"
    torch.save({"format_version": 1, "settings": content["settings"], "encoder": content["encoder"]}, old)
    expected = load_encoder(run / "encoder.pt").on_files(paths)
    with pytest.raises(UserError, match="image size"):
        load_encoder(old)
    assert torch.equal(load_encoder(old, image_size=32).on_files(paths), expected)
    shutil.copy(run / "record.json", tmp_path)
    assert torch.equal(load_encoder(old).on_files(paths), expected) and load_encoder(old).classes is None
    with pytest.raises(UserError, match="no recalibrated statistics"):
        load_encoder(old, statistics="recalibrated")


@pytest.mark.parametrize(
    ("encoder", "data", "out", "message"),
    [
        ("record.json", "test", "a.npz", "as an encoder"),
        ("absent.pt", "test", "a.npz", "No such file"),
        ("encoder.pt", "absent", "a.npz", "not a folder"),
        ("encoder.pt", "test", "encoder.pt", ".npz"),
    ],
)
def test_embedding_names_what_is_wrong(images, run, capsys, encoder, data, out, message):
    assert call("embed.py", run / encoder, "--data", images / data, "--out", run / out) == 1
    assert message in error_line(capsys)


@pytest.mark.parametrize("layer", [*WHITENINGS[1:], "none --norm iternorm", "iternorm --norm swbn"])
def test_recalibrated_statistics_are_those_of_the_whole_training_set(images, tmp_path, layer):
    groups = "" if layer.startswith(("none", "iternorm-published")) else "--whiten-group-size 4"
    assert train(images, tmp_path, f"{FLAGS} --image-size 16 --whiten {layer} {groups}") == 0
    arguments = tmp_path / "encoder.pt", "--data", images / "train", "--statistics", "recalibrated"
    assert call("embed.py", *arguments, "--out", tmp_path / "features.npz") == 0
    with np.load(tmp_path / "features.npz") as stored:
        features = torch.from_numpy(stored["features"])
    encoder, inputs = load_encoder(tmp_path / "encoder.pt"), []
    backbone, last = encoder.network.backbone, encoder.network.whitening
    with backbone.register_forward_pre_hook(lambda _, x: inputs.extend(x)):
        running = encoder.on_files(sorted(images.glob("train/*/*")))
    if "--norm" in layer:
        whiten.recalibrate(backbone, inputs)
    pooled = backbone(*inputs).detach()
    if layer == "iternorm-published":
        last = whiten.IterNorm(affine=False, num_features=128).eval()
    expected = pooled if layer.startswith("none") else whiten.recalibrate(last, [pooled])(pooled)
    assert (features - expected).norm() < 1e-3 * features.norm() < 0.1 * (features - running).norm()
