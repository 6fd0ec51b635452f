from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._solvers.base import Solver
from .._solvers.eigh import Eigh
from .._solvers.schedule import SCALED
from .base import Momentum
from .decorrelation import Decorrelation

_SOLVERS = {"eigh": Eigh(), "newton_schulz": SCALED}


class ZCANorm(Decorrelation):
    """Exact ZCA whitening: Decorrelated BatchNorm (Huang et al., 2018).

    The arguments are those of `IterNorm`, without `T` and `dim`, and:

    Args:
        solver: "eigh" works in float64 with PyTorch's own operators. It waits for the device, so training
            cannot be captured in a CUDA graph, and it has no second-order gradient. "newton_schulz" takes 11
            scaled steps on IterNorm's kernels, and has none of these limits. It is exact along every
            direction that holds a millionth of the total variance, and whitens smaller ones in part.
    """

    _shown = ("solver",)

    solver = "eigh"  # of a layer that was stored without one

    def __init__(
        self,
        num_features: int | None = None,
        num_groups: int = 1,
        num_channels: int | None = None,
        eps: float = 1e-5,
        momentum: Momentum = "auto",
        affine: bool | str = True,
        *,
        solver: str = "eigh",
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
        self.solver = solver  # first, since it decides how much memory a group needs
        self._solver()
        super().__init__(
            num_features, num_groups, num_channels, eps, momentum, affine, bias, activation,
            track_running_stats, channel_axis, fused, sync, process_group, device, dtype,
        )  # fmt: skip

    def _solver(self) -> Solver:
        if not isinstance(self.solver, str) or self.solver not in _SOLVERS:
            raise ValueError(f'solver must be "eigh" or "newton_schulz", got {self.solver!r}')
        return _SOLVERS[self.solver]

    @property
    def _working_bytes(self) -> int:  # type: ignore[override]
        return 0 if self._solver().has_sample_side else 8

    def _least_dtype(self, name: str, device: torch.device) -> torch.dtype:
        """A float32 covariance would hold only rounding along the smallest directions that eigh whitens."""
        return self._solver().dtype if name == "running_cov" and device.type != "mps" else torch.float32

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        cov = self._buffers["running_cov"]
        if cov is not None and fn(cov.new_empty(0, dtype=torch.float32)).is_mps:  # which has no float64
            self._buffers["running_cov"] = cov.float()
        return super()._apply(fn, recurse)
