"""One step of SWBN's whitening matrix: one program for a group of at most TILE, five launches otherwise.

The new matrix goes to `learnt`, in scratch memory, and from there to the layer in the last launch.
"""

import triton
import triton.language as tl

from ..._solvers import swbn
from .primitives import (
    Block,
    Pointer,
    Scalar,
    both_below,
    dense_weight,
    dot,
    entries,
    follow_previous_kernel,
    identity,
    kernel,
    matrix_tile,
    product,
    strided_sum,
    times_weight,
)
from .running import store_share
from .solve_fixed import batch_variance, standardiser

LONGEST_STEP, RIDGE = tl.constexpr(swbn.LONGEST_STEP), tl.constexpr(swbn.RIDGE)


@triton.jit
def _step_size(alpha: Scalar, alpha_on_device: Pointer, squared_rate: Scalar) -> Scalar:
    """α, held to 0.5/‖E‖, or for the Frobenius rule to 0.5/‖R‖."""
    if alpha_on_device is not None:
        alpha = tl.load(alpha_on_device)
    return tl.minimum(alpha, tl.div_rn(LONGEST_STEP, tl.sqrt_rn(squared_rate)))


@triton.jit
def _over_norm(step: Scalar, squared_norm: Scalar) -> Scalar:
    """step/‖E‖ for the Frobenius rule, and no step where the batch is white already."""
    return tl.where(squared_norm > 0, step / tl.sqrt_rn(squared_norm), 0.0)


@triton.jit
def _capped(w: Block, trace: Scalar, max_trace: Scalar) -> Block:
    return w * tl.where(trace > max_trace, max_trace / trace, 1.0)


