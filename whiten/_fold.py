"""The modules that `fold` leaves in a model. Stored models name them by this path.

They are written for `torch.fx`, TorchScript and the quantisation tools as much as for Python.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ._core.compat import traced_assert

ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "silu": nn.SiLU}


def transparent_identity() -> nn.Identity:
    """An `nn.Identity` that leaves no node in a trace, where it would keep a convolution from its ReLU."""
    identity = nn.Identity()
    identity.__module__ = __name__  # torch.fx records a module as a node if this is under `torch.nn`
    return identity


class ChannelLinear(nn.Module):
    """A fixed, grouped linear map along one axis, and its activation: a layer that could not be merged."""

    __constants__ = ("activation",)
    activation = ""  # of a module that was stored without one

    matrix: Tensor  # (C, c), laid out as the weight of a grouped convolution
    offset: Tensor  # (C,)

    def __init__(self, matrix: Tensor, offset: Tensor, channel_axis: int, activation: str = "") -> None:
        super().__init__()
        self.activation = activation
        self.channel_axis = channel_axis
        self.num_groups = matrix.shape[0] // matrix.shape[1]
        self.register_buffer("matrix", matrix)
        self.register_buffer("offset", offset)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        y = channel_linear(x, self.matrix, self.offset, self.num_groups, self.channel_axis, mask)
        if self.activation == "relu":
            return F.relu(y)
        return F.silu(y) if self.activation == "silu" else y

    def extra_repr(self) -> str:
        shown = f"{len(self.offset)}, num_groups={self.num_groups}, channel_axis={self.channel_axis}"
        return f"{shown}, activation={self.activation!r}" if self.activation else shown

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:  # type: ignore[override]
        for name in self._buffers:
            if f"{prefix}norm.{name}" in state_dict:  # saved where timm's activation was not fused
                state_dict[prefix + name] = state_dict.pop(f"{prefix}norm.{name}")
        stored, width = state_dict.get(f"{prefix}matrix"), len(self.offset)
        if type(self) is ChannelLinear and isinstance(stored, Tensor) and stored.shape == (width, width):
            self._join_groups()  # the releases' `convert` made one group by default
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _join_groups(self) -> None:
        if self.num_groups > 1:
            self.matrix, self.num_groups = torch.block_diag(*self.matrix.chunk(self.num_groups)), 1


class ChannelProjection(ChannelLinear):
    """The same onto fewer channels: a `Whitener` with `n_components`. Its matrix is (k, C)."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        dtype = torch.promote_types(x.dtype, self.matrix.dtype)
        rows = x.transpose(self.channel_axis, -1).to(dtype)
        y = F.linear(rows, self.matrix.to(dtype), self.offset.to(dtype))
        return y.transpose(self.channel_axis, -1).to(x.dtype).contiguous()

    def extra_repr(self) -> str:
        return f"{self.matrix.shape[1]}, {len(self.offset)}, channel_axis={self.channel_axis}"


@fx.wrap  # one node of a trace, which cannot follow the branches on the input's rank
def channel_linear(
    x: Tensor, matrix: Tensor, offset: Tensor, groups: int, axis: int, mask: Tensor | None
) -> Tensor:
    dtype = torch.promote_types(x.dtype, matrix.dtype)
    axis = axis + x.dim() if axis < 0 else axis
    y = _multiply(x.to(dtype), matrix.to(dtype), offset.to(dtype), groups, axis)
    if mask is not None:
        y = torch.where(mask.unsqueeze(axis), y, 0.0)
    # Like the layer, keep the input's dtype and memory format: the next line may be a `view`.
    if y.stride() == x.stride():
        return y.to(x.dtype)
    if torch.jit.is_tracing():  # the TorchScript exporter has no `copy_` in ONNX
        return torch.zeros_like(x).add_(y)
    return torch.empty_like(x).copy_(y)


def _multiply(x: Tensor, matrix: Tensor, offset: Tensor, groups: int, axis: int) -> Tensor:
    last = x.dim() - 1
    if axis == 1 and last == 2:
        return F.conv1d(x, matrix[:, :, None], offset, groups=groups)
    if axis == 1 and last == 3:
        return F.conv2d(x, matrix[:, :, None, None], offset, groups=groups)
    if axis == 1 and last == 4:
        return F.conv3d(x, matrix[:, :, None, None, None], offset, groups=groups)
    rows = x.transpose(axis, last)
    if groups == 1:
        return F.linear(rows, matrix, offset).transpose(axis, last)
    y = F.conv1d(rows.flatten(0, -2).unsqueeze(2), matrix[:, :, None], offset, groups=groups)
    return y.reshape(rows.shape).transpose(axis, last)


class MergedLinear(nn.Linear):
    """A linear layer merged with the whitening of a fixed axis, which is its own axis at one input rank only.

    `nn.Linear` works on the last axis and takes any rank, and no trace tells which it will get. On (N, C),
    `channel_axis=1` is that axis. On (N, C, C) it is not, and the two operations run one after the other.

    Quantisation swaps modules by their exact type, so `weight` and `bias` belong to a plain `nn.Linear`,
    `merged`. In format 1 they were this module's own, and in a pickle of that format they still are.
    """

    _version = 2

    def __init__(self, merged: nn.Linear, source: nn.Linear, layer: ChannelLinear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = merged.in_features, merged.out_features
        self.rank = layer.channel_axis + 1
        self.merged = merged
        self.other_ranks = nn.Sequential(source, layer)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):  # a proxy of torch.fx, whose rank is not known yet
            message = f"a linear layer that was folded and then traced takes input of rank {self.rank} only"
            traced_assert(input.dim() == self.rank, message)
        elif input.dim() != self.rank:
            return self.other_ranks(input)
        if hasattr(self, "merged"):
            return self.merged(input)
        else:  # TorchScript compiles only the branch that applies
            return F.linear(input, self.weight, self.bias)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.merged, name) if self._is_lent(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_lent(name):
            setattr(self.merged, name, value)
        else:
            super().__setattr__(name, value)

    def _is_lent(self, name: str) -> bool:
        return name in ("weight", "bias") and hasattr(self, "merged")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:  # type: ignore[override]
        own, lent = prefix, f"{prefix}merged."
        stored, wanted = (own, lent) if hasattr(self, "merged") else (lent, own)
        for name in ("weight", "bias"):
            if stored + name in state_dict:
                state_dict[wanted + name] = state_dict.pop(stored + name)
        super()._load_from_state_dict(state_dict, prefix, *others)
