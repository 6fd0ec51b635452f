"""Small calls that between them reach every kernel, each checked against the oracle.

`python -m cuda_on_cpu.scenarios address` (or `thread`) runs them under that sanitizer, in a process that
was started in `build.environment`.
"""

import contextlib
import ctypes
import math
import sys
from typing import NamedTuple
from unittest import mock

import cases
import oracle
import torch
from cases import channels_last, off_boundary
from other_solvers import Elsewhere, Scheduled, in_float64

from whiten import SWBN, IterNorm
from whiten._backends.cuda import backward

from . import load
from .layers import cuda_backward

EVERYTHING = ("dx", "dweight", "dbias")


def spaced(tensor):
    """The same values, with a stride of two along the last axis."""
    return tensor.repeat_interleave(2, -1)[..., 1:][..., ::2]


def broadcast(tensor):
    """Every channel holds the first one's values, by a stride of zero."""
    return tensor[:, :1].clone().expand(tensor.shape)


class Scenario(NamedTuple):
    layer: type
    shape: tuple
    options: dict = {}  # noqa: RUF012
    dtype: torch.dtype = torch.float32
    parameter_dtype: torch.dtype = torch.float32
    x: object = torch.clone
    dy: object = torch.clone
    training: bool = True
    needs: tuple = EVERYTHING
    multiprocessors: int = 1
    tile: int = 0


BF16, FP16, DENSE = torch.bfloat16, torch.float16, {"affine": "dense"}
DAMPED, RELU, SILU = {"eps": 0.1}, {"activation": "relu"}, {"activation": "silu"}

# Each kernel once, with two blocks or more, and every loop that holds a barrier taken twice.
FOR_RACES = {
    "one group of 40": Scenario(IterNorm, (300, 40), {"T": 3}),
    "packed bfloat16 NCHW": Scenario(IterNorm, (9, 24, 4, 8), {"T": 2, "num_groups": 2, **RELU}, BF16),
    "many partial sums": Scenario(SWBN, (640, 8), multiprocessors=5, needs=("dweight",)),
    "tiled": Scenario(IterNorm, (140, 68), {"T": 2, **SILU}, tile=32),
    "dense affine": Scenario(SWBN, (2, 40, 3, 3), DENSE),
    "dense Newton-Schulz": Scenario(IterNorm, (70, 40), {"T": 1, **DENSE}),
    "sample side, split": Scenario(IterNorm, (5, 1000), {"T": 0}, multiprocessors=8, tile=64),
    "sample side, deep": Scenario(IterNorm, (9, 140), {"T": 1, **SILU}, tile=32),
}

SCENARIOS = FOR_RACES | {
    "one channel": Scenario(IterNorm, (37, 1)),
    "groups of one": Scenario(IterNorm, (3, 67, 5), {"num_groups": 67, "T": 1}),
    "groups of three": Scenario(IterNorm, (65, 69), {"num_groups": 23, "T": 2}),
    "groups of 24, a short last band": Scenario(IterNorm, (2, 72, 6, 6), {"num_groups": 3}, FP16),
    "groups of 32": Scenario(IterNorm, (130, 96), {"num_groups": 3, "T": 2}, BF16, BF16),
    "groups of 33": Scenario(IterNorm, (3, 66, 7, 7), {"num_groups": 2, "T": 0}),
    "groups of 64, channels last": Scenario(
        IterNorm, (2, 128, 7, 7), {"num_groups": 2}, FP16, x=channels_last
    ),
    "two samples": Scenario(IterNorm, (2, 64), {"T": 1, "affine": False}, needs=("dx",)),
    "unaligned x": Scenario(IterNorm, (3, 16, 8, 4), x=off_boundary),
    "unaligned dy": Scenario(IterNorm, (70, 16), dtype=BF16, dy=off_boundary),
    "spaced x and dy": Scenario(SWBN, (3, 20, 5, 8), dtype=FP16, x=spaced, dy=spaced),
    "dy of another format": Scenario(SWBN, (3, 16, 4, 6), dy=channels_last),
    "broadcast dy": Scenario(IterNorm, (70, 24), dy=broadcast),
    "tiled, large tiles": Scenario(IterNorm, (3, 130, 5, 5), {"num_groups": 2, "T": 4}, tile=64),
    "tiled, no iteration": Scenario(IterNorm, (140, 136), {"T": 0}, BF16),
    "tiled, affine only": Scenario(IterNorm, (80, 65), needs=("dweight", "dbias")),
    "SWBN, tiled": Scenario(SWBN, (3, 160, 4, 8), {"num_groups": 2, "alpha": 0.01}, BF16),
    "SWBN, tiled and dense": Scenario(SWBN, (20, 134), {"num_groups": 2, **DENSE}, parameter_dtype=FP16),
    "dense, groups": Scenario(IterNorm, (3, 15, 8), {"num_groups": 3, "T": 2, **DENSE}, BF16, BF16),
    "dense, dx only": Scenario(IterNorm, (70, 33), {"T": 2, **DENSE}, needs=("dx",)),
    "dense, dweight only": Scenario(IterNorm, (70, 33), {"T": 2, **DENSE}, needs=("dweight",)),
    "dense and tiled, few samples": Scenario(IterNorm, (20, 134), {"num_groups": 2, "T": 2, **DENSE}),
    "schedule": Scenario(Scheduled, (70, 24), {"num_groups": 2, "T": 4}),
    "schedule, tiled": Scenario(Scheduled, (80, 65), {"T": 4}),
    "schedule, sample side": Scenario(Scheduled, (9, 65), {"T": 4}),
    "solved elsewhere": Scenario(Elsewhere, (3, 36, 5, 5), {"num_groups": 3, **DAMPED}, BF16),
    "solved elsewhere, tiled and dense": Scenario(Elsewhere, (80, 134), {"num_groups": 2, **DAMPED, **DENSE}),
    "solved elsewhere, affine only": Scenario(Elsewhere, (70, 9), DAMPED, needs=("dweight", "dbias")),
    "SiLU, NCHW, odd sizes": Scenario(SWBN, (5, 72, 5, 7), {"num_groups": 3, **SILU}, dy=spaced),
    "SiLU, no affine step": Scenario(IterNorm, (130, 64), {"T": 2, "affine": False, **SILU}, needs=("dx",)),
    "SiLU, affine only": Scenario(IterNorm, (70, 12), {"T": 2, **SILU, **DENSE}, needs=("dweight", "dbias")),
    "SiLU, solved elsewhere": Scenario(Elsewhere, (70, 12), {**DAMPED, **SILU}),
    "ReLU, float16": Scenario(IterNorm, (70, 32), {"T": 2, "num_groups": 2, **RELU}, FP16, FP16),
    "ReLU, tiled NCHW": Scenario(SWBN, (3, 160, 4, 8), {"num_groups": 2, **RELU}, BF16, dy=off_boundary),
    "ReLU, evaluation, dx only": Scenario(IterNorm, (200, 40), RELU, training=False, needs=("dx",)),
    "ReLU, sample side": Scenario(
        IterNorm, (11, 134, 2, 3), {"num_groups": 2, "T": 1, **RELU}, BF16, tile=64
    ),
    "evaluation": Scenario(IterNorm, (2, 66, 3, 3), training=False),
    "evaluation, dense": Scenario(SWBN, (1, 15), {"num_groups": 3, **DENSE}, training=False),
    "evaluation, dx only": Scenario(IterNorm, (70, 40), dtype=BF16, training=False, needs=("dx",)),
    "sample side, groups": Scenario(IterNorm, (66, 134), {"num_groups": 2, "T": 3}, BF16, tile=32),
    "sample side, NCHW": Scenario(IterNorm, (3, 70, 2, 3), {"T": 2}, FP16, FP16, dy=spaced, tile=64),
    "sample side, dweight only": Scenario(IterNorm, (7, 65), needs=("dweight",)),
    "sample side, dbias only": Scenario(IterNorm, (7, 65), needs=("dbias",)),
}


