"""Runs the launch code of a GPU on CPU tensors and launches nothing, to list what it would launch."""

from dataclasses import dataclass, field
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from . import internals, variants
from .cases import Case
from .internals import Launch, Operand

BACKWARD_TILES = (32, 64)
H100_CAPABILITY, H100_MULTIPROCESSORS = 90, 132


class Call(NamedTuple):
    """A Triton launch with its sizes and numbers, and the dtypes of its tensors. An absent one has None."""

    launch: Launch
    dtypes: dict[str, torch.dtype | None]

    @property
    def kernel(self) -> str:
        return self.launch.kernel.fn.__name__


@dataclass
class Trace:
    forward: list[Call] = field(default_factory=list)
    backward: dict[str, Any] = field(default_factory=dict)  # the fields of Spec, in csrc/cuda/plan.h


def _nothing(*arguments: Any) -> bool:
    """Stands for a call that launches."""
    return True


class _IdleKernel:
    """Takes a Triton kernel's place: notes its first call, and "compiles" to nothing."""

    def __init__(self, launch: Launch, trace: Trace) -> None:
        self._launch, self._trace = launch, trace

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        return partial(self._compile, grid)

    def _compile(self, grid: tuple[int, ...], *values: Any, **options: int) -> Any:
        given = zip(self._launch.arguments.values(), values, strict=True)
        operands = {argument.name: value for argument, value in given if isinstance(argument, Operand)}
        numbers = {name: value for name, value in operands.items() if isinstance(value, int | float)}
        dtypes = {name: getattr(operands[name], "dtype", None) for name in operands.keys() - numbers}
        self._trace.forward.append(Call(self._launch.given(numbers)._replace(grid=grid), dtypes))
        signature = dict.fromkeys(self._launch.arguments, "constexpr")
        metadata = SimpleNamespace(num_warps=0, shared=0)
        return SimpleNamespace(
            name="", function=0, metadata=metadata, src=SimpleNamespace(signature=signature)
        )


class _IdleExtension:
    """Takes the place of `whiten._C`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def Sequence(self, *fields: Any) -> SimpleNamespace:
        return SimpleNamespace(run=_nothing)

    def Plan(self, **fields: Any) -> SimpleNamespace:
        self._trace.backward = fields
        plan = SimpleNamespace(run=_nothing, scratch_sections=dict, scratch_size=lambda: 64)
        plan.resized = lambda geometry: plan
        return plan


def trace_of(layer: str, case: Case, multiprocessors: int = H100_MULTIPROCESSORS) -> Trace:
    """What one forward and backward would launch. No activation is touched, so any size is quick."""
    trace = Trace()
    with internals.pretended_gpu(_IdleExtension(trace), partial(_IdleKernel, trace=trace), multiprocessors):
        variants.build(layer, case, case.empty(), case.empty()).both()
    return trace


def backward_tile(extension: ModuleType, trace: Trace) -> int | None:
    """The tile that the CUDA backward chooses, or None if it has no tiled step."""
    by_default, *forced = (
        extension.rehearse(**trace.backward | {"tile": tile}) for tile in (0, *BACKWARD_TILES)
    )
    same = [tile for tile, launches in zip(BACKWARD_TILES, forced, strict=True) if launches == by_default]
    return same[0] if len(same) == 1 else None
