"""The one door to whiten's private modules: no other file of bench/ imports one."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from whiten._backends import blas, cpu, describe
from whiten._backends.cuda import backward, gpu, tiles
from whiten._backends.cuda.gpu import extension
from whiten._backends.cuda.launch import Launch, Operand, Series
from whiten._backends.cuda.tiles import TILES, Tile
from whiten._core import plan
from whiten._core.operands import Hyperparameters
from whiten._core.problem import TILE, Problem
from whiten._core.stages import Call, Stages, Step
from whiten._published import PublishedIterNorm, PublishedSWBN

__all__ = ["TILE", "TILES", "Hyperparameters", "Launch", "Operand", "PublishedIterNorm", "PublishedSWBN"]
__all__ += ["Tile", "describe", "extension", "tiles"]

STAGE_PREFIX = "whiten: "


@contextlib.contextmanager
def _planned_under(*patches: AbstractContextManager[Any]) -> Iterator[None]:
    """Plans from before are not used inside, and those from inside are not used after."""
    with contextlib.ExitStack() as stack:
        stack.callback(plan.plans.clear)
        plan.plans.clear()
        for patch in patches:
            stack.enter_context(patch)
        yield


def is_portable(device: torch.device) -> bool:
    return describe(device).startswith("portable")


def on_the_described_path(device: torch.device) -> AbstractContextManager[Any]:
    """Where `describe` promises kernels, a layer that falls back raises a RuntimeError."""
    return mock.patch.dict(os.environ, {} if is_portable(device) else {"WHITEN_BACKEND": "kernels"})


def profiled(device: torch.device) -> AbstractContextManager[None]:
    """Inside, the profiler can tell a layer's parts apart.

    On a GPU each kernel starts only when the last has ended, or its time would include its wait. Elsewhere
    each stage is a call of its own, under its name.
    """
    if device.type == "cuda":
        return _planned_under(mock.patch.dict(os.environ, WHITEN_LAUNCH="plain"))
    return _planned_under(*(mock.patch.object(b, "prepare", _stage_by_stage(b.prepare)) for b in (cpu, blas)))


def _stage_by_stage(prepare: Callable[..., Step]) -> Callable[..., Step]:
    def prepare_apart(problem: Problem, stages: Stages, needs: Any) -> Step:
        runs = [stages] if problem.sample_side else [(stage,) for stage in stages]
        steps = {", ".join(stage.name.lower() for stage in run): prepare(problem, run, needs) for run in runs}

        def take(call: Call) -> None:
            for name, step in steps.items():
                with torch.profiler.record_function(STAGE_PREFIX + name):
                    step(call)

        return take

    return prepare_apart


def forward_tile(entry: str, tile: Tile) -> AbstractContextManager[None]:
    return _planned_under(mock.patch.dict(TILES, {entry: tile}))


def backward_tile(tile: int) -> AbstractContextManager[None]:
    return _planned_under(mock.patch.object(backward, "FORCED_TILE", tile))


@contextlib.contextmanager
def pretended_gpu(native: Any, kernel_for: Callable[[Launch], Any], multiprocessors: int) -> Iterator[None]:
    """CPU tensors take a GPU's route, with stand-ins for `whiten._C` and for each Triton kernel."""
    schedule, trust = (importlib.import_module(f"whiten._backends.cuda.{m}") for m in ("schedule", "trust"))

    def series(launches: Sequence[Launch], bindings: dict[str, tuple[int, int]]) -> Series:
        return Series([each._replace(kernel=kernel_for(each)) for each in launches], bindings)

    with _planned_under(
        mock.patch.multiple(
            gpu,
            serves=lambda device: True,
            obstacle=lambda device: "",
            index=lambda device: -1,  # which `torch.cuda.device` takes for no device at all
            extension=lambda: native,
            multiprocessors=lambda device: multiprocessors,
            can_overlap=lambda device: True,
            current_stream=lambda device: 0,
        ),
        mock.patch.object(schedule, "Series", series),
        mock.patch.object(trust, "objection", lambda problem: None),  # It would compare results.
        mock.patch.dict(os.environ, WHITEN_BACKEND="kernels"),
    ):
        yield
