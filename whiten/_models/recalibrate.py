"""Give each layer the statistics of a whole data set, taken with the layers before it already evaluating."""

import contextlib
import functools
import graphlib
import itertools
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core import checks, compat
from .._core.compat import BatchNorm
from .._layers.base import Whitening
from .._layers.decorrelation import Decorrelation
from .._statistics import inherited, ranks
from .._statistics.population import Population
from .feeding import device_of, evaluating, feed, is_sharded, moved
from .surgery import Model, check_model, describe, has_own_forward
from .watching import Watcher, watching

_SECONDS_BETWEEN_REPORTS = 10


def recalibrate(
    model: Model,
    batches: Iterable[Any],
    *,
    forward: Callable[[Any], object] | None = None,
    sync: bool = True,
    process_group: Any = None,
    progress: bool = True,
) -> Model:
    """Set the running statistics of `model` to those of all of `batches` together, layer after layer.

    Evaluating that data then gives what one training-mode batch of all of it would, without dropout and
    without a step of SWBN's matrix. BatchNorm layers are treated too; frozen layers, parameters and modes
    are left alone. It reads `batches` once for each layer, and once more. If it fails or is interrupted,
    the model keeps the statistics that it had.

    Args:
        model: Any module, or one layer. It is changed in place, and returned.
        batches: A loader or list of tensors, (input, target) pairs, or dicts of `forward`'s arguments.
        forward: Called with each batch to run the model, for batches of any other form.
        sync: Whether the data is that of all ranks, each of which must then make this call.
        process_group: The ranks; by default, the world.
        progress: Whether to write a line to stderr every ten seconds.
    """
    check_model(model)
    _check_batches(batches)
    if forward is not None and not callable(forward):
        raise TypeError(f"forward must be a function of one batch, got {forward!r}")
    sync = checks.flag("sync", sync) and dist.is_available() and dist.is_initialized()
    progress = checks.flag("progress", progress) and not (sync and dist.get_rank(process_group))
    layers = {name: module for name, module in model.named_modules() if _keeps_statistics(name, module)}
    if not layers:
        message = "recalibrate left the model as it was: no layer has running statistics that may change"
        warnings.warn(message, stacklevel=2)
        return model

    forward = forward or functools.partial(feed, model)
    passes = _Passes(model, layers, batches, forward, ranks.group_name(sync, process_group), progress)
    with evaluating(model):
        survey = passes.survey()  # it also gives lazy layers their buffers
        with _undone_on_failure(layers):
            counts = {}
            steps = survey.steps()
            for number, (name, calls) in enumerate(steps, 1):
                population = passes.measure(name, calls, f"pass {number} of {len(steps)}, for {name!r}")
                counts[name] = population.count
                if population.count:
                    _adopt(name, layers[name], population)
            _warn_of_idle_layers(layers, counts)
    return model


def _check_batches(batches: object) -> None:
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("batches must hold batches, not be one: pass [batch], or x.split(256)")
    if isinstance(batches, Iterator):
        raise TypeError(
            "batches is an iterator, which can be read only once, and recalibrate reads it for each layer: "
            "pass the loader itself, or list(batches)"
        )
    if not isinstance(batches, Iterable):
        raise TypeError(f"batches must be a loader or a list of batches, got {type(batches).__name__}")


def _keeps_statistics(name: str, module: nn.Module) -> bool:
    if not isinstance(module, Whitening | BatchNorm):
        return False
    if not module.track_running_stats or module.running_mean is None or getattr(module, "_frozen", False):
        return False
    if isinstance(module, Whitening) and has_own_forward(module):
        raise TypeError(
            f"cannot recalibrate {describe(name, module)}: it has a forward of its own, which may change "
            "what it whitens; make it a module that holds a whitening layer, or freeze it"
        )
    return True


@dataclass
class _Survey:
    """Which layers run, and in what order. Control flow can make that differ between batches and ranks."""

    batches: int = 0
    calls: Counter[str] = field(default_factory=Counter)  # the most in one batch
    follows: set[tuple[str, str]] = field(default_factory=set)  # (layer, the one that started before it)

    def include(self, other: "_Survey") -> None:
        self.batches += other.batches
        self.calls |= other.calls
        self.follows |= other.follows

    def steps(self) -> list[tuple[str, int]]:
        """For each pass, its layer and how many of that layer's calls in a batch it measures.

        A later call of a shared layer may read what an earlier one wrote. So first calls alone replace the
        old statistics, and a second sweep pools all calls, starting at the first shared layer.
        """
        sorter = graphlib.TopologicalSorter({name: () for name in self.calls})
        for name, earlier in sorted(self.follows):
            sorter.add(name, earlier)
        try:
            order = list(sorter.static_order())
        except graphlib.CycleError:  # no order suits every batch, so that of the first will do
            order = list(self.calls)
        again = itertools.dropwhile(lambda name: self.calls[name] == 1, order)
        return [(name, 1) for name in order] + [(name, self.calls[name]) for name in again]