@kernel
def swbn_whole(
    cov: Pointer,
    s: Pointer,
    W: Pointer,
    K: Pointer,
    weight: Pointer,
    matrix: Pointer,
    learnt: Pointer,
    count: Pointer,
    batches: Pointer,
    shares: Pointer,
    alpha_on_device: Pointer,
    eps: Scalar,
    momentum: Scalar,
    per_sample: Scalar,
    warmup: Scalar,
    alpha: Scalar,
    max_trace: Scalar,
    SIZE: tl.constexpr,
    FROBENIUS: tl.constexpr,
    DENSE: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The whole solve of one small group, in registers. Grid: (G,)."""
    follow_previous_kernel(OVERLAP)
    group = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    channel, exists = group * SIZE + index, index < SIZE
    inside, at = both_below(index, index, SIZE), entries(index, index, SIZE)
    first = group * (SIZE * SIZE)
    cov += first
    matrix += first
    v = batch_variance(cov, index, SIZE, SIZE)
    tl.store(s + channel, standardiser(v, eps), exists)
    store_share(shares, batches, count, group, tl.sum(v), momentum, per_sample, warmup)

    tl.debug_barrier()  # s is read back where it is needed: a thread would compute and keep up to 32 values
    old, scale = tl.load(matrix + at, inside, 0.0), tl.load(s + channel, exists, 0.0)
    covariance = tl.load(cov + at, inside, 0.0)
    if FROBENIUS:
        columns = covariance * scale[None, :]
        step = _step_size(alpha, alpha_on_device, tl.sum(tl.sum(columns * columns, 1) / (v + eps)))
    WR = dot(old * scale[None, :], covariance, PRECISION) * scale[None, :]
    if not FROBENIUS:
        WR += old * RIDGE
    E = dot(WR, tl.trans(old), PRECISION) - identity(tl.where(exists, index, -1), index)
    if FROBENIUS:
        change = dot(_over_norm(step, tl.sum(E * E)) * E, WR, PRECISION)
    else:
        change = dot(_step_size(alpha, alpha_on_device, tl.sum(E * E)) * E, old, PRECISION)

    tl.debug_barrier()  # keeps the next load from moving up among the products
    # The offset is zero, but the compiler cannot tell, or it would keep `old`, `at` and `inside`, and spill.
    rows = tl.program_id(1) * BLOCK + index
    inside, at = both_below(rows, index, SIZE), entries(rows, index, SIZE)
    w = tl.load(matrix + at, inside, 0.0) - change
    w = _capped(0.5 * (w + tl.trans(w)), tl.sum(w * identity(rows, index)), max_trace)
    tl.store(learnt + first + at, w, inside)

    w *= tl.load(s + channel, exists, 0.0)[:, None]
    tl.store(W + first + at, w, inside)
    if DENSE:
        k = dot(w, dense_weight(weight, group, rows, index, SIZE), PRECISION)
    else:
        k = times_weight(w, weight, channel, exists)
    tl.store(K + first + at, k, inside)


@kernel
def swbn_start(
    cov: Pointer,
    matrix: Pointer,
    R: Pointer,
    old: Pointer,
    R_norms: Pointer,  # (G, tiles²): each tile's share of ‖R‖², for the Frobenius rule
    eps: Scalar,
    SIZE: tl.constexpr,
    LD: tl.constexpr,
    FROBENIUS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The correlation R, and a padded copy of the matrix that stays put. Grid: (G · tiles²,)."""
    follow_previous_kernel(OVERLAP)
    group, top, left = matrix_tile(LD, LD, BLOCK)
    rows, columns = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    first = group * (LD * LD)
    at = first + entries(rows, columns, LD)
    row_scale = standardiser(batch_variance(cov + first, rows, SIZE, LD), eps)
    column_scale = standardiser(batch_variance(cov + first, columns, SIZE, LD), eps)
    r = tl.load(cov + at) * row_scale[:, None] * column_scale[None, :]
    if FROBENIUS:
        tl.store(R_norms + tl.program_id(0), tl.sum(r * r))
    else:
        r += identity(rows, columns) * RIDGE
    tl.store(R + at, r)
    source = matrix + group * (SIZE * SIZE) + entries(rows, columns, SIZE)
    tl.store(old + at, tl.load(source, both_below(rows, columns, SIZE), 0.0))


@kernel
def swbn_product(
    a: Pointer,
    b: Pointer,
    result: Pointer,
    norms: Pointer,  # (G, tiles²)
    SIZE: tl.constexpr,
    LD: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYERS: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """a b; or, given `norms`, E = a bᵀ − I and each tile's share of ‖E‖². Grid: (G · tiles²,)."""
    follow_previous_kernel(OVERLAP)
    group, top, left = matrix_tile(LD, LD, BLOCK)
    rows, columns = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    first = group * (LD * LD)
    if norms is None:
        tile = product(a + first + rows * LD, 1, b + first + columns, LD, LD, DEPTH, LAYERS, PRECISION)
    else:
        tile = product(a + first + rows * LD, 1, b + first + columns * LD, 1, LD, DEPTH, LAYERS, PRECISION)
        tile -= tl.where(both_below(rows, columns, SIZE), identity(rows, columns), 0.0)
        tl.store(norms + tl.program_id(0), tl.sum(tile * tile))
    tl.store(result + first + entries(rows, columns, LD), tile)


@kernel
def swbn_finish(
    old: Pointer,
    change: Pointer,
    norms: Pointer,
    R_norms: Pointer,
    learnt: Pointer,
    alpha_on_device: Pointer,
    alpha: Scalar,
    max_trace: Scalar,
    SIZE: tl.constexpr,
    LD: tl.constexpr,
    NORMS: tl.constexpr,
    FROBENIUS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Takes the step, symmetrises, and caps the trace. Grid: (G · tiles²,)."""
    follow_previous_kernel(OVERLAP)
    group, top, left = matrix_tile(LD, LD, BLOCK)
    first = group * (LD * LD)
    rows, columns = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    old += first
    change += first
    squared_norm = strided_sum(norms + group * NORMS, NORMS, 1)
    if FROBENIUS:
        tiles: tl.constexpr = (LD // BLOCK) * (LD // BLOCK)
        squared_rate = strided_sum(R_norms + group * tiles, tiles, 1)
        step = _over_norm(_step_size(alpha, alpha_on_device, squared_rate), squared_norm)
    else:
        step = _step_size(alpha, alpha_on_device, squared_norm)
    at, mirror = entries(rows, columns, LD), entries(columns, rows, LD)
    w = tl.load(old + at) - step * tl.load(change + at)
    w = 0.5 * (w + tl.trans(tl.load(old + mirror) - step * tl.load(change + mirror)))
    trace = strided_sum(old, SIZE, LD + 1) - step * strided_sum(change, SIZE, LD + 1)
    target = learnt + group * (SIZE * SIZE) + entries(rows, columns, SIZE)
    tl.store(target, _capped(w, trace, max_trace), both_below(rows, columns, SIZE))
