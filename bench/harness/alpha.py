"""How `alpha` sets the time that SWBN takes to whiten, and how close it gets."""

import argparse
import itertools
import statistics
from collections.abc import Iterator

import torch

import whiten

from . import cli
from .rows import Figure, Row

SAMPLES, CHANNELS = 256, 64
HORIZONS = (0, 0.1, 1, 3, 10, 30)  # alpha times the number of steps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--alphas", type=float, nargs="+", help="default: 0.001 0.01 0.1")
    parser.add_argument("--seeds", type=cli.at_least(1), default=3, help="how many (default: 3)")


def measure(args: argparse.Namespace) -> Iterator[Row]:
    alphas = args.alphas or ([0.1] if args.quick else [1e-3, 1e-2, 1e-1])
    for criterion, alpha in itertools.product(("kl", "fro"), alphas):
        runs = [list(_distances(criterion, alpha, seed, args.device)) for seed in range(args.seeds)]
        columns = dict(zip(HORIZONS, zip(*runs, strict=True), strict=True))
        figures = {
            f"{horizon:g}" if horizon else "alpha × steps = 0": Figure(statistics.mean(column), ".2f")
            for horizon, column in columns.items()
        }
        spread = max(max(column) - min(column) for column in columns.values())
        figures[f"Range of {args.seeds} seeds"] = Figure(spread, ".2f")
        yield Row("alpha", {"Rule": criterion, "alpha": f"{alpha:g}"}, figures)


@torch.no_grad()
def _distances(criterion: str, alpha: float, seed: int, device: torch.device) -> Iterator[float]:
    """At each horizon, the root mean square of λ − 1 over the eigenvalues of the output's true covariance."""
    generator = torch.Generator().manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(CHANNELS, CHANNELS, generator=generator)).Q
    mixing = basis / torch.arange(1, CHANNELS + 1)[:, None].sqrt()  # the k-th variance is 1/k
    correlation = torch.corrcoef(torch.cat([mixing, -mixing]).T)
    layer = whiten.SWBN(CHANNELS, criterion=criterion, alpha=alpha, device=device)
    for before, horizon in itertools.pairwise((0, *HORIZONS)):
        for _ in range(round(horizon / alpha) - round(before / alpha)):
            layer((torch.randn(SAMPLES, CHANNELS, generator=generator) @ mixing).to(device))
        matrix = layer.whitening[0].cpu()
        yield float((matrix @ correlation @ matrix.T - torch.eye(CHANNELS)).norm()) / CHANNELS**0.5
