"""What whitening adds to a self-supervised training step.

Times a SimCLR step with no whitening, with the published IterNorm and with whiten.IterNorm on the encoder's
pooled features, then the two layers alone.
"""

import argparse
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from harness import cli, encoders, timing, training, variants, views
from harness.internals import PublishedIterNorm, describe, on_the_described_path
from harness.rows import Figure, Row
from torch import Tensor, nn
from torch.nn import functional as F

import whiten

TEMPERATURE = 0.5
NONE, PUBLISHED, OURS = "none", "published IterNorm", "whiten.IterNorm"


class TrainingStep(training.Step):
    """Each view is encoded and whitened on its own."""

    def __init__(self, model: nn.Module, batches: Tensor) -> None:
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1e-6, fused=True)
        super().__init__(model, optimiser, batches, lambda model, pair: nt_xent(*map(model, pair)))


def nt_xent(first: Tensor, second: Tensor) -> Tensor:
    """SimCLR's loss: each projection has to pick its partner out of all the others."""
    z = F.normalize(torch.cat([first, second]), dim=1)
    logits = (z @ z.T / TEMPERATURE).fill_diagonal_(-torch.inf)
    return F.cross_entropy(logits, torch.arange(len(z), device=z.device).roll(len(first)))


def projection_head(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(width, 2048, bias=False),
        nn.BatchNorm1d(2048),
        nn.ReLU(inplace=True),
        nn.Linear(2048, 128, bias=False),
        nn.BatchNorm1d(128),
    )


def whitening_layers(width: int) -> dict[str, nn.Module]:
    return {
        PUBLISHED: PublishedIterNorm(width, affine=False),
        OURS: whiten.IterNorm(width, affine=False, fused=True),
    }


def time_steps(
    title: str, encoder: nn.Module, width: int, batches: Tensor, seconds: float, show: Callable[[str], None]
) -> Iterator[Row]:
    head, device = projection_head(width), batches.device
    steps = {
        name: TrainingStep(copy.deepcopy(nn.Sequential(encoder, layer, head)).to(device), batches)
        for name, layer in {NONE: nn.Identity(), **whitening_layers(width)}.items()
    }
    samples, figures = training.compare(steps, device, seconds, show)
    for name, own in figures.items():
        if name != NONE:
            extra = [time - plain for time, plain in zip(samples[name], samples[NONE], strict=True)]
            own["Overhead"] = timing.ratio(extra, samples[NONE])._replace(unit="+%")
        yield Row("overhead", {"SimCLR step": title, "Whitening": name}, own)


def time_layers(
    features: Tensor, plain_step: float, seconds: float, show: Callable[[str], None]
) -> Iterator[Row]:
    """A layer's share of the step says what an overhead that is below the noise cannot."""
    layers, gradient = whitening_layers(features.shape[1]), torch.randn_like(features)
    works: dict[tuple[str, str], timing.Work] = {}
    for name, layer in layers.items():
        passes = variants.Passes.of(layer.to(features.device), features, gradient)
        works |= {(name, part): work for part, work in variants.works(name, passes).items()}
    samples = timing.interleave(works, features.device, seconds=seconds, show=show)
    for name in layers:
        figures = timing.passes(samples[name, "forward"], samples[name, "both"])
        figures["Two calls / step"] = Figure(2 * float(figures["Both"]) / plain_step, "%")
        if name == OURS:
            figures["Speed-up"] = timing.ratio(samples[PUBLISHED, "both"], samples[OURS, "both"])
        yield Row(
            "layer_alone", {"Layer alone": "{} × {}".format(*features.shape), "Whitening": name}, figures
        )


def parser() -> argparse.ArgumentParser:
    result = cli.parser(__doc__)
    add = result.add_argument
    add("--model", default="resnet18", help="any timm name (default: resnet18, which needs no timm)")
    add("--data", type=Path, metavar="DIR", help="an image folder (default: random images)")
    add("--batch-size", type=cli.at_least(2), metavar="N", help="default: 256")
    add("--image-size", type=cli.at_least(2), default=32, metavar="PX", help="default: 32")
    add("--seconds", type=cli.seconds, help="time spent on training steps (default: 100 on a CPU, else 15)")
    return result


def main(argv: Sequence[str]) -> None:
    args = parser().parse_args(argv)
    device, seconds = args.device, cli.seconds_to_measure(args, on_a_cpu=100, elsewhere=15)
    batch_size = args.batch_size or (4 if args.quick else 256)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True

    try:
        encoder = encoders.create(args.model, args.image_size).to(device)
        if args.data:
            batches = views.of_folder(args.data, batch_size, args.image_size).to(device)
        else:
            batches = views.of_noise(batch_size, args.image_size).to(device)
        features = encoders.encode(encoder, batches[0, 0])
    except ValueError as error:
        sys.exit(f"error: {error}")

    run = cli.Run("overhead", argv, args, describe(device))
    title = training.title(args.model, batch_size, args.image_size)
    with on_the_described_path(device):
        show = partial(run.progress, "training steps")
        run.add(time_steps(title, encoder, features.shape[1], batches, seconds, show))
        plain_step = float(run.record.rows[0].figures["Step time"])
        run.add(time_layers(features, plain_step, seconds / 10, partial(run.progress, "layer alone")))
    run.conclude()


if __name__ == "__main__":
    main(sys.argv[1:])
