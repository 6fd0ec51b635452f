"""The inputs that layers are timed on. A case is named like `128x64x32x32,g4,channels-last,relu`."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

GRAMMAR = "SHAPE[,gGROUPS][,channels-last|tokens][,bfloat16|float16][,relu|silu]"
_NAME = re.compile(
    r"(?P<shape>[1-9]\d*(x[1-9]\d*){1,4})(,g(?P<groups>[1-9]\d*))?(,(?P<layout>channels-last|tokens))?"
    r"(,(?P<dtype>bfloat16|float16))?(,(?P<activation>relu|silu))?"
)

LAYOUTS = ("", ",channels-last")
CPU_FEATURES = ["256x512", "1024x512", "256x2048"]
CPU_RELU = [f"128x64x32x32{groups}{layout},relu" for groups in (",g4", "") for layout in LAYOUTS]
CPU = [*CPU_FEATURES, *CPU_RELU, "128x64x32x32", "128x64x32x32,g4,channels-last"]
CPU += ["64x64x32x32,bfloat16", "16x197x768,g12,tokens", "2x16x4x4"]
GPU_FEATURES = ["256x512", "256x2048", "4096x512"]
GPU_ACTIVATIONS = [f"256x64x32x32{layout}{dtype}" for dtype in ("", ",bfloat16") for layout in LAYOUTS]
GPU = [*GPU_FEATURES, *GPU_ACTIVATIONS, "256x64x32x32,g4,channels-last,bfloat16,relu"]
GPU += ["64x256x56x56,g4", "64x256x56x56,g4,channels-last,bfloat16", "64x197x768,g12,tokens,bfloat16"]
# The cases of `functions.py`.
ROOTS = [f"{root},{n}x{n}" for root in ("sqrt", "inv_sqrt") for n in (4, 32, 256, 2048)]
FUNCTIONS = [*ROOTS, "inv_sqrt,64x256x256", "orthogonalize,768x3072", "w-mse,1024x128"]
FUNCTIONS += ["pca-fit,200x3072", "pca-fit,200000x384", "pca-transform,48000x384"]
HEADLINE = {
    "cpu": ["256x512", "256x2048", "128x64x32x32", "128x64x32x32,g4,channels-last", CPU_RELU[1]],
    "cuda": ["256x512", "256x2048", "256x64x32x32", "256x64x32x32,channels-last,bfloat16"],
}
QUICK = ["16x32", "8x16x4x4,g2,channels-last,relu", "8x16x4x4,bfloat16", "4x9x16,g2,tokens"]
QUICK += ["inv_sqrt,2x8x8", "orthogonalize,8x16", "pca-fit,32x8"]


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    groups: int
    layout: str
    dtype: torch.dtype
    activation: str | None

    @classmethod
    def parse(cls, name: str) -> Case:
        parts = _NAME.fullmatch(name)
        if not parts:
            raise ValueError(f"{name!r} is not {GRAMMAR}")
        case = cls(
            name,
            shape=tuple(map(int, parts["shape"].split("x"))),
            groups=int(parts["groups"] or 1),
            layout=parts["layout"] or "contiguous",
            dtype=getattr(torch, parts["dtype"] or "float32"),
            activation=parts["activation"],
        )
        if case.features % case.groups:
            raise ValueError(f"{name}: {case.groups} groups do not divide {case.features} features")
        if case.samples < 2:
            raise ValueError(f"{name}: whitening needs at least 2 samples")
        return case

    @property
    def channel_axis(self) -> int:
        return -1 if self.layout == "tokens" else 1

    @property
    def features(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def samples(self) -> int:
        return math.prod(self.shape) // self.features

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """An input with correlated, ReLU-like features, and a gradient for the output, in one layout."""
        torch.manual_seed(0)
        noise, gradient = torch.randn(2, *self.shape, device=device)
        shared = noise.narrow(self.channel_axis, 0, 1)
        return self._laid_out((noise + shared).relu_()), self._laid_out(gradient)

    def empty(self) -> Tensor:
        """Like those, but uninitialised, which takes no time and no memory."""
        shape = list(self.shape)
        shape.append(shape.pop(self._innermost_axis))
        return torch.empty(shape, dtype=self.dtype).movedim(-1, self._innermost_axis)

    @property
    def _innermost_axis(self) -> int:
        return 1 if self.layout == "channels-last" else -1

    def _laid_out(self, tensor: Tensor) -> Tensor:
        axis = self._innermost_axis
        stored = tensor.movedim(axis, -1).to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return stored.movedim(-1, axis)


def select(patterns: Sequence[str], defaults: Sequence[str]) -> list[str]:
    """Each pattern is a wildcard over the `defaults`, or any name."""
    names: list[str] = []
    for pattern in patterns:
        matches = fnmatch.filter(defaults, pattern) if "*" in pattern else [pattern]
        if not matches:
            raise ValueError(f"{pattern!r} matches none of: {' '.join(defaults)}")
        names += matches
    return list(dict.fromkeys(names))
