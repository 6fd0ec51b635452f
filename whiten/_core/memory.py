"""Allocating a layer's tensors, and refusing groups whose matrices cannot be held."""

import math
import os

import torch
from torch import Tensor


def allocate(like: Tensor, shape: tuple[int, ...], size: int) -> Tensor:
    """An uninitialised tensor with the dtype and device of `like`, for a layer with groups of `size`."""
    needed = math.prod(shape) * like.dtype.itemsize
    check_fits(needed, like.device, size)
    try:
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    except RuntimeError as error:
        if like.device.type != "cpu" and not isinstance(error, torch.OutOfMemoryError):
            raise
        raise _too_wide(needed, like.device, size) from error


def check_fits(needed: int, device: torch.device, size: int) -> None:
    """Asks before allocating: the system may grant more than it has, then kill the process that fills it."""
    overcommits = device.type == "cpu" and os.name == "posix"
    if overcommits and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise _too_wide(needed, device, size)


def _too_wide(needed: int, device: torch.device, size: int) -> Exception:
    return torch.OutOfMemoryError(
        f"groups of {size} channels need {needed / 1e9:,.1f} GB for their matrices, more than {device} can "
        "give; choose smaller groups with num_groups or num_channels"
    )
