"""`bench/accuracy.py evaluation`, from a folder of images to its tables."""

import copy

import pytest
import torch
from bench_scripts import figures, load
from harness import classifiers, evaluation, records
from harness.rows import Figure, Row

pytest.importorskip("scipy")
to_pil_image = pytest.importorskip("torchvision.transforms.functional").to_pil_image

accuracy = load("accuracy")


def write_images(folder, count, size=32):
    """Two classes that anything can tell apart: dark noise and bright noise."""
    generator = torch.Generator().manual_seed(0)
    for split in ("train", "test"):
        for number in range(count):
            file = folder / split / str(number % 2) / f"{number}.bmp"
            file.parent.mkdir(parents=True, exist_ok=True)
            noise = torch.randint(64, (3, size, size), generator=generator, dtype=torch.uint8)
            to_pil_image(noise + 128 * (number % 2)).save(file)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), 64)


def study(data, file, *options):
    common = ["--data", str(data), "--json", str(file), "--device", "cpu", "--quick"]
    accuracy.main(["evaluation", *common, "--models", "mlp", "--layers", "BatchNorm", *options])
    return records.read(file)


def test_a_record_grows_by_the_runs_that_it_lacks(data, tmp_path):
    file = tmp_path / "record.json"
    record = study(data, file, "--seeds", "1")
    first = figures(record, evaluation.RUNS)["MLP", "BatchNorm", "0"]
    assert first["Low rate: batch"].value > 90
    first["Low rate: batch"] = Figure(12.5)  # which a second run of this seed would overwrite
    record.write(file)

    grown = study(data, file, "--seeds", "2")
    kept, new = figures(grown, evaluation.RUNS).values()
    assert kept["Low rate: batch"].value == 12.5
    assert kept["Commit"].value == (record.commit or "unknown")
    summary = figures(grown, "evaluation")["MLP", "BatchNorm"]
    assert summary["Seeds"].value == 2
    mean = (12.5 + new["Low rate: batch"].value) / 2
    assert summary["Low rate: batch statistics, %"].value == pytest.approx(mean, rel=1e-5)


def test_differences_are_paired_by_seed_and_have_students_interval():
    def run(layer, seed, by_batch, by_eval):
        scores = {"batch": Figure(by_batch), "eval": Figure(by_eval)}
        both = {f"{rate}: {mode}": score for rate in evaluation.RATES for mode, score in scores.items()}
        labels = {"Model": classifiers.MODELS["resnet"].title, "Layer": layer, "Seed": str(seed)}
        return Row(evaluation.RUNS, labels, both)

    runs = [run("SWBN", 0, 10, 11), run("SWBN", 1, 50, 52), run("SWBN", 2, 30, 33)]
    runs += [run("BatchNorm", 2, 0, 37), run("BatchNorm", 0, 0, 15)]
    rows = {(row.topic, row.labels["Layer"]): row.figures for row in evaluation.summarise(runs)}
    gain = rows["evaluation", "SWBN"]["High rate: gain of eval()"]
    assert (gain.value, *gain.interval) == pytest.approx((2, 2 - 2.484, 2 + 2.484), abs=1e-3)  # 4.303/√3
    assert rows["converted", "SWBN"]["Low rate: gain over BatchNorm"] == Figure(-4, ".1f", (-4, -4))


def test_the_modes_differ_and_neither_moves_the_running_statistics():
    network = torch.nn.BatchNorm1d(2)
    before = copy.deepcopy(network.state_dict())
    batches = [(torch.tensor([[9.0, 0.0], [8.0, 1.0]]), torch.tensor([0, 1]))]
    assert evaluation.accuracy(network, batches, training=True) == 100
    assert evaluation.accuracy(network, batches, training=False) == 50
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["convolutions", "mlp", "ssl"])
def test_the_loss_reaches_every_parameter(name):
    torch.manual_seed(0)
    network = classifiers.MODELS[name].build(classifiers.LAYERS["IterNorm, T=5"])
    network.loss(torch.randn(4, 3, 32, 32), torch.arange(4)).backward()
    assert all(parameter.grad.norm() > 0 for parameter in network.parameters())


def test_the_labels_do_not_reach_the_ssl_encoder():
    def gradients(labels):
        torch.manual_seed(0)
        network = classifiers.ssl_head(None)
        network.loss(torch.randn(4, 3, 32, 32), labels).backward()
        return [parameter.grad for parameter in network.encoder.parameters()]

    torch.testing.assert_close(gradients(torch.arange(4)), gradients(torch.arange(4) + 4))


@pytest.mark.parametrize(
    ("count", "size", "message"), [(0, 32, "cannot read"), (2, 8, "32 × 32"), (2, 32, "only 2")]
)
def test_bad_data_is_named_and_leaves_the_record_whole(data, tmp_path, count, size, message):
    file = tmp_path / "record.json"
    before = study(data, file, "--seeds", "1")
    with pytest.raises(SystemExit, match=message):
        study(write_images(tmp_path / "bad", count, size), file, "--seeds", "2")
    assert records.read(file) == before


def test_another_studys_record_is_not_overwritten(data, tmp_path):
    file = tmp_path / "record.json"
    records.start("accuracy", ["alpha"], torch.device("cpu"), rehearsal=True).write(file)
    with pytest.raises(SystemExit, match="something else"):
        study(data, file)
    assert records.read(file).command.endswith("alpha")
