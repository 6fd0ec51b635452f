"""How IterNorm's whiteness, evaluation output and rounding error depend on T."""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import whiten

from .rows import Figure, Row

SAMPLES, FEATURES, TRAINING_BATCHES = 256, 512, 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--T", type=int, nargs="+", default=[3, 5, 8, 10, 12, 15, 20])


def measure(args: argparse.Namespace) -> Iterator[Row]:
    shape = (16, 32) if args.quick else (SAMPLES, FEATURES)
    batches = [_relu_features(shape, seed).to(args.device) for seed in range(1, TRAINING_BATCHES + 2)]
    x = batches.pop(0)
    for T in args.T:
        layer = whiten.IterNorm(x.shape[1], T=T, device=args.device)
        with torch.no_grad():
            for batch in batches:
                y = layer(batch)
            figures = {
                "Whiteness": Figure(float(whiten.metrics.whiteness(y)), ".2f"),
                "Std in training": Figure(float(y.std()), ".2f"),
                "Std in evaluation": Figure(float(layer.eval()(x).std()), ".2f"),
            }
        for suffix, data in (("", x), (", rank 1", x[:, :1] * x[:1])):
            for name, error in zip(("y", "dx"), _errors(data, T), strict=True):
                figures[f"Error of {name}{suffix}"] = Figure(error, "error")
        yield Row("iterations", {"T": str(T)}, figures)


def _relu_features(shape: tuple[int, int], seed: int) -> Tensor:
    """Rank-16 features through a ReLU. Every seed draws from the same distribution."""
    mixing = torch.randn(16, shape[1], generator=torch.Generator().manual_seed(0))
    sources = torch.randn(shape[0], 16, generator=torch.Generator().manual_seed(seed))
    return (sources @ mixing / 4 + 0.3).relu()


def _errors(x: Tensor, T: int) -> list[float]:
    dy = torch.randn(x.shape, generator=torch.Generator().manual_seed(1))

    def output_and_gradient(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        y = layer(x)
        return y.detach().cpu(), torch.autograd.grad(y, x, dy.to(x))[0].cpu()

    exact = output_and_gradient(whiten.IterNorm(x.shape[1], T=T, fused=False).double(), x.cpu().double())
    found = output_and_gradient(whiten.IterNorm(x.shape[1], T=T, device=x.device), x)
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, exact, strict=True)]
