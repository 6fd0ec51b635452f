"""Runs a fixed list of Triton launches for as little host time as possible.

The first run goes through Triton's JIT, which binds, specialises and compiles. Later runs are one call into
csrc/cuda/sequence.cu with raw addresses, since a list is reused only where the specialisation is the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._core.stages import KernelFailure
from . import failures, gpu
from .primitives import UNSPECIALISED
from .tiles import Tile


class Operand(NamedTuple):
    """Stands for a value that changes with each call: a tensor, a section of one, a number or a size."""

    name: str


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int | Operand, ...]  # three
    arguments: dict[str, Any]  # one for each of the kernel's parameters, in order
    options: dict[str, int]

    def given(self, values: Mapping[str, Any]) -> "Launch":
        """With these values in place of their operands."""

        def fill(value: Any) -> Any:
            return values.get(value.name, value) if isinstance(value, Operand) else value

        arguments = {name: fill(value) for name, value in self.arguments.items()}
        return self._replace(grid=tuple(map(fill, self.grid)), arguments=arguments)

    def form(self) -> str:
        """All that Triton's JIT specialises the kernel on, but for its tensors, once it has its sizes."""
        specialised = [
            (value == 1, value % 16 == 0) if isinstance(value, int) and name.islower() else value
            for name, value in self.arguments.items()
            if name not in UNSPECIALISED
        ]
        return repr((self.kernel.fn.__name__, self.options, specialised))


def launch(
    kernel: Any, grid: Sequence[int | Operand], tile: Tile, known: dict[str, Any], **overrides: Any
) -> Launch:
    """Binds each kernel parameter, by name, to an override, a field of the tile or a known value."""
    fields = {"BLOCK": tile.block, "DEPTH": tile.depth, "LAYERS": tile.layers, "PRECISION": tile.precision}
    values = {**known, **fields, **overrides}
    arguments = {name: values[name] for name in kernel.arg_names}
    return Launch(kernel, (*grid, 1, 1)[:3], arguments, {"num_warps": tile.warps, "num_stages": tile.stages})


class Series:
    """Launches that are enqueued together.

    `bindings` says where `native.run` finds each operand: its place among that call's addresses, numbers and
    sizes, and the bytes to add.
    """

    def __init__(self, launches: Sequence[Launch], bindings: dict[str, tuple[int, int]]) -> None:
        self.launches, self._bindings = launches, bindings
        self.native: Any = None  # a `whiten._C.Sequence`, once the kernels are compiled
        self._compiled: list[Any] = []  # Triton unloads a kernel that nothing refers to

    def run_through_jit(self, operands: dict[str, Any], device: int) -> None:
        """The kernels that the JIT chose become `native`, where that is known to work."""
        compiled: list[Any] = []
        try:
            for each in self.launches:
                kernel, grid, arguments, options = each.given(operands)
                compiled.append(kernel[grid](*arguments.values(), **options))
            if None not in compiled and gpu.launches_directly():  # Triton's interpreter compiles nothing
                loaded = [self._describe(*pair) for pair in zip(self.launches, compiled, strict=True)]
                self._compiled = compiled
                self.native = gpu.extension().Sequence(loaded, device, gpu.launching(device))
        except Exception as error:  # each of Triton's stages has an error of its own
            raise KernelFailure(failures.explain(error)) from error

    def _describe(self, launch: Launch, kernel: Any) -> tuple[Any, ...]:
        """The fields of a LoadedKernel, in csrc/cuda/sequence.h."""

        def bind(value: Any) -> tuple[int, int]:
            return self._bindings[value.name] if isinstance(value, Operand) else (-1, int(value))

        signature = kernel.src.signature
        parameters = [bind(value) for name, value in launch.arguments.items() if _is_passed(signature[name])]
        threads, grid = 32 * kernel.metadata.num_warps, [bind(length) for length in launch.grid]
        return kernel.name, kernel.function, grid, threads, kernel.metadata.shared, parameters


def _is_passed(kind: Any) -> bool:
    """Triton may give a constant tuple the types of its elements."""
    return kind != "constexpr" and not isinstance(kind, tuple)
