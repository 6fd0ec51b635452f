"""What plain `model.eval()` gains or loses against batch statistics, in points of test accuracy."""

import argparse
import copy
import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import cli, records
from .classifiers import CLASSES, LAYERS, MODELS, Model
from .rows import Figure, Row, about

RATES = {"High rate": 1, "Low rate": 1 / 25}  # times the model's own
RUNS = "evaluation_runs"  # the topic with a row for each seed, from which the others are computed

Batch = tuple[Tensor, Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, required=True, help="CIFAR-10, as train/CLASS/ and test/CLASS/")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    add("--layers", nargs="+", choices=LAYERS, metavar="LAYER", help=f"of: {'; '.join(LAYERS)}")
    add("--seeds", type=cli.at_least(1), default=3, help="how many (default: 3)")
    parser.epilog = "If the file of --json exists, its runs are kept, and only the missing ones are made."


def measure(args: argparse.Namespace) -> Iterator[Row]:
    runs = {row.key: row for row in _earlier_runs(args.json, args.quick)}
    training, test = (Images.read(args.data / split, args.device) for split in ("train", "test"))
    images, batch = min(len(training.labels), len(test.labels)), max(MODELS[m].batch for m in args.models)
    if images < batch:
        raise ValueError(f"--data: a batch has {batch} images, but a split has only {images}")
    yield from list(runs.values())
    for seed, name in itertools.product(range(args.seeds), args.models):
        model = _shortened(MODELS[name]) if args.quick else MODELS[name]
        for layer in args.layers or model.layers:
            row = Row(RUNS, {"Model": model.title, "Layer": layer, "Seed": str(seed)}, {})
            if row.key not in runs:
                runs[row.key] = row._replace(figures=_run(model, layer, seed, training, test))
                yield runs[row.key]
    yield from summarise(list(runs.values()))


def _earlier_runs(file: Path | None, quick: bool) -> list[Row]:
    """Each keeps the commit that it was made at, since the new record will name another."""
    if file is None or not file.exists():
        return []
    record = records.read(file)
    runs = about(RUNS, record.rows)
    if not runs or record.rehearsal != quick:
        raise ValueError(f"{file} is a record of something else, which this run cannot add to")
    return [
        row._replace(figures={"Commit": Figure(record.commit or "unknown")} | row.figures) for row in runs
    ]


def _shortened(model: Model) -> Model:
    return model._replace(high=range(2, 3), low=range(3, 4), test_images=model.batch)


# One run


class Images(NamedTuple):
    pixels: Tensor  # (N, 3, 32, 32), uint8
    labels: Tensor  # (N,)

    @classmethod
    def read(cls, folder: Path, device: torch.device) -> "Images":
        from torchvision import datasets, transforms

        try:
            images, labels = zip(*datasets.ImageFolder(folder, transforms.PILToTensor()), strict=True)
        except OSError as error:
            raise ValueError(f"--data: cannot read the images in {folder}: {error}") from None
        if max(labels) >= CLASSES or any(image.shape != (3, 32, 32) for image in images):
            raise ValueError(f"--data: {folder} must hold images of 32 × 32, in at most {CLASSES} classes")
        return cls(torch.stack(images).to(device), torch.tensor(labels, device=device))

    def batches(self, size: int, seed: int) -> Iterator[Batch]:
        """Shuffled epochs without end, in an order that only the seed decides."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            for picked in torch.randperm(len(self.labels), generator=generator).split(size):
                if len(picked) == size:
                    images = (self.pixels[picked] / 255 - 0.47) / 0.25
                    yield images.contiguous(memory_format=torch.channels_last), self.labels[picked]


def _run(model: Model, layer: str, seed: int, training: Images, test: Images) -> dict[str, Figure]:
    """Mean accuracies over the checkpoints. Each has its own test images, which both modes see alike."""
    torch.manual_seed(seed)
    network = model.build(LAYERS[layer]).to(training.pixels.device).to(memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(network.parameters(), model.rate, momentum=0.9, weight_decay=5e-4, fused=True)
    steps, unseen = enumerate(training.batches(model.batch, seed), 1), test.batches(model.batch, seed)
    figures = {}
    for (rate, factor), checkpoints in zip(RATES.items(), (model.high, model.low), strict=True):
        optimiser.param_groups[0]["lr"] = model.rate * factor
        scores = []
        for step, batch in steps:
            optimiser.zero_grad()
            network.loss(*batch).backward()
            optimiser.step()
            if step in checkpoints:
                batches = list(itertools.islice(unseen, model.test_images // model.batch))
                scores.append([accuracy(network, batches, training=mode) for mode in (True, False)])
            if step == checkpoints[-1]:
                break
        for mode, column in zip(("batch", "eval"), zip(*scores, strict=True), strict=True):
            figures[f"{rate}: {mode}"] = Figure(statistics.mean(column), ".1f")
    return figures


@torch.no_grad()
def accuracy(network: nn.Module, batches: Sequence[Batch], *, training: bool) -> float:
    """In percent. A copy is tested, so that the test images leave no trace in the running statistics."""
    network = copy.deepcopy(network).train(training)
    hits = torch.cat([network(images).argmax(1) == labels for images, labels in batches])
    return 100 * hits.float().mean().item()


# The tables


def summarise(runs: Sequence[Row]) -> Iterator[Row]:
    """Differences are paired by seed, which fixes the first weights and the order of all images."""
    for model, layer in itertools.product(MODELS.values(), LAYERS):
        if seeds := _by_seed(runs, model, layer).values():
            figures = {"Seeds": Figure(len(seeds), "count")}
            for rate in RATES:
                by_batch = [run[f"{rate}: batch"] for run in seeds]
                gains = [run[f"{rate}: eval"] - run[f"{rate}: batch"] for run in seeds]
                figures[f"{rate}: batch statistics, %"] = Figure(statistics.mean(by_batch), ".1f")
                figures[f"{rate}: gain of eval()"] = _mean_with_interval(gains)
            yield Row("evaluation", {"Model": model.title, "Layer": layer}, figures)

    baseline = _by_seed(runs, MODELS["resnet"], "BatchNorm")
    for layer in LAYERS:
        own = _by_seed(runs, MODELS["resnet"], layer)
        if pairs := [(own[seed], baseline[seed]) for seed in own if seed in baseline]:
            figures = {"Seeds": Figure(len(pairs), "count")}
            for rate in RATES:
                scores = [run[f"{rate}: eval"] for run, _ in pairs]
                figures[f"{rate}: eval(), %"] = Figure(statistics.mean(scores), ".1f")
                if layer != "BatchNorm":
                    gains = [run[f"{rate}: eval"] - base[f"{rate}: eval"] for run, base in pairs]
                    figures[f"{rate}: gain over BatchNorm"] = _mean_with_interval(gains)
            yield Row("converted", {"Layer": layer}, figures)


def _by_seed(runs: Sequence[Row], model: Model, layer: str) -> dict[str, dict[str, float]]:
    return {
        run.labels["Seed"]: {title: float(each) for title, each in run.figures.items() if title != "Commit"}
        for run in runs
        if (run.labels["Model"], run.labels["Layer"]) == (model.title, layer)
    }


def _mean_with_interval(values: Sequence[float]) -> Figure:
    """Student's 95% interval, if there are several values."""
    from scipy import stats

    mean = statistics.mean(values)
    if len(values) < 2:
        return Figure(mean, ".1f")
    half = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return Figure(mean, ".1f", interval=(mean - half, mean + half))
