from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.problem import Source
from .._solvers.newton_schulz import MAX_T, PLAIN, NewtonSchulz
from .._solvers.schedule import SCALED
from .base import Whitening


class InstanceWhitening(Whitening):
    """Whitens each sample by its own statistics: to IterNorm as InstanceNorm is to BatchNorm.

    The input has rank 3 to 5. Its first axis is the batch, and every other but `channel_axis` counts as
    positions. Training and evaluation are the same. The arguments are those of `IterNorm`, and:

    Args:
        T: the number of steps, 0 to 20, or None for the exact ZCA of `ZCANorm(solver="newton_schulz")`.
    """

    _running_names = ()
    _batch_source = Source.SAMPLE

    def __init__(
        self,
        num_features: int | None = None,
        num_groups: int = 1,
        num_channels: int | None = None,
        *,
        T: int | None = 5,
        eps: float = 1e-5,
        affine: bool | str = True,
        bias: bool = True,
        activation: str | None = None,
        channel_axis: int = 1,
        fused: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            num_features, num_groups, num_channels, eps, 0.0, affine, bias, activation,
            False, channel_axis, fused, False, None, device, dtype,
        )  # fmt: skip
        self.register_buffer("running_mean", None)
        self.T = T
        self._batch_solver(False)

    def _batch_solver(self, learning: bool) -> NewtonSchulz:
        return SCALED if self.T is None else PLAIN[checks.integer("T", self.T, 0, MAX_T)]

    def _buffer_shapes(self, groups: int, size: int) -> dict[str, tuple[int, ...]]:
        return {}

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            raise ValueError("InstanceWhitening takes no mask; pass each sample without its padding")
        return super().forward(x)

    def extra_repr(self) -> str:
        names = "num_groups", "num_channels", "T", "eps", "affine", "channel_axis", "fused"
        shown = [str(self.num_features), *(f"{name}={getattr(self, name)!r}" for name in names)]
        shown += [f"activation={self.activation!r}"] * bool(self.activation)
        return ", ".join(shown + ["bias=False"] * bool(self.affine and self.bias is None))

    def __prepare_scriptable__(self) -> Any:
        raise RuntimeError("TorchScript cannot compile InstanceWhitening; use torch.export or torch.compile")
