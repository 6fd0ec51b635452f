"""The mean and covariance of a data set, merged from those of its batches and ranks in float64."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import direct


@dataclass(frozen=True)
class Population:
    """The moments of some samples, per group of channels. `a + b` is those of both sets together."""

    count: int
    mean: Tensor  # (G, c)
    cov: Tensor  # (G, c, c), biased

    @classmethod
    def empty(cls, groups: int, size: int, device: torch.device) -> "Population":
        mean = torch.zeros(groups, size, dtype=torch.float64, device=_with_float64(device))
        return cls(0, mean, mean.new_zeros(groups, size, size))

    @classmethod
    def of(
        cls, x: Tensor, axis: int, groups: int, mask: Tensor | None = None, dtype: torch.dtype = torch.float32
    ) -> "Population":
        """Every axis but `axis` counts as samples. `mask` has x's shape without it, and picks among them.

        `dtype` is the least precision of the moments. Exact whitening of a singular covariance needs float64.
        """
        x, axis = x.detach(), axis % x.dim()
        if mask is not None:
            x, axis = x.movedim(axis, -1)[mask], 1
        count = x.numel() // x.shape[axis]
        if count == 0:
            return cls.empty(groups, x.shape[axis] // groups, x.device)
        return cls(count, *direct.moments(x.double() if dtype == torch.float64 else x, axis, groups))

    def __add__(self, other: "Population") -> "Population":
        if other.count == 0:
            return self
        count = self.count + other.count
        share = other.count / count
        between = (other.mean - self.mean).unsqueeze(2) * (share * (1 - share)) ** 0.5
        cov = self.cov.lerp(other.cov, share).addcmul_(between, between.mT)
        return Population(count, self.mean.lerp(other.mean, share), cov)

    def over_ranks(self, process_group: Any = None) -> "Population":
        """The union of every rank's samples. A collective, which ranks without samples join too."""
        sums = self.count * torch.cat([self.mean.new_ones(1), self.mean.flatten()])
        dist.all_reduce(sums, group=process_group)
        count = int(sums[0])
        if count == 0:
            return self
        mean = sums[1:].view_as(self.mean) / count
        # Σ (x − mean)(x − mean)ᵀ. About a common mean these add up, where raw moments would cancel.
        offset = (self.mean - mean).unsqueeze(2)
        scatter = (self.count * (self.cov + offset * offset.mT)).contiguous()
        dist.all_reduce(scatter, group=process_group)
        return Population(count, mean, scatter / count)

    def is_finite(self) -> bool:
        return bool(self.mean.isfinite().all() & self.cov.isfinite().all())


def _with_float64(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device
