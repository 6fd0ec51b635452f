from typing import Any

import torch

from .._core import checks
from .._solvers.cholesky import Cholesky
from .base import Momentum
from .decorrelation import Decorrelation


class CholeskyNorm(Decorrelation):
    """Exact whitening by a Cholesky factor, as in W-MSE (Ermolov et al., 2021).

    Each output channel is what is new in its input channel, given the channels before it, so `running_wm` is
    lower triangular. A batch whose covariance does not factorise gets the least ridge with which it does.
    The arguments are those of `IterNorm`, without `T` and `dim`, and:

    Args:
        shrinkage: s from 0 to 1, which replaces the covariance Σ by (1 − s) Σ + s I.
    """

    _shown = ("shrinkage",)
    _working_bytes = 4

    def __init__(
        self,
        num_features: int | None = None,
        num_groups: int = 1,
        num_channels: int | None = None,
        eps: float = 1e-5,
        momentum: Momentum = "auto",
        affine: bool | str = True,
        *,
        shrinkage: float = 0.0,
        bias: bool = True,
        activation: str | None = None,
        track_running_stats: bool = True,
        channel_axis: int = 1,
        fused: bool = True,
        sync: bool = False,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            num_features, num_groups, num_channels, eps, momentum, affine, bias, activation,
            track_running_stats, channel_axis, fused, sync, process_group, device, dtype,
        )  # fmt: skip
        self.shrinkage = checks.share("shrinkage", shrinkage)

    def _solver(self) -> Cholesky:
        # A trained model has channels that have faded away, and that would come to steer their neighbours.
        return Cholesky(checks.share("shrinkage", self.shrinkage), tapered=self._is_coloured())
