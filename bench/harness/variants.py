"""The layers that are compared, and the ways of running them. A variant is named `layer` or `layer:mode`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import whiten

from .cases import Case
from .internals import PublishedIterNorm, PublishedSWBN
from .timing import GraphReplay, Work

OURS: dict[str, Callable[..., nn.Module]] = {
    "iternorm": whiten.IterNorm,
    "swbn": whiten.SWBN,
    "zca": whiten.ZCANorm,
    "zca-ns": partial(whiten.ZCANorm, solver="newton_schulz"),
    "cholesky": whiten.CholeskyNorm,
}
PUBLISHED = {"iternorm": "published-iternorm", "swbn": "published-swbn"}

_LAUNCHES = ("overlap", "replay")  # words of WHITEN_LAUNCH
_MODES = {
    "batchnorm": ("graph",),
    "iternorm": ("graph", *_LAUNCHES, "overlap-replay", "overlap-graph", "contiguous"),
    "published-iternorm": ("compiled", "graph", "compiled-graph"),
    "swbn": ("graph", "contiguous"),
    "published-swbn": ("compiled", "graph", "compiled-graph"),
    "zca": (),
    "zca-ns": ("graph",),
    "cholesky": (),
}
ALL = [name for layer, modes in _MODES.items() for name in (layer, *(f"{layer}:{mode}" for mode in modes))]
_ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}


def needs_cuda(name: str) -> bool:
    return any(word in name for word in ("graph", *_LAUNCHES))


def defaults(case: Case, device: torch.device, *, compiled: bool) -> list[str]:
    on_gpu, is_plain = device.type == "cuda", case.activation is None
    kept = {
        "compiled": compiled,
        "published": is_plain,
        "contiguous": case.layout == "channels-last" and not on_gpu,
        "swbn": len(case.shape) > 2,  # SWBN replaces BatchNorm on activations, not on pooled features.
        # Wider groups take seconds for each call, and MPS lacks the float64 that `eigh` needs.
        "zca": is_plain and case.features // case.groups <= 512 and device.type != "mps",
        "cholesky": False,
    }
    names = [name for name in ALL if all(keep for word, keep in kept.items() if word in name)]
    return [name for name in names if on_gpu or not needs_cuda(name)]


def on_kernels(case: Case) -> list[str]:
    """The layers whose kernels the benchmarks run on a case."""
    return [layer for layer in PUBLISHED if layer in defaults(case, torch.device("cuda"), compiled=False)]


@dataclasses.dataclass
class Passes:
    """A layer in training mode with its input, and the gradient that its output receives."""

    layer: Callable[[Tensor], Tensor]
    leaves: list[Tensor]  # The input, then the parameters.
    gradient: Tensor

    @classmethod
    def of(cls, layer: Callable[[Tensor], Tensor], x: Tensor, gradient: Tensor) -> Passes:
        parameters = layer.parameters() if isinstance(layer, nn.Module) else ()
        return cls(layer, [x.detach().requires_grad_(), *parameters], gradient)

    def forward(self) -> Tensor:
        return self.layer(self.leaves[0])

    def both(self) -> tuple[Tensor, Tensor]:
        """The output, and the gradient of the input."""
        y = self.forward()
        return y, torch.autograd.grad(y, self.leaves, self.gradient)[0]


def build(name: str, case: Case, x: Tensor, gradient: Tensor) -> Passes:
    layer, _, mode = name.partition(":")
    if mode == "contiguous":
        x, gradient = x.contiguous(), gradient.contiguous()
    if layer not in OURS and case.layout == "tokens":
        x, gradient = x.flatten(0, -2), gradient.flatten(0, -2)
    passes = Passes.of(module(layer, case, x.ndim).to(x.device), x, gradient)
    if "compiled" in mode:
        passes.layer = torch.compile(passes.layer, fullgraph=True, dynamic=False)
    return passes


def setting(name: str) -> AbstractContextManager[Any]:
    """What a variant has to run under."""
    ways = ",".join(word for word in _LAUNCHES if word in name)
    return mock.patch.dict(os.environ, {"WHITEN_LAUNCH": ways} if ways else {})


def works(name: str, passes: Passes) -> dict[str, Work]:
    """What there is to time of a variant, warmed up."""
    if "graph" in name:
        return {"forward": GraphReplay(passes.forward), "both": GraphReplay(passes.both)}
    passes.both()
    return {"forward": passes.forward, "both": passes.both}


def module(layer: str, case: Case, rank: int) -> nn.Module:
    if layer in OURS:
        fused = {"activation": case.activation} if case.activation else {}
        return OURS[layer](case.features, case.groups, channel_axis=case.channel_axis, **fused)
    norm: nn.Module
    if layer == "batchnorm":
        norm = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(rank, nn.BatchNorm1d)(case.features)
    else:
        norm = (PublishedSWBN if layer == "published-swbn" else PublishedIterNorm)(case.features, case.groups)
    if case.activation is None:
        return norm
    # In place is the faster way, except where autograd then has to copy: for a view, and for SiLU's input.
    in_place = layer == "batchnorm" and case.activation == "relu"
    return nn.Sequential(norm, _ACTIVATIONS[case.activation](inplace=in_place))
