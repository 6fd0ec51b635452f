"""The CPU kernels of csrc/cpu, which the portable backend calls in place of BLAS wherever they apply."""

import functools
import importlib
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._problem import Buffers, Gradients, Needs, Problem, Rates

WIDEST_GROUP = 128  # for `moments` and `apply`, as in csrc/cpu/kernels.h

_ALWAYS_MAPPED = 32 << 20  # bytes; from here on, malloc maps new pages for every tensor
_PLAIN = (Tensor, torch.nn.Parameter)  # another subclass may have no memory of its own
_ABSENT = (0, 0, 0, 0)

_Field = Tensor | float | None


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
    """Whether there are kernels, and each tensor is float32 that they can address."""
    plain = all(tensor.dtype is torch.float32 and _is_addressable(tensor) for tensor in tensors)
    return plain and choice().extension is not None


def takes_samples(flat: Tensor, *operands: Tensor | None) -> bool:
    """Whether the sample side's kernels take a call. The operands are small, and may be of any dtype."""
    return takes(flat) and all(operand is None or _is_addressable(operand) for operand in operands)


def streams(problem: Problem, *tensors: Tensor) -> bool:
    """Whether `moments` and `apply` take these activations and this state.

    A group of one channel would waste all but one column of each tile, and BLAS is faster.
    """
    return 1 < problem.size <= WIDEST_GROUP and problem.samples > 0 and takes(*tensors)


def moments(problem: Problem, x: Tensor, shift: Tensor, y: Tensor | None = None) -> Tensor:
    """With X = x − shift, and Y = y or else X: the rows of XᵀY, then sum(X) and sum(Y), in float64."""
    sums = shift.new_empty(problem.groups, problem.size + 2, problem.size, dtype=torch.float64)
    _run("moments", *_shape(problem), *_activation(problem, x), *_activation(problem, y), shift, sums)
    return sums


def apply(
    problem: Problem,
    offset: Tensor,
    x: Tensor,
    shift: Tensor,
    x_factor: Tensor | None,
    y: Tensor | None = None,
    y_factor: Tensor | None = None,
) -> Tensor:
    """(x − shift) x_factor + y y_factor + offset. Factors are (G, c, c); x's may be a diagonal (G, c)."""
    out = problem.layout.empty(x)
    # Faulting in small pages can take as long as the whole layer. PyTorch's own switch turns this off.
    if out.nbytes >= _ALWAYS_MAPPED and os.environ.get("THP_MEM_ALLOC_ENABLE") != "0":
        choice().extension.advise_huge_pages(out.data_ptr(), out.nbytes)
    dense, diagonal = (None, x_factor) if x_factor is not None and x_factor.dim() == 2 else (x_factor, None)
    x_term = *_activation(problem, None if x_factor is None else x), *_matrices(dense)
    y_term = *_activation(problem, y), *_matrices(y_factor)
    vectors = shift, _as_floats(diagonal), _as_floats(offset)
    _run("apply", *_shape(problem), *_activation(problem, out), *x_term, *y_term, *vectors)
    return out


def iterate(M: Tensor, P: Tensor, T: int) -> None:
    """Fills M[k] = Mₖ and P[k] = Pₖ₊₁ from M[0] = A."""
    _run("iterate", T, *M.shape[1:3], M, P)


def tangent(M: Tensor, P: Tensor, T: int, S: Tensor) -> Tensor:
    """Ṗ_T for Ṁ₀ = S."""
    dP = S.new_empty(S.shape)
    _run("tangent", T, *M.shape[1:3], M, P, S.contiguous(), dP)
    return dP


def sample_forward(
    problem: Problem,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    flat: Tensor,
    buffers: Buffers,
    rates: Rates,
) -> Tensor:
    """The whole of `_portable.sample_side.forward`, but for the count."""
    y = problem.layout.empty(flat)
    activations = *_activation(problem, x.float()), *_activation(problem, y)
    statistics = *_sections(problem, flat, "shift", "delta"), buffers.mean, buffers.matrix
    side = _sample_side(problem, flat, weight)
    _run("sample_forward", *side, *activations, _as_floats(bias), *statistics, rates.eps, rates.momentum)
    return y.to(x.dtype)


def sample_backward(
    problem: Problem, dy: Tensor, weight: Tensor | None, flat: Tensor, needs: Needs
) -> Gradients:
    dx = problem.layout.empty(flat) if needs[0] else None
    dweight, dbias = flat.new_empty(problem.layout.channels), flat.new_empty(problem.layout.channels)
    activations = *_activation(problem, dy.float()), *_activation(problem, dx)
    _run("sample_backward", *_sample_side(problem, flat, weight), *activations, dweight, dbias)
    return None if dx is None else dx.to(dy.dtype), dweight if needs[1] else None, dbias if needs[2] else None


def _run(kernel: str, *fields: _Field) -> None:
    """A tensor goes as its address, and None as zero. `fields` keeps any copy alive through the call."""
    extension, instruction_set = choice()
    numbers = tuple(field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields)
    getattr(extension, kernel)(instruction_set, torch.get_num_threads(), numbers)


def _is_addressable(tensor: Tensor) -> bool:
    """Autograd can leave a negation, or a tensor of zeros, unwritten. An empty tensor has no address."""
    if not tensor.is_cpu or type(tensor) not in _PLAIN or tensor.is_neg():
        return False
    return torch._C._has_storage(tensor) and tensor.data_ptr() != 0


def _shape(problem: Problem) -> tuple[int, ...]:
    return problem.layout.outer, problem.layout.inner, problem.groups, problem.size


def _activation(problem: Problem, tensor: Tensor | None) -> tuple[_Field, ...]:
    if tensor is None:
        return _ABSENT
    fitted, strides = problem.layout.fit(tensor)
    return fitted, *strides


def _matrices(batch: Tensor | None) -> tuple[_Field, ...]:
    return _ABSENT if batch is None else (batch, *batch.stride())


def _as_floats(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.float().contiguous()


def _sections(problem: Problem, flat: Tensor, *names: str) -> list[int]:
    return [flat.data_ptr() + flat.element_size() * problem.state.offsets[name] for name in names]


def _sample_side(problem: Problem, flat: Tensor, weight: Tensor | None) -> tuple[_Field, ...]:
    sizes = *_shape(problem), problem.settings.T, problem.groups, problem.side
    return *sizes, *_sections(problem, flat, "M", "P", "K", "tau"), _as_floats(weight)
