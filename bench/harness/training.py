"""Training steps, timed side by side, and the memory that each takes."""

import itertools
import sys
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from . import profiling, timing
from .rows import Figure
from .timing import Key


class Step:
    """Each call trains on the next of the `batches`, whose loss is `objective(model, batch)`."""

    def __init__(
        self,
        model: nn.Module,
        optimiser: torch.optim.Optimizer,
        batches: Tensor,
        objective: Callable[[nn.Module, Tensor], Tensor],
    ) -> None:
        self.model, self.optimiser, self._objective = model, optimiser, objective
        self.loss = batches.new_zeros(())
        self._batch_bytes = batches[0].nbytes
        self._batches = itertools.cycle(batches)

    def __call__(self) -> None:
        loss = self._objective(self.model, next(self._batches))
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.loss.copy_(loss.detach())

    def peak_bytes(self, device: torch.device) -> int | None:
        """As if this model were alone in the process: its state, a batch, and the most that a step adds."""
        added = profiling.peak_bytes(self, device)
        moments = (tensor for state in self.optimiser.state.values() for tensor in state.values())
        held = profiling.storage_bytes([*self.model.parameters(), *self.model.buffers(), *moments])
        return None if added is None else held + self._batch_bytes + added


def compare(
    steps: Mapping[Key, Step],
    device: torch.device,
    seconds: float,
    show: Callable[[str], None],
    undecided: Callable[[dict[Key, list[float]]], list[Key]] | None = None,
) -> tuple[dict[Key, list[float]], dict[Key, dict[str, Figure]]]:
    """For each step, its seconds in each round, and its figures."""
    show("warming up")
    peaks = {}
    for key, step in steps.items():
        step()
        peaks[key] = step.peak_bytes(device)
    samples = timing.interleave(
        steps, device, seconds=seconds, whole_steps=True, undecided=undecided, show=show
    )
    figures = {}
    for key, times in samples.items():
        if not steps[key].loss.isfinite():
            sys.exit(f"error: training diverged: {key}")
        figures[key] = {"Step time": timing.median(times), "Rounds": Figure(len(times), "count")}
        if (peak := peaks[key]) is not None:
            figures[key]["Peak memory"] = Figure(peak, "B")
    return samples, figures


def title(model: str, batch_size: int, image_size: int) -> str:
    return f"{model}, batch {batch_size} at {image_size} px"
