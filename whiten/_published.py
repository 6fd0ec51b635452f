"""The published algorithms in plain PyTorch: the baselines of the benchmarks and examples.

Each follows its paper's formulas and wastes nothing else: activations are multiplied in the layout they come
in, the affine step rides on the whitening product, and nothing is multiplied by the identity. They check no
input and are not for training real models: IterNorm's recurrence diverges in float32 from about T=10 on.

Shapes: a batch is held as `samples`, (B, G, S, c), which is B blocks of S samples for each of G groups of c
features. B > 1 means one block per image, with the samples adjacent in memory. Matrices are (G, c, c).
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class PublishedIterNorm(nn.Module):
    """IterNorm (Huang et al., 2019) by its defining recurrence, on the feature side, under autograd."""

    running_mean: Tensor
    running_wm: Tensor
    identity: Tensor

    def __init__(
        self,
        num_features: int,
        num_groups: int = 1,
        T: int = 5,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        identity = _identity(num_features, num_groups)
        self.num_features = num_features
        self.num_groups = num_groups
        self.T = T
        self.eps = eps
        self.momentum = momentum
        self.track_running_stats = track_running_stats
        self.weight = nn.Parameter(torch.ones(num_features)) if affine else None
        self.bias = nn.Parameter(torch.zeros(num_features)) if affine else None
        self.register_buffer("running_mean", torch.zeros(num_groups, num_features // num_groups, 1))
        self.register_buffer("running_wm", identity.repeat(num_groups, 1, 1))
        self.register_buffer("identity", identity, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            samples = _as_samples(x.to(self.running_wm.dtype), self.num_groups)
            if self.training or not self.track_running_stats:
                mean = samples.mean((0, 2), keepdim=True)
                centred = samples - mean
                whitening = self._whitening_matrix(centred)
                if self.training and self.track_running_stats:
                    self.running_mean.lerp_(mean.detach()[0].mT, self.momentum)
                    self.running_wm.lerp_(whitening.detach(), self.momentum)
            else:
                centred, whitening = samples - self.running_mean.mT, self.running_wm
            return _like(x, _whiten(centred, whitening, self.weight, self.bias))

    def _whitening_matrix(self, centred: Tensor) -> Tensor:
        m = centred.shape[0] * centred.shape[2]
        sigma = torch.add(self.eps * self.identity, _Gram.apply(centred), alpha=1 / m)
        tau = sigma.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1)
        a = sigma / tau
        p = torch.add(1.5 * self.identity, a, alpha=-0.5) if self.T else self.identity
        for _ in range(self.T - 1):
            p = torch.baddbmm(p, p.bmm(p).bmm(p), a, beta=1.5, alpha=-0.5)
        return p * tau.rsqrt()

    def extra_repr(self) -> str:
        return f"{self.num_features}, num_groups={self.num_groups}, T={self.T}"


class PublishedSWBN(nn.Module):
    """SWBN (Zhang et al., 2021) with the KL rule, standardising with PyTorch's own BatchNorm kernels.

    Those kernels keep the unbiased variance in `running_var`; `whiten.SWBN` keeps the biased one.
    """

    running_mean: Tensor
    running_var: Tensor
    whitening: Tensor

    def __init__(
        self,
        num_features: int,
        num_groups: int = 1,
        alpha: float = 1e-4,  # as in `whiten.SWBN`, so that their outputs can be compared
        eps: float = 1e-8,
        momentum: float = 0.05,
        affine: bool = True,
    ) -> None:
        super().__init__()
        self.num_features = num_features
        self.num_groups = num_groups
        self.alpha = alpha
        self.eps = eps
        self.momentum = momentum
        self.weight = nn.Parameter(torch.ones(num_features)) if affine else None
        self.bias = nn.Parameter(torch.zeros(num_features)) if affine else None
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("whitening", _identity(num_features, num_groups).repeat(num_groups, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            standardised = F.batch_norm(
                x.to(self.whitening.dtype),
                self.running_mean,
                self.running_var,
                training=self.training,
                momentum=self.momentum,
                eps=self.eps,
            )
            samples = _as_samples(standardised, self.num_groups)
            # Backward must not read the buffer, which the next call overwrites.
            whitening = self._advance(samples.detach()) if self.training else self.whitening.clone()
            return _like(x, _whiten(samples, whitening, self.weight, self.bias))

    def _advance(self, samples: Tensor) -> Tensor:
        w = self.whitening
        r = _gram(samples) / (samples.shape[0] * samples.shape[2])
        # W − α (W R Wᵀ − I) W
        w = torch.baddbmm(w, w.bmm(r).bmm(w.mT), w, beta=1 + self.alpha, alpha=-self.alpha)
        w = w.lerp(w.mT, 0.5)
        self.whitening.copy_(w)
        return w

    def extra_repr(self) -> str:
        return f"{self.num_features}, num_groups={self.num_groups}, alpha={self.alpha}"


class _Gram(torch.autograd.Function):
    """XᵀX with one product in backward, as in the authors' hand-written gradient. Autograd would take two."""

    @staticmethod
    def forward(ctx: Any, samples: Tensor) -> Tensor:
        ctx.save_for_backward(samples)
        return _gram(samples)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (samples,) = ctx.saved_tensors
        return _times(samples, grad + grad.mT)


def _identity(num_features: int, num_groups: int) -> Tensor:
    if num_groups < 1 or num_features % num_groups:
        raise ValueError(f"num_groups ({num_groups}) must divide num_features ({num_features})")
    return torch.eye(num_features // num_groups)


def _as_samples(x: Tensor, groups: int) -> Tensor:
    """A view of `x`, unless its feature maps are so small that one product per image would cost more."""
    width = x.shape[1] // groups
    if x.is_contiguous() and x.shape[0] > 1 and math.prod(x.shape[2:]) >= width:
        return x.view(x.shape[0], groups, width, -1).mT
    return x.movedim(1, -1).reshape(1, -1, groups, width).transpose(1, 2)


def _like(x: Tensor, samples: Tensor) -> Tensor:
    """The inverse of `_as_samples`, with the shape, dtype and memory format of `x`."""
    samples = samples.to(x.dtype)
    if samples.shape[0] > 1:
        return samples.mT.reshape(x.shape)
    y = samples.transpose(1, 2).contiguous().view(x.movedim(1, -1).shape).movedim(-1, 1)
    return y.contiguous() if x.is_contiguous() else y


def _gram(samples: Tensor) -> Tensor:
    blocks = samples.mT @ samples
    return blocks.squeeze(0) if samples.shape[0] == 1 else blocks.sum(0)


def _times(samples: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`samples @ matrix + bias`, with the same axis innermost in memory as in `samples`."""
    blocks, groups, _, width = samples.shape
    left, right = samples.flatten(0, 1), matrix.expand(blocks, -1, -1, -1).flatten(0, 1)
    shift = None if bias is None else bias.view(groups, 1, width).expand(blocks, -1, -1, -1).flatten(0, 1)
    if blocks > 1:
        product = (right.mT.bmm(left.mT) if shift is None else shift.mT.baddbmm(right.mT, left.mT)).mT
    else:
        product = left.bmm(right) if shift is None else shift.baddbmm(left, right)
    return product.unflatten(0, (blocks, groups))


def _whiten(samples: Tensor, whitening: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        whitening = whitening * weight.view(samples.shape[1], 1, -1)
    return _times(samples, whitening, bias)
