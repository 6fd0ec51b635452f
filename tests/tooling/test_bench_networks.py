"""bench/networks.py, from its arguments to its record, on tiny models."""

import pytest
import torch
from bench_scripts import figures, load
from harness import records, targets
from torch import nn

import whiten

networks = load("networks")
VARIANTS = [("BatchNorm", ""), ("SWBN", "16"), ("IterNorm", "16"), ("SWBN", "64"), ("IterNorm", "64")]


def small_encoder(**options):
    convolutions = nn.Conv2d(3, 64, 8, 8), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.Conv2d(64, 64, 1)
    return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(64))


def run(folder, *argv, device="cpu"):
    with torch.backends.cudnn.flags(enabled=True):  # which puts `benchmark` back
        networks.main(["--device", device, "--quick", "--json", str(folder / "networks.json"), *argv])
    return records.read(folder / "networks.json")


def test_each_twin_has_an_interval_its_memory_and_a_profile(tmp_path):
    pytest.importorskip("timm").models.register_model(small_encoder)
    record = run(tmp_path, "--model", "small_encoder", "--profile")
    found = figures(record, "networks")
    assert [key[1:] for key in found] == VARIANTS
    parameter_bytes = 4 * sum(p.numel() for p in small_encoder().parameters())
    assert all(row["Peak memory"].value > 3 * parameter_bytes for row in found.values())
    for ratio in (row["/ BatchNorm"] for row in list(found.values())[1:]):
        assert ratio.interval[0] <= ratio.value <= ratio.interval[1]
    profiled = figures(record, "profile")
    assert profiled["small_encoder, batch 4 at 32 px, SWBN 16", "whiten: moments"]["Calls"].value == 2


def test_the_twins_are_converted_throughout_and_start_as_one_function():
    models = networks.twins(small_encoder().eval(), ["swbn", "iternorm"], [16, 64])
    x = torch.randn(2, 3, 16, 16)
    for kind, size in ((whiten.SWBN, 16), (whiten.IterNorm, 64)):
        model = models[kind.__name__, str(size)]
        assert [layer.num_channels for layer in model if type(layer) is kind] == [size] * 2
        torch.testing.assert_close(model(x), models[networks.TWIN](x))


def test_only_the_models_whose_target_is_open_go_on():
    clear_miss, clear_pass, open_question = [1.2] * 16, [0.9] * 16, [0.9, 1.2] * 8
    samples = dict(zip(VARIANTS, [[1] * 16, clear_miss, open_question, clear_pass, clear_miss], strict=True))
    assert networks.undecided(targets.RESNET_18, "cpu", samples) == [VARIANTS[0], VARIANTS[2]]
    assert networks.undecided(targets.RESNET_18, "cpu", samples | {VARIANTS[2]: clear_pass}) == []
    assert networks.undecided("a network with no target", "cpu", samples) == VARIANTS


def test_the_default_run_has_every_target_and_no_other_run_has_one():
    def keys(*argv):
        settings = networks.settings(networks.parser().parse_args(argv))
        return {("networks", setting.title, *variant) for setting in settings for variant in VARIANTS[1:]}

    wanted = {key for target in targets.TARGETS["cpu"] for key in target.keys if key[0] == "networks"}
    assert keys() == wanted
    assert not wanted & (keys("--autocast") | keys("--layout", "contiguous") | keys("--batch-size", "8"))


@pytest.mark.slow
def test_a_timm_model_with_activations_inside_its_norms(tmp_path):
    pytest.importorskip("timm")
    options = ["--layers", "swbn", "--num-channels", "8", "--autocast", "--layout", "contiguous"]
    found = figures(run(tmp_path, "--model", "test_efficientnet", *options), "networks")
    assert "/ BatchNorm" in found["test_efficientnet, batch 4 at 32 px, contiguous, autocast", "SWBN", "8"]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "message"), [("test_vit", "no BatchNorm layer"), ("resnet0", "no model")])
def test_a_model_that_cannot_be_compared_is_named_before_anything_is_timed(tmp_path, model, message):
    pytest.importorskip("timm")
    with pytest.raises(SystemExit, match=message):
        run(tmp_path, "--model", "test_efficientnet", model, "--num-channels", "8")
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_it_runs_on_a_gpu(tmp_path):
    record = run(tmp_path, device="cuda")
    assert record.path.startswith("kernels") and len(record.rows) == len(VARIANTS)
