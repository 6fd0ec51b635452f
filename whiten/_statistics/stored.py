"""Reading a layer's part of a state dict: ours, or that of the published IterNorm."""

from collections.abc import Mapping

import torch
from torch import Tensor

# 2 added the count of a cumulative average. 3 has it always, and the running covariance.
NEWEST_FORMAT = 3


def stored_width(stored: Mapping[str, Tensor]) -> int | None:
    for name in ("bias", "running_mean"):
        if name in stored:
            return stored[name].numel()
    for name in ("whitening", "weight"):
        if name in stored:
            return stored[name].shape[:2].numel()
    return None


def other_groups(stored: Mapping[str, Tensor], num_features: int, num_groups: int) -> str | None:
    """What to say if the stored matrices split as many features into other groups."""
    for name in ("running_wm", "whitening", "weight"):
        if name in stored and len(shape := stored[name].shape) == 3:
            groups, size, columns = shape
            if size == columns and groups * size == num_features and groups != num_groups:
                return (
                    f"{name} was saved with num_groups={groups} (num_channels={size}), but the layer has "
                    f"num_groups={num_groups}. Build it with num_groups={groups}"
                )
    return None


def as_parameter(tensor: Tensor, dense: bool) -> Tensor:
    """The published layers store their scale and shift as (1, C) or (1, C, 1, 1)."""
    published = not dense and tensor.dim() > 1 and tensor.shape[:2] == (1, tensor.numel())
    return tensor.reshape(-1) if published else tensor


def as_statistic(tensor: Tensor, integer: bool) -> Tensor:
    """`assign=True` would keep the stored dtype and strides."""
    return tensor.to(torch.long if integer else torch.promote_types(tensor.dtype, torch.float32)).contiguous()


def prior_batches(mean: Tensor, count: Tensor | None, groups: int, least: int) -> Tensor:
    """Statistics that have moved uncounted stand for `least` batches, or the next might wipe them."""
    count = mean.new_zeros(groups, dtype=torch.long) if count is None else count
    return torch.where((count == 0) & mean.any(), least, count)
