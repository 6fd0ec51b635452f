import pytest
import timm
import torch
import torch.nn.functional as F
from classification_experiment import models
from classification_experiment.settings import Settings
from PIL import Image
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import whiten
from experiment_kit import imaging
from experiment_kit.settings import NORMS

from .support import (
    CLASSES,
    assert_same_model,
    at_each_step,
    call,
    classify,
    error_line,
    record_in,
)


@pytest.mark.parametrize("norm", [*NORMS, "swbn --swbn-criterion fro"])
def test_each_norm_learns(images, tmp_path, norm):
    flags = f"--norm {norm} --norm-group-size 4 --batch-size 12 --steps 24 --eval-every 12"
    assert classify(images, tmp_path, f"{flags} --calibration-images 0") == 0
    record = record_in(tmp_path)
    assert record["curve"][0]["running"]["top1"] < 70
    assert record["final"].keys() == {"running"} and record["final"]["running"]["top1"] == 100
    assert (record["final"]["running"].get("swbn_movement", 0) > 0.05) == norm.startswith("swbn")


def test_the_saved_classifier_gives_the_recorded_results(images, tmp_path):
    assert classify(images, tmp_path, "--recipe imagenet --model test_resnet --norm iternorm --epochs 1") == 0
    record, paths = record_in(tmp_path), sorted((images / "test").rglob("*.png"))
    assert record["step"] == 3
    for statistics in ("running", "recalibrated"):
        model = models.load_model(tmp_path / "model.pt", statistics=statistics)
        assert model.classes == list(CLASSES) and model.preprocessing["crop"] == 14
        labels = torch.tensor([model.classes.index(path.parent.name) for path in paths])
        loss = F.cross_entropy(model.on_files(paths), labels).item()
        assert loss == pytest.approx(record["final"][statistics]["loss"], rel=1e-4)


def test_recalibration_sees_the_black_borders_that_training_does(tmp_path):
    for index in range(200):
        folder = tmp_path / "white" / "ab"[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), "white").save(folder / f"{index}.png")
    flags = "--lr 1e-9 --batch-size 20 --steps 60 --eval-every 0"
    assert classify(tmp_path / "white", tmp_path / "run", flags) == 0
    running, recalibrated = (
        models.load_model(tmp_path / "run/model.pt", statistics=name).network[1].activation[0].running_var
        for name in ("running", "recalibrated")
    )
    torch.testing.assert_close(recalibrated, running, rtol=0.2, atol=0)


def test_a_run_stopped_after_every_step_ends_as_an_unbroken_one(images, tmp_path):
    flags = "--norm swbn --steps 4 --precision bfloat16 --calibration-images 8"
    assert classify(images, tmp_path / "unbroken", flags) == 0
    for streaming in ["", "--max-resident 0"] * 2:
        assert classify(images, tmp_path / "broken", f"{flags} --time-limit 1e-9 {streaming}") == 0
    assert_same_model(tmp_path / "broken", tmp_path / "unbroken")


def rates_and_alphas(images, out, flags):
    """At each step of a run with SWBN."""
    rates, alphas = [], {}

    def note_alpha(layer, *_):
        if isinstance(layer, whiten.SWBN) and layer.training:
            assert alphas.setdefault(len(rates), layer.alpha) == layer.alpha

    with (
        at_each_step(lambda step, optimizer: rates.append(optimizer.param_groups[0]["lr"])),
        register_module_forward_hook(note_alpha),
    ):
        assert classify(images, out, f"--norm swbn --eval-every 0 --calibration-images 0 {flags}") == 0
    return rates, list(alphas.values())


@pytest.mark.parametrize(
    ("flags", "shares"),
    [("--steps 4", [1, 1, 0.1, 0.01]), ("--steps 6 --recipe imagenet", [1, 1, 0.1, 0.1, 0.01, 0.01])],
)
def test_alpha_falls_with_the_rate(images, tmp_path, flags, shares):
    rates, alphas = rates_and_alphas(images, tmp_path, f"{flags} --swbn-alpha 0.02")
    assert rates == pytest.approx([0.1 * share for share in shares])
    assert alphas == pytest.approx([0.02 * share for share in shares])


@pytest.mark.parametrize(
    ("flags", "steps", "alpha"),
    [("", 64_000, 1e-5), ("--steps 640", 640, 1e-3), ("--recipe imagenet", 270, 1e-5 * 450_360 / 270)],
)
def test_a_short_run_keeps_the_product_of_alpha_and_steps(images, tmp_path, flags, steps, alpha):
    assert rates_and_alphas(images, tmp_path, f"{flags} --time-limit 1e-9")[1] == pytest.approx([alpha])
    assert record_in(tmp_path)["total_steps"] == steps