class _Measured(BaseException):
    """Ends a forward early. It is no `Exception`, which the model's own code might catch."""


@dataclass
class _Passes:
    """Runs the model over the data. Ranks meet only between passes, so their batch counts may differ."""

    model: nn.Module
    layers: dict[str, nn.Module]
    batches: Iterable[Any]
    forward: Callable[[Any], object]
    ranks: str  # the name of their group, or "" for this rank alone
    progress: bool
    had_batches: bool = False
    reported: float = field(default_factory=lambda: time.monotonic())

    def survey(self) -> _Survey:
        names = {layer: name for name, layer in self.layers.items()}
        calls: Counter[str] = Counter()
        local = _Survey()
        with ranks.failing_together("recalibrate", self.ranks):
            for _ in self._run(names, lambda layer, *_: calls.update([names[layer]]), "finding the layers"):
                local.include(_Survey(1, calls, {(b, a) for a, b in itertools.pairwise(calls)}))
                calls.clear()
        self.had_batches = local.batches > 0
        survey = _Survey()
        for part in ranks.gather_objects(local, self.ranks):
            survey.include(part)
        if not survey.batches:
            raise ValueError("batches is empty")
        return survey

    def measure(self, name: str, calls: int, label: str) -> Population:
        """The moments of the layer's input, in the first `calls` of its calls on each batch."""
        layer, seen = self.layers[name], 0
        population: Population
        dtype = layer._solver().dtype if isinstance(layer, Decorrelation) else torch.float32
        stops_early = not is_sharded(self.model)  # FSDP has to finish a forward that it has begun

        def add(layer: nn.Module, x: Tensor, mask: Tensor | None) -> None:
            nonlocal population, seen
            seen += 1
            if seen <= calls:
                population += Population.of(x, axis, groups, mask, dtype)
            if seen == calls and stops_early:
                raise _Measured

        with ranks.failing_together("recalibrate", self.ranks):
            axis, groups, size = _grouping(name, layer)
            population = Population.empty(groups, size, device_of(layer))
            for _ in self._run([layer], add, label):
                seen = 0
        return population.over_ranks(compat.process_group(self.ranks)) if self.ranks else population

    def _run(self, layers: Iterable[nn.Module], watcher: Watcher, label: str) -> Iterator[None]:
        """One pass, which yields after each batch."""
        device, number = device_of(self.model), 0
        # From the same state, a loader shuffles, drops and augments alike in every pass.
        with torch.random.fork_rng(devices=[]):
            for number, batch in enumerate(self.batches, 1):
                batch = moved(batch, device)
                with contextlib.suppress(_Measured), watching(list(layers), watcher):
                    self.forward(batch)
                if self.progress and time.monotonic() - self.reported >= _SECONDS_BETWEEN_REPORTS:
                    print(f"recalibrate: {label}, batch {number}", file=sys.stderr, flush=True)
                    self.reported = time.monotonic()
                yield
        if self.had_batches and not number:
            raise ValueError("batches was empty when read again; it must start anew for each layer")


def _grouping(name: str, layer: Any) -> tuple[int, int, int]:
    """The channel axis, the number of groups and their size. BatchNorm has a group for each channel."""
    if not layer.num_features:
        raise ValueError(f"cannot recalibrate {describe(name, layer)}: it has no width yet on this rank")
    if isinstance(layer, Whitening):
        return layer.channel_axis, layer.num_groups, layer._group_size
    return 1, layer.num_features, 1


def _adopt(name: str, layer: Any, population: Population) -> None:
    refusal = f"cannot recalibrate {describe(name, layer)}"
    if not population.is_finite():
        raise ValueError(f"{refusal}: its input holds NaN or infinity in some batch")
    if population.count == 1:
        raise ValueError(f"{refusal}: it got one sample in all, which has no statistics")
    if isinstance(layer, Whitening):
        layer._set_population(population)
    else:
        layer.running_mean.copy_(population.mean.flatten())
        layer.running_var.copy_(population.cov.flatten())  # biased, as in a training batch
        if layer.momentum is None and layer.num_batches_tracked is not None:  # or the next batch wipes them
            layer.num_batches_tracked.clamp_min_(inherited.BATCHES)
    if not all(buffer.isfinite().all() for buffer in layer.buffers(recurse=False)):
        raise ValueError(f"{refusal}: its statistics are not finite in {layer.running_mean.dtype}")


@contextlib.contextmanager
def _undone_on_failure(layers: dict[str, nn.Module]) -> Iterator[None]:
    saved = [
        (buffer, buffer.clone())
        for layer in layers.values()
        for buffer in layer.buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    try:
        yield
    except BaseException:
        for buffer, before in saved:
            buffer.copy_(before)
        raise


def _warn_of_idle_layers(layers: dict[str, nn.Module], counts: dict[str, int]) -> None:
    if idle := [describe(name, layer) for name, layer in layers.items() if not counts.get(name)]:
        message = f"recalibrate kept the statistics of layers that got no input: {', '.join(idle)}"
        warnings.warn(message, stacklevel=3)
