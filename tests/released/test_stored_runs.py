"""The runs of a release's examples are resumed and reported, and their networks load."""

import importlib.util
import re

import pytest
from torch import nn

import whiten

from . import usage
from .usage import assert_same, load_tensors, read_json, unpack

EXTRA = ("timm", "lightly", "lightning", "torchvision", "matplotlib", "scipy")
MISSING = [name for name in EXTRA if importlib.util.find_spec(name) is None]
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}, from the extra test")

RUNS = usage.each_case("*/flags.json")
each_run = pytest.mark.parametrize(("folder", "name", "flags"), RUNS)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return {name: usage.write_images(tmp_path_factory.mktemp(name), name) for name in usage.NETWORKS}


def weights_in(run, experiment):
    content = load_tensors(run / usage.NETWORKS[experiment][0])
    return content["encoder" if experiment == "ssl" else "model"]


def learnt(weights):
    """Without the running statistics of whitening layers, which the releases kept by another rule."""
    layers = [name.removesuffix("running_wm") for name in weights if name.endswith("running_wm")]
    statistics = tuple(f"{layer}running_" for layer in layers)
    return {k: v for k, v in weights.items() if not k.startswith(statistics) and v.numel() < usage.LARGE}


@pytest.mark.slow
@each_run
def test_a_stopped_run_resumes_to_the_same_weights(folder, name, flags, images, tmp_path):
    experiment = folder.name
    resumed, finished = (unpack(folder / state / name, tmp_path / state) for state in ("stopped", "finished"))

    usage.train(experiment, images[experiment], resumed, flags)

    record, expected = read_json(resumed / "record.json"), read_json(finished / "record.json")
    assert (record["status"], record["step"]) == ("finished", expected["step"])
    assert record["settings"].items() >= expected["settings"].items()
    assert len(record["sittings"]) == 2
    assert record["sittings"][0]["started"] == expected["sittings"][0]["started"]
    assert [point["step"] for point in record["curve"]] == [point["step"] for point in expected["curve"]]
    assert record["losses"] == pytest.approx(expected["losses"], rel=1e-5, abs=1e-5)
    assert_same(weights_in(resumed, experiment), learnt(weights_in(finished, experiment)))


@each_run
def test_a_finished_run_is_recognised_and_kept(folder, name, flags, images, tmp_path):
    before = {file: file.read_bytes() for file in unpack(folder / "finished" / name, tmp_path).iterdir()}
    usage.train(folder.name, images[folder.name], tmp_path, flags)
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize(("folder", "name", "expected"), usage.each_case("*/outputs.pt"))
def test_a_trained_network_gives_the_same_outputs(folder, name, expected, images, tmp_path):
    run = unpack(folder / "finished" / name, tmp_path)
    found = {kind: usage.outputs(folder.name, run, images[folder.name], kind) for kind in expected}
    assert_same(found, expected)


@pytest.mark.parametrize(("folder", "name", "flags"), usage.each_case("ssl/flags.json"))
def test_an_encoder_gives_the_features_that_its_run_recorded(folder, name, flags, images, tmp_path):
    run = unpack(folder / "finished" / name, tmp_path)
    features = usage.outputs("ssl", run, images["ssl"], "running")
    recorded = read_json(run / "record.json")["final"]["running"]
    assert whiten.metrics.mean_std(features) == pytest.approx(recorded["std"], rel=1e-4)


@pytest.mark.parametrize("release", usage.RELEASES, ids=lambda release: release.name)
def test_an_encoder_loads_into_the_public_layers(release, tmp_path):
    backbone = whiten.convert(usage.released_tiny_net(), whiten.SWBN, num_channels=4)
    encoder = nn.ModuleDict({"backbone": backbone, "whitening": whiten.IterNorm(8, affine=False)})
    weights = weights_in(unpack(release / "ssl" / "finished" / "supervised", tmp_path), "ssl")
    encoder.load_state_dict(weights)
    assert_same(encoder.state_dict(), weights, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", sorted({run.values[0] for run in RUNS}), ids=lambda folder: "-".join(folder.parts[-2:])
)
def test_a_report_of_finished_runs_keeps_its_figures(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # nearly all of the time

    def figures(text):
        rows = "\n".join(line for line in text.splitlines() if line.startswith("|"))
        return set(re.findall(r"\d+\.\d+", rows))

    # Table II holds the paper's figures, not the runs', and is shown only beside runs on the paper's data.
    expected = figures((folder / "report.txt").read_text(encoding="utf-8").partition("## Table II")[0])
    evaluations = {
        kind for run in folder.glob("finished/*") for kind in read_json(run / "record.json")["final"]
    }
    reports = [
        usage.report(folder.name, folder / "finished", tmp_path, "--statistics", kind) for kind in evaluations
    ]
    assert expected and not expected - figures("\n".join(reports))