@pytest.fixture(scope="module")
def pretrained_flags(tmp_path_factory):
    """For a timm model whose published weights are a file here, trained on other pixel statistics."""
    file = tmp_path_factory.mktemp("hub") / "weights.pt"
    torch.manual_seed(5)
    source = timm.create_model("test_resnet")
    for batch in torch.randn(3, 8, 3, 32, 32):
        source(batch)
    torch.save(source.state_dict(), file)

    @timm.models.register_model
    def locally_pretrained(pretrained=False, num_classes=1000, **_):
        config = {"file": str(file), "mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}
        return timm.create_model(
            "test_resnet", pretrained, pretrained_cfg_overlay=config, num_classes=num_classes
        )

    return "--recipe fine-tune --model locally_pretrained --image-size 32", source.conv1[0].weight


@pytest.mark.parametrize(("flags", "steps"), [("iternorm", None), ("iternorm --T 5", 5), ("zca", 5)])
def test_the_fine_tuning_recipe_sets_the_steps_of_iter_norm_alone(flags, steps):
    asked, _ = Settings.parse(f"--data d --out o --recipe fine-tune --norm {flags}".split())
    assert (asked.T, asked.without_unused()) == (steps, asked)


@pytest.mark.parametrize("norm", ["batchnorm", "swbn", "iternorm"])
def test_fine_tuning_starts_from_the_weights_resumes_and_is_saved(images, tmp_path, pretrained_flags, norm):
    recipe, first_weight = pretrained_flags
    flags = f"{recipe} --norm {norm} --steps 2 --lr 1e-4"
    assert classify(images, tmp_path, f"{flags} --time-limit 1e-9") == classify(images, tmp_path, flags) == 0
    model, paths = models.load_model(tmp_path / "model.pt"), sorted((images / "test").rglob("*.png"))
    assert 0 < (model.network.conv1[0].weight - first_weight).norm() < 0.01 * first_weight.norm()
    assert (model.preprocessing["mean"], model.preprocessing["std"]) == ([0.5] * 3, [0.25] * 3)
    loss = F.cross_entropy(model.on_files(paths), torch.arange(12) // 4).item()
    assert loss == pytest.approx(record_in(tmp_path)["final"]["running"]["loss"], rel=1e-4)


def test_fine_tuning_keeps_the_layers_own_alpha_throughout(images, tmp_path, pretrained_flags):
    rates, alphas = rates_and_alphas(images, tmp_path, f"{pretrained_flags[0]} --steps 4")
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5]) and alphas == [whiten.SWBN().alpha] * 4


def test_the_networks_have_their_published_sizes():
    with torch.device("meta"):
        resnet, vgg = models.resnet(56, 10), models.vgg(16, 10)
        assert vgg(torch.zeros(2, 3, 16, 16)).shape == (2, 10)
    assert sum(p.numel() for p in resnet.parameters()) == pytest.approx(0.85e6, rel=0.01)
    assert sum(getattr(layer, "kernel_size", 0) == (3, 3) for layer in resnet.modules()) == 55
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in vgg) == 13


def test_a_resnext_keeps_batchnorm_around_its_grouped_convolutions():
    with torch.device("meta"):
        model = models.build(Settings(model="resnext50_32x4d", norm="swbn"), 10, 32)
    replaced = [name for name, layer in model.named_modules() if isinstance(layer, whiten.SWBN)]
    assert (
        replaced[0] == "bn1" and len(replaced) == 17 and all(name.endswith(".bn3") for name in replaced[1:])
    )


def test_a_seed_gives_every_norm_the_same_first_weights():
    def first_weights(norm):
        torch.manual_seed(1)
        return list(models.build(Settings(model="cifar-resnet8", norm=norm), 3, 16).parameters())

    torch.testing.assert_close(first_weights("swbn"), first_weights("batchnorm"), rtol=0, atol=0)


def test_shifts_and_flips_are_crops_of_the_padded_image():
    images, noise = torch.rand(200, 3, 32, 32), torch.rand(200, imaging.SHIFT_NOISE)
    corners = (noise[:, :2] * 9).long()
    assert corners.unique().tolist() == list(range(9))
    shifted = imaging.shift_and_flip(images, noise)
    for image, (top, left), coin, result in zip(
        F.pad(images, [4] * 4), corners, noise[:, 2], shifted, strict=True
    ):
        crop = image[:, top : top + 32, left : left + 32]
        assert torch.equal(result, crop.flip(2) if coin < 0.5 else crop)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model cifar-resnet18", "6n + 2"),
        ("--model resnet81", "did you mean"),
        ("--norm swbn --norm-layers first-and-last", "give --norm-layers all"),
        ("--recipe fine-tune", "has no pretrained weights"),
        ("--recipe fine-tune --model resnet18.absent", "absent"),
        ("--devices 3", "split evenly"),
        ("--lr 1e30 --steps 6 --eval-every 0", "diverged"),
    ],
)
def test_bad_settings_are_named_in_one_line(images, tmp_path, capsys, flags, message):
    assert classify(images, tmp_path, flags) == 1
    assert message in error_line(capsys)


def test_a_sweep_plans_each_norm_once_for_each_seed(images, tmp_path, capsys):
    grid = "--norm batchnorm swbn iternorm --swbn-criterion kl fro --seed 0 1 2 --dry-run"
    assert call("sweep.py", "--out", tmp_path, "--data", images, *grid.split(), example="classification") == 0
    output = capsys.readouterr().out
    assert output.count("classification/train.py") == 12
    assert "stripes/cifar-resnet56,swbn,swbn_criterion=fro,seed=2" in output