def check(scenario, extension, fenced=False):
    layer = scenario.layer(scenario.shape[1], dtype=scenario.parameter_dtype, **scenario.options)
    layer = cases.randomised(layer).train(scenario.training)
    x = scenario.x(cases.features(scenario.shape).to(scenario.dtype))
    dy = scenario.dy(cases.noise(x.contiguous()))
    has_oracle = scenario.layer is not Scheduled
    expected = oracle.of(layer).step(x, dy, scenario.training) if has_oracle else in_float64(layer, x, dy)

    inputs = {"dx": x, "dweight": layer.weight, "dbias": layer.bias}
    for name, tensor in inputs.items():
        if tensor is not None:
            tensor.requires_grad_(name in scenario.needs)
    with (
        cuda_backward(extension, multiprocessors=scenario.multiprocessors),
        mock.patch.object(backward, "FORCED_TILE", scenario.tile),
    ):
        y = layer(x)
        (plan, geometry, _), state = y.grad_fn.rest, y.grad_fn.saved_tensors[-1].data
        sections, problem = plan.problem.largest_state, plan.problem
        side = geometry.samples if problem.sample_side else problem.size
        for name in sections.shapes.keys() & {"M", "P", "Q"}:  # anything finite may be there
            sections.view(state, name).diagonal(dim1=-2, dim2=-1)[..., side:] = 7.0
        with sections_fenced(extension, sections) if fenced else contextlib.nullcontext():
            gradients = torch.autograd.grad(y, [inputs[name] for name in scenario.needs], dy)

    for name, gradient in zip(scenario.needs, gradients, strict=True):
        exact = torch.as_tensor(expected[name])
        tolerance = max(1e-5, 2 * oracle.error(exact.to(gradient.dtype), exact))
        error = oracle.error(gradient, exact)
        assert error <= tolerance, f"{name} is off by {error:.1e}"


@contextlib.contextmanager
def gaps_poisoned(address, size, sections):
    """Tells AddressSanitizer that an allocation of floats is out of bounds except in its (start, length)s."""
    process = ctypes.CDLL(None)

    def mark(verb, start, length):
        arguments = ctypes.c_void_p(address + 4 * start), ctypes.c_size_t(4 * length)
        getattr(process, f"__asan_{verb}_memory_region")(*arguments)

    mark("poison", 0, size)
    for section in sections:
        mark("unpoison", *section)
    yield
    mark("unpoison", 0, size)


@contextlib.contextmanager
def sections_fenced(extension, saved):
    """Makes a step from one section of the state or the scratch memory into the next an error too."""
    sections = [(saved.offsets[name], math.prod(shape)) for name, shape in saved.shapes.items()]

    def run(plan, dy, x, weight, bias, state, scratch, *rest, original=extension.Plan.run):
        with (
            gaps_poisoned(state, saved.size, sections),
            gaps_poisoned(scratch, plan.scratch_size(), plan.scratch_sections().values()),
        ):
            original(plan, dy, x, weight, bias, state, scratch, *rest)

    with mock.patch.object(extension.Plan, "run", run):
        yield


def main(sanitizer):
    for name, scenario in (SCENARIOS if sanitizer == "address" else FOR_RACES).items():
        check(scenario, load(sanitizer), fenced=sanitizer == "address")
        print("passed:", name, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
