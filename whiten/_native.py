"""The CPU kernels of csrc/cpu, which the portable backend calls in place of BLAS wherever they apply."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._problem import Problem

WIDEST_GROUP = 128  # for `moments` and `apply`, as in csrc/cpu/kernels.h

_PLAIN = (Tensor, torch.nn.Parameter)  # another subclass may have no memory of its own
_ABSENT = (0, 0, 0, 0)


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


def takes(*tensors: Tensor) -> bool:
    """Whether there are kernels, and each tensor is float32 that lies in main memory as its strides say."""
    for tensor in tensors:
        if not (tensor.is_cpu and tensor.dtype is torch.float32 and type(tensor) in _PLAIN):
            return False
        # Autograd can leave a negation, or a tensor of zeros, unwritten. An empty tensor has no address.
        if tensor.is_neg() or not torch._C._has_storage(tensor) or not tensor.data_ptr():
            return False
    return choice().extension is not None


def streams(problem: Problem, *tensors: Tensor) -> bool:
    """Whether `moments` and `apply` take these activations and this state."""
    return problem.size <= WIDEST_GROUP and problem.samples > 0 and takes(*tensors)


def moments(problem: Problem, x: Tensor, shift: Tensor, y: Tensor | None = None) -> Tensor:
    """With X = x − shift, and Y = y or else X: the rows of XᵀY, then sum(X) and sum(Y), in float64."""
    x, y, shift = problem.layout.view(x), _viewed(problem, y), shift.contiguous()
    sums = shift.new_empty(problem.groups, problem.size + 2, problem.size, dtype=torch.float64)
    _run("moments", _shape(problem), _array(x), _array(y), shift.data_ptr(), sums.data_ptr())
    return sums


def apply(
    problem: Problem,
    out: Tensor,
    offset: Tensor,
    x: Tensor,
    shift: Tensor,
    x_factor: Tensor | None,
    y: Tensor | None = None,
    y_factor: Tensor | None = None,
) -> None:
    """out = (x − shift) x_factor + y y_factor + offset. Factors are (G, c, c); x's may be a diagonal (G, c)."""
    diagonal = x_factor.contiguous() if x_factor is not None and x_factor.dim() == 2 else None
    dense = x_factor if diagonal is None else None
    # Named, since any of these may be a copy, which has to outlive the call.
    arrays = _viewed(problem, out), _viewed(problem, None if x_factor is None else x), dense
    more, shift, offset = (_viewed(problem, y), y_factor), shift.contiguous(), offset.contiguous()
    _run(
        "apply",
        _shape(problem),
        *map(_array, (*arrays, *more)),
        shift.data_ptr(),
        0 if diagonal is None else diagonal.data_ptr(),
        offset.data_ptr(),
    )


def add_products(
    total: Tensor, beta: float, alpha: float, products: Sequence[tuple[Tensor, Tensor]], symmetric: bool
) -> None:
    """total ← β total + α Σ a b, for one or two pairs. `total` has contiguous rows, and is no operand."""
    operands = [_array(matrices) for pair in products for matrices in pair]
    sizes = (*total.shape, products[0][0].shape[2])
    _run("products", sizes, beta, alpha, symmetric, _array(total), *operands)


def _run(kernel: str, *arguments: Any) -> None:
    extension, instruction_set = choice()
    getattr(extension, kernel)(instruction_set, torch.get_num_threads(), *arguments)


def _shape(problem: Problem) -> tuple[int, int, int, int]:
    return problem.layout.outer, problem.layout.inner, problem.groups, problem.size


def _viewed(problem: Problem, activation: Tensor | None) -> Tensor | None:
    return None if activation is None else problem.layout.view(activation)


def _array(tensor: Tensor | None) -> tuple[int, ...]:
    return _ABSENT if tensor is None else (tensor.data_ptr(), *tensor.stride())
