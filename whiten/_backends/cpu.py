"""The CPU back end: the kernels of csrc/cpu, one call for each run of stages."""

import functools
import importlib
import itertools
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.operands import Needs
from .._core.problem import Geometry, Problem, Source
from .._core.stages import Call, Refusal, Stage, Stages, Step
from .._solvers.swbn import LONGEST_STEP, RIDGE
from . import fused
from .fused import Fused

WIDEST_GROUP = 128  # that is streamed, as in csrc/cpu/kernels.h

_WIDEST_COVARIANCE = 1024
_ALWAYS_MAPPED = 32 << 20  # bytes; from here on, malloc maps new pages for every tensor
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_SECTIONS = ("shift", "delta", "count", "K", "tau", "M", "P", "W", "s")
_BLAS_IS_FASTER = Refusal("BLAS is faster for groups of this size", is_fallback=False)


class Choice(NamedTuple):
    extension: Any  # `whiten._cpu`, or None
    detail: str  # the instruction set, or why there is none


@functools.cache
def choice() -> Choice:
    try:
        extension = importlib.import_module("whiten._cpu")
    except ImportError as error:
        return Choice(
            None,
            f"the CPU extension cannot be imported ({error}); on Linux, run `pip install .` with g++ and "
            "Python's headers present, and start Python outside the checkout",
        )
    if not (supported := extension.supported()):
        return Choice(None, "the CPU extension needs AVX2 and FMA, which this processor lacks")
    # No wider than PyTorch's own kernels, so that ATEN_CPU_CAPABILITY holds for both.
    capability = torch.backends.cpu.get_cpu_capability()
    if "AVX2" in supported and not capability.startswith("AVX"):
        return Choice(None, f"PyTorch's CPU capability is {capability}; unset ATEN_CPU_CAPABILITY")
    return Choice(extension, "AVX2" if capability == "AVX2" else supported[-1])


def declines(problem: Problem, stage: Stage) -> Refusal | None:
    if problem.state_dtype != torch.float32:
        return fused.precision_refusal(problem.recipe)
    if choice().extension is None:
        return Refusal(choice().detail)
    if problem.recipe.activation or any(problem.buffers[3:]):
        return Refusal("the CPU kernels lack the running covariance and the activation")
    solver, solves = Fused.of(problem.recipe), stage in (Stage.SOLVE, Stage.GRAD_SOLVE)
    if fused.is_left_to_pytorch(problem.recipe, stage) or (
        solver is Fused.PYTORCH and stage is Stage.GRAD_AFFINE
    ):
        return fused.NOT_FUSED
    if problem.form.samples == 0 and stage is not Stage.SOLVE:
        return fused.NO_SAMPLE
    if problem.sample_side or (solves and solver is Fused.NEWTON_SCHULZ):
        return None
    # Each thread sums into a matrix of its own, which pays once there are more samples than channels.
    if (
        stage is Stage.MOMENTS
        and 1 < problem.size <= _WIDEST_COVARIANCE
        and not problem.form.fewer_than_channels
    ):
        return None
    # A group of one channel would waste all but one column of each tile.
    return None if (solves or problem.size > 1) and problem.size <= WIDEST_GROUP else _BLAS_IS_FASTER


def prepare(problem: Problem, stages: Stages, needs: Needs) -> Step:
    extension, instruction_set = choice()
    recipe, steps, channels = problem.recipe, fused.steps(problem.recipe), problem.form.channels
    last, matrices = stages[-1], (problem.groups, problem.size, problem.size)
    made: tuple[Geometry | None, bytes] = None, b""

    def layer_of(call: Call) -> bytes:
        """The fields of Layer, in csrc/cpu/kernels.h."""
        nonlocal made
        if (found := made)[0] is not call.geometry:
            layout = call.geometry.layout
            fields = (
                *(layout.outer, layout.inner, problem.groups, problem.size, call.side),
                *(sum(stages), Fused.of(recipe), recipe.source is Source.BATCH, recipe.dense),
                *(_DTYPES[problem.dtype], *call.geometry.strides, *layout.dense_strides),
                *(call.sections.offsets.get(name, 0) for name in _SECTIONS),
                *(LONGEST_STEP, RIDGE, len(steps), *itertools.chain(*steps)),
            )
            found = made = call.geometry, extension.prepare(instruction_set, fields)
        return found[1]

    def forward(call: Call) -> None:
        if last is Stage.MOMENTS:
            call.cov = call.state.new_empty(matrices)
        elif last is Stage.APPLY and call.x.nbytes >= _ALWAYS_MAPPED:
            _ask_for_huge_pages(extension, call.y)
        tensors = (
            call.x,
            call.y,
            call.state,
            _floats(call.weight),
            _floats(call.bias),
            *call.buffers[:3],
            call.cov,
        )
        extension.forward(layer_of(call), torch.get_num_threads(), (*_addresses(tensors), *call.hyper[:4]))

    def backward(call: Call) -> None:
        if last is Stage.GRAD_MOMENTS:
            call.sums = call.state.new_empty(channels * (problem.size + 2))
        elif last is Stage.GRAD_SOLVE:
            call.B = call.state.new_empty(matrices[:2] if problem.solver.diagonal_B else matrices)
        elif last is Stage.GRAD_APPLY and call.x.nbytes >= _ALWAYS_MAPPED:
            _ask_for_huge_pages(extension, call.dx)
        affine = (call.dweight, call.dbias) if Stage.GRAD_AFFINE in stages else (None, None)
        results = _floats(affine[0]), _floats(affine[1])
        B = None if call.B is None else call.B.contiguous()
        tensors = (
            call.x,
            call.dy,
            call.dx,
            call.state,
            _floats(call.weight),
            *results,
            call.sums,
            call.total,
            B,
        )
        extension.backward(layer_of(call), torch.get_num_threads(), (*_addresses(tensors), *call.dy_strides))
        for gradient, result in zip(affine, results, strict=True):
            if gradient is not result and gradient is not None and result is not None:
                gradient.copy_(result)

    return forward if last <= Stage.APPLY else backward


def _floats(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.dtype is torch.float32 else parameter.float()


def _addresses(tensors: tuple[Tensor | None, ...]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _ask_for_huge_pages(extension: Any, output: Tensor | None) -> None:
    """Faulting in small pages can take as long as the whole layer. PyTorch's own switch turns this off."""
    if output is not None and os.environ.get("THP_MEM_ALLOC_ENABLE") != "0":
        extension.advise_huge_pages(output.data_ptr(), output.nbytes)
