"""Reading the data that a `Whitener` is given: tensors, arrays, or batches of them, on one rank or on all."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._core import checks, masks, memory
from .._statistics.population import Population

# Elements of one piece: float32 sums stay short, and a file or an integer array is converted bit by bit.
_PIECE = 1 << 23
_MATRICES = 6  # of float64 (C, C), alive at once in a merge or a solve


def is_array(x: Any) -> bool:
    return hasattr(x, "__array__")


def as_tensor(x: Any) -> Tensor:
    """x as a floating-point tensor, which shares its memory if it can. Integers keep their values."""
    if not isinstance(x, Tensor):
        if not is_array(x):
            raise TypeError(f"input must be a tensor or an array, got {type(x).__name__}")
        x = np.asarray(x)
        if x.dtype.kind not in "fiub":
            raise TypeError(f"input must hold real numbers, got an array of dtype {x.dtype}")
        x = _from_numpy(x)
    if x.is_floating_point() or x.is_complex():
        checks.floating("input", x)
        return x
    return x.to(torch.float32 if x.element_size() <= 2 else torch.float64)


def _from_numpy(x: np.ndarray) -> Tensor:
    shareable = (
        x.flags.writeable and x.dtype.isnative and all(s >= 0 and s % x.itemsize == 0 for s in x.strides)
    )
    return torch.from_numpy(x if shareable else x.astype(x.dtype.newbyteorder("=")))


def batches_of(data: Any) -> Iterator[Any]:
    """One array is one batch. Of a loader's (input, target) pairs, only the inputs count."""
    if is_array(data):
        yield data
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping):
        for batch in data:
            yield batch[0] if isinstance(batch, tuple | list) and batch and is_array(batch[0]) else batch
    else:
        raise TypeError(f"fit takes a tensor, an array or an iterable of batches, got {type(data).__name__}")


@dataclasses.dataclass
class Reader:
    """Adds up the moments of batches. The first one sets whichever of `width` and `device` is None."""

    channel_axis: int
    width: int | None
    device: torch.device | None
    population: Population | None = None
    resolution: float = 0.0  # the machine epsilon of the coarsest samples

    def read(self, batches: Iterable[Any], mask: Any = None) -> None:
        for number, batch in enumerate(batches):
            for x, axis, part in self._pieces(batch, mask):
                total = self._total(x.shape[axis], x.device)
                piece = Population.of(x, axis, 1, part)
                # No entry of a covariance is larger than the diagonal's, which spares a pass over it.
                if not (piece.mean + piece.cov.diagonal(dim1=1, dim2=2)).isfinite().all():
                    raise ValueError(f"batch {number} holds NaN, infinity, or values whose squares overflow")
                if piece.count:
                    self.population = total + moved(piece, total.mean.device)
                    self.resolution = max(self.resolution, torch.finfo(x.dtype).eps)

    def read_on_all_ranks(self, batches: Iterable[Any], mask: Any, process_group: Any) -> None:
        """A collective. A fault on one rank is an error on all, so that none is left waiting."""
        reports: list[Any] = [None] * dist.get_world_size(process_group)
        try:
            self.read(batches, mask)
        except Exception as error:
            dist.all_gather_object(reports, (repr(error), None, 0.0), process_group)
            raise
        dist.all_gather_object(reports, ("", self.width, self.resolution), process_group)
        faults, widths, resolutions = zip(*reports, strict=True)
        for rank, fault in enumerate(faults):
            if fault:
                raise RuntimeError(f"fitting failed on rank {rank}: {fault}")
        if len(known := set(widths) - {None}) > 1:
            raise ValueError(f"the ranks' inputs have different numbers of channels: {widths}")
        if known:
            only_gpu = dist.get_backend(process_group) == "nccl"
            wire = torch.device("cuda") if only_gpu else None
            local = self._total(known.pop(), wire or torch.device("cpu"))
            merged = moved(local, wire or local.mean.device).over_ranks(process_group)
            self.population, self.resolution = moved(merged, local.mean.device), max(resolutions)

    def _total(self, width: int, device: torch.device) -> Population:
        if self.population is None:
            self.width, self.device = checks.integer("the channel count", width, 1), self.device or device
            memory.check_fits(_MATRICES * 8 * width**2, self.device, width)
            self.population = Population.empty(1, width, self.device)
        return self.population

    def _pieces(self, batch: Any, mask: Any) -> Iterator[tuple[Tensor, int, Tensor | None]]:
        """Runs of the batch's samples, each with its channel axis and its part of the mask."""
        if not is_array(batch):
            raise TypeError(f"a batch must be a tensor or an array, got {type(batch).__name__}")
        whole: Any = batch if isinstance(batch, Tensor) else np.asarray(batch)
        like = whole if isinstance(whole, Tensor) else torch.empty(()).expand(whole.shape)
        like = (
            like if like.is_floating_point() else like.new_empty((), dtype=torch.float32).expand(like.shape)
        )
        axis = checks.input_axis(like, self.channel_axis)
        check_width(like, axis, self.channel_axis, self.width)
        if mask is not None:
            mask = torch.tensor(mask, device=like.device) if isinstance(mask, np.ndarray) else mask
            masks.check(mask, like, axis)
        outer = 1 if axis == 0 else 0  # the first axis of samples, and the mask's first
        length = like.shape[outer]
        step = max(_PIECE * length // max(like.numel(), 1), 1)
        for start in range(0, max(length, 1), step):
            run = slice(start, start + step)
            yield as_tensor(whole[:, run] if outer else whole[run]), axis, None if mask is None else mask[run]


def check_width(x: Tensor, axis: int, channel_axis: int, width: int | None) -> None:
    if width is not None and x.shape[axis] != width:
        raise ValueError(
            f"input has {x.shape[axis]} channels on channel_axis={channel_axis} (shape {tuple(x.shape)}), "
            f"but the Whitener takes {width}"
        )


def moved(population: Population, device: torch.device) -> Population:
    return Population(population.count, population.mean.to(device), population.cov.to(device))
