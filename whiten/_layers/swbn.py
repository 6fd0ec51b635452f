from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._solvers.base import Solver
from .._solvers.swbn import for_mode
from .._statistics.population import Population
from .base import Momentum, Whitening
from .state import COUNT


class SWBN(Whitening):
    """Stochastic Whitening BatchNorm (Zhang et al., 2021): BatchNorm, then a slowly learnt whitening matrix.

    The matrix starts as the identity, takes one step on each training batch, and is a constant in backward.
    The arguments that are not listed here are those of `IterNorm`.

    Args:
        criterion: the update rule, "kl" or "fro".
        alpha: the step size. It may be changed between steps; as a tensor, also inside a CUDA graph.
        eps: added to each variance.
        max_trace: if given, each group's matrix is scaled down to keep its trace at most this.
    """

    _running_names = ("running_mean", "running_var", COUNT)
    _other_names = ("whitening",)
    _evaluation_names = ("running_mean", "whitening", "running_var")
    _training_names = (*_evaluation_names, "", "", "", COUNT)
    _held_names = ("", "whitening")
    _shown = ("criterion", "alpha", "max_trace")

    running_var: Tensor | None
    whitening: Tensor

    def __init__(
        self,
        num_features: int | None = None,
        num_groups: int = 1,
        num_channels: int | None = None,
        *,
        criterion: str = "kl",
        alpha: float | Tensor = 1e-4,
        eps: float = 1e-8,
        momentum: Momentum = 0.05,
        affine: bool | str = True,
        bias: bool = True,
        activation: str | None = None,
        max_trace: float | None = None,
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
        self.criterion = checks.criterion(criterion)
        self.alpha = checks.alpha(alpha)
        self.max_trace = None if max_trace is None else checks.max_trace(max_trace)

    def _buffer_shapes(self, groups: int, size: int) -> dict[str, tuple[int, ...]]:
        vectors = dict.fromkeys(("running_mean", "running_var"), (groups * size,))
        return vectors | {COUNT: (groups,), "whitening": (groups, size, size)}

    def _batch_solver(self, learning: bool) -> Solver:
        return for_mode(checks.criterion(self.criterion), learning)

    def _step(self, x: Tensor) -> tuple[float | Tensor, float]:
        return checks.swbn_step(x, self.alpha, self.max_trace)

    def _set_statistics(self, mean: Tensor, var: Tensor, batches: int) -> None:
        super()._set_statistics(mean, var, batches)
        self.get_buffer("running_var").copy_(var)

    def _set_population(self, population: Population) -> None:
        super()._set_population(population)
        self.get_buffer("running_var").copy_(population.cov.diagonal(dim1=1, dim2=2).flatten())
