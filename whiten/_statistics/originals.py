"""Keeping a layer's statistics in float32 when something casts them to half precision."""

from collections.abc import Mapping

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


class Originals:
    """Second references to the memory of a layer's buffers.

    FSDP casts by `buffer.data = buffer.to(dtype)`, of which the layer hears nothing. The old memory lives on
    here, so the cast can be undone without even one rounding. Until then, this holds no memory of its own.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def note(self, buffers: Mapping[str, Tensor | None]) -> None:
        """To be called whenever a buffer gets new memory."""
        for name, buffer in buffers.items():
            if buffer is None:
                self.tensors.pop(name, None)
            elif buffer.dtype not in HALF_DTYPES:
                self.tensors[name] = buffer.detach()

    def widened(self, name: str, buffer: Tensor, dtype: torch.dtype) -> Tensor:
        """`buffer` in `dtype`: the original, if that is what it was rounded from."""
        original = self.tensors.get(name)
        if original is None or original.is_meta or original.shape != buffer.shape:
            return buffer.to(dtype)
        original = original.to(buffer.device, dtype)
        return torch.where((original.to(buffer.dtype) == buffer).all(), original, buffer.to(dtype))
