"""W and K from a matrix that is already known: evaluation, and SWBN once its matrix has been stepped."""

import triton
import triton.language as tl

from .primitives import (
    Block,
    Pointer,
    Scalar,
    both_below,
    dense_weight,
    dot,
    entries,
    follow_previous_kernel,
    inverse_sqrt,
    is_finite,
    kernel,
    matrix_tile,
    strided_sum,
    times_weight,
)
from .running import store_share


@triton.jit
def batch_variance(cov: Pointer, index: Block, SIZE: tl.constexpr, LD: tl.constexpr) -> Block:
    """The diagonal of a group's covariance. Rounding may not make it negative, and NaN stays NaN."""
    v = tl.load(cov + index * (LD + 1), index < SIZE, 1.0)
    return tl.where(v < 0, 0.0, v)


@triton.jit
def standardiser(v: Block, eps: Scalar) -> Block:
    """s = (v + ε)^-½. A variance that overflowed gives NaN, not an output of zeros."""
    return tl.where(is_finite(v), inverse_sqrt(v + eps), float("nan"))


@triton.jit
def _transposed_tile(matrix: Pointer, rows: Block, columns: Block, SIZE: tl.constexpr) -> Block:
    """The stored matrix acts on a column, and W on a row."""
    return tl.trans(tl.load(matrix + entries(columns, rows, SIZE), both_below(columns, rows, SIZE), 0.0))


@kernel
def fixed_matrix(
    cov: Pointer,  # None in evaluation, which reads the running mean and variance
    shift: Pointer,
    delta: Pointer,
    s: Pointer,
    W: Pointer,
    K: Pointer,
    weight: Pointer,
    running_mean: Pointer,
    matrix: Pointer,
    running_var: Pointer,
    count: Pointer,
    batches: Pointer,
    shares: Pointer,
    eps: Scalar,
    momentum: Scalar,
    per_sample: Scalar,
    warmup: Scalar,
    SIZE: tl.constexpr,
    LD: tl.constexpr,
    DENSE: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One tile of W = diag(s) · matrixᵀ and of K = W Γ. Grid: (G · tiles²,)."""
    follow_previous_kernel(OVERLAP)
    group, top, left = matrix_tile(LD, LD, BLOCK)
    rows, columns = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    channel, leads = group * SIZE + rows, (rows < SIZE) & (left == 0)  # one program for each row's vectors

    scale = tl.full((BLOCK,), 1.0, tl.float32)
    if cov is not None:
        cov += group * (LD * LD)
        scale = standardiser(batch_variance(cov, rows, SIZE, LD), eps)
        tl.store(s + channel, scale, leads)
        if top + left == 0:
            trace = strided_sum(cov, SIZE, LD + 1)
            store_share(shares, batches, count, group, trace, momentum, per_sample, warmup)
    else:
        tl.store(shift + channel, tl.load(running_mean + channel, leads), leads)
        tl.store(delta + channel, 0.0, leads)
        if running_var is not None:
            scale = standardiser(tl.load(running_var + channel, rows < SIZE, 1.0), eps)

    matrix += group * (SIZE * SIZE)
    w = scale[:, None] * _transposed_tile(matrix, rows, columns, SIZE)
    if DENSE:
        k = tl.zeros((BLOCK, BLOCK), tl.float32)
        for start in range(0, SIZE, BLOCK):
            inner = start + tl.arange(0, BLOCK)
            a = scale[:, None] * _transposed_tile(matrix, rows, inner, SIZE)
            k += dot(a, dense_weight(weight, group, inner, columns, SIZE), PRECISION)
    else:
        k = times_weight(w, weight, group * SIZE + columns, columns < SIZE)
    at, stored = group * (LD * LD) + entries(rows, columns, LD), both_below(rows, columns, LD)
    tl.store(W + at, w, stored)
    tl.store(K + at, k, stored)
