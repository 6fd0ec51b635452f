"""The coupled Newton-Schulz recurrence of docs/algebra.md.

A group of at most TILE is one program. Larger matrices take one launch for each dependent stage, and since
all of them are symmetric, a program computes a tile of the upper triangle and mirrors it.
`M`, `P` and `Q` are (steps, G, ld, ld), and `P[k]` is Pₖ₊₁. `U` and `D` keep only their last two steps,
and `F` is (0.25 aₖ − 1.5) Mₖ + 0.25 Qₖ, the part of Dₖ₊₁/Dₖ that is no multiple of I.
"""

import triton
import triton.language as tl

from .primitives import (
    Block,
    Pointer,
    Scalar,
    blend,
    blend_mean,
    both_below,
    dot,
    entries,
    follow_previous_kernel,
    identity,
    inverse_sqrt,
    is_finite,
    matrix_tile,
    product,
    store_symmetric,
    strided_sum,
    times_weight,
)


@triton.jit
def trace_of_sigma(total_variance: Scalar, eps: Scalar, SIZE: tl.constexpr) -> Scalar:
    """τ. One that overflowed becomes NaN, not an output of zeros."""
    tau = total_variance + SIZE * eps
    return tl.where(is_finite(tau), tau, float("nan"))


@triton.jit
def first_iterates(cov: Block, eye: Block, tau: Scalar, eps: Scalar, T: Scalar) -> tuple[Block, Block]:
    """M₀ = A, and P₁, which needs no product (P₀ if T = 0)."""
    A = (cov + eps * eye) * tl.div_rn(1.0, tau)
    return A, tl.where(T > 0, 1.5 * eye - 0.5 * A, eye)


@triton.jit
def next_m(M: Block, Q: Block, QM: Block) -> Block:
    return 2.25 * M - 1.5 * Q + 0.25 * QM


@triton.jit
def next_p(P: Block, PM: Block) -> Block:
    return 1.5 * P - 0.5 * PM


@triton.jit
def scalar_iterates(e: Scalar, steps: Scalar) -> tuple[Scalar, Scalar]:
    """aₖ and pₖ: the recurrence at the eigenvalue e, which A has where a batch has no variance."""
    a, p = e, tl.full((), 1.0, tl.float32)
    for _ in range(steps):
        r = 1.5 - 0.5 * a
        a, p = a * r * r, p * r
    return a, p


@triton.jit
def _publish(
    last_p: Block,
    tau: Scalar,
    group: Scalar,
    rows: Block,
    columns: Block,
    K: Pointer,
    weight: Pointer,
    matrix: Pointer,
    momentum: Scalar,
    SIZE: tl.constexpr,
    LD: tl.constexpr,
) -> None:
    """Stores a tile of K = W Γ, and blends W = P_T/√τ into the running matrix."""
    inside = both_below(rows, columns, SIZE)
    W = tl.where(inside, last_p * inverse_sqrt(tau), 0.0)
    scaled = times_weight(W, weight, group * SIZE + columns, columns < SIZE)
    tl.store(K + group * (LD * LD) + entries(rows, columns, LD), scaled, both_below(rows, columns, LD))
    if matrix is not None:
        blend(
            matrix + group * (SIZE * SIZE) + entries(rows, columns, SIZE),
            W,
            momentum,
            inside & is_finite(tau),
        )


@triton.jit(do_not_specialize=["T"])
def iter_norm_whole(
    cov: Pointer,
    shift: Pointer,
    delta: Pointer,
    tau: Pointer,
    M: Pointer,
    P: Pointer,
    K: Pointer,
    weight: Pointer,
    mean: Pointer,
    matrix: Pointer,
    eps: Scalar,
    momentum: Scalar,
    T: Scalar,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The whole solve of one small group, in registers. Grid: (G,)."""
    follow_previous_kernel(OVERLAP)
    group = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    inside, at = both_below(index, index, SIZE), entries(index, index, SIZE)
    cov += group * (SIZE * SIZE)
    trace = trace_of_sigma(strided_sum(cov, SIZE, SIZE + 1), eps, SIZE)
    tl.store(tau + group, trace)

    m, p = first_iterates(tl.load(cov + at, inside, 0.0), identity(index, index), trace, eps, T)
    tl.store(M + group * (SIZE * SIZE) + at, m, inside)
    tl.store(P + group * (SIZE * SIZE) + at, p, inside)
    for k in range(1, T):
        q = dot(m, m, PRECISION)
        m = next_m(m, q, dot(q, m, PRECISION))
        p = next_p(p, dot(p, m, PRECISION))
        slot = (k * tl.num_programs(0) + group) * (SIZE * SIZE)
        tl.store(M + slot + at, m, inside)
        tl.store(P + slot + at, p, inside)

    _publish(p, trace, group, index, index, K, weight, matrix, momentum, SIZE, SIZE)
    if mean is not None:
        blend_mean(mean, shift, delta, group * SIZE + index, momentum, (index < SIZE) & is_finite(trace))


@triton.jit(do_not_specialize=["T"])
def iter_norm_start(
    cov: Pointer,
    tau: Pointer,
    M: Pointer,
    P: Pointer,
    eps: Scalar,
    T: Scalar,
    SIZE: tl.constexpr,
    LD: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """τ, M₀ and P₁ from the covariance. Grid: (G · tiles²,)."""
    follow_previous_kernel(OVERLAP)
    group, top, left = matrix_tile(LD, LD, BLOCK)
    rows, columns = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    trace = trace_of_sigma(strided_sum(cov + group * (LD * LD), SIZE, LD + 1), eps, SIZE)
    tl.store(tau + group, trace, top + left == 0)
    at = group * (LD * LD) + entries(rows, columns, LD)
    m, p = first_iterates(tl.load(cov + at), identity(rows, columns), trace, eps, T)
    tl.store(M + at, m)
    tl.store(P + at, p)


@triton.jit(do_not_specialize=["k", "first_job", "groups"])
def iter_norm_squares(
    tau: Pointer,
    M: Pointer,
    P: Pointer,
    Q: Pointer,
    U: Pointer,
    D: Pointer,
    F: Pointer,
    eps: Scalar,
    k: Scalar,
    first_job: Scalar,
    groups: Scalar,
    ld: Scalar,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYERS: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The products that need only Mₖ. Jobs: Qₖ, Pₖ₊₁, Uₖ₊₁. Grid: (G · tiles², jobs)."""
    follow_previous_kernel(OVERLAP)
    group, top, left = matrix_tile(ld, ld, BLOCK)
    if top > left:
        return
    rows, columns = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    at = entries(rows, columns, ld)
    first, step = group * ld * ld, groups.to(tl.int64) * ld * ld
    now = first + k * step
    job = first_job + tl.program_id(1)

    factor, target = M + now, Q + now
    if job == 1:
        factor, target = P + now - step, P + now
    if U is not None:  # noqa: SIM102 (this test is made at compile time)
        if job == 2:
            factor, target = U + first + k % 2 * step, U + first + (k + 1) % 2 * step
    # The terms are loaded first, so that the product hides the wait for them.
    own = tl.load(factor + at)
    if U is not None:
        d, trace = tl.load(D + first + k % 2 * step + at), tl.load(tau + group)
    # Mₖ is symmetric, so its rows serve as its columns, and both operands are read along the sum.
    result = product(factor + rows * ld, 1, M + now + columns * ld, 1, ld, DEPTH, LAYERS, PRECISION)
    if job > 0:
        result = next_p(own, result)
    if U is not None:
        a, p = scalar_iterates(eps / trace, k)
        if job == 0:
            store_symmetric(F + first, (0.25 * a - 1.5) * own + 0.25 * result, rows, columns, ld)
        elif job == 2:
            result -= 0.5 * p * d
    store_symmetric(target, result, rows, columns, ld)


@triton.jit(do_not_specialize=["k", "groups"])
def iter_norm_cubes(
    tau: Pointer,
    M: Pointer,
    Q: Pointer,
    D: Pointer,
    F: Pointer,
    eps: Scalar,
    k: Scalar,
    groups: Scalar,
    ld: Scalar,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYERS: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The products that need Qₖ too. Jobs: Mₖ₊₁, Dₖ₊₁. Grid: (G · tiles², jobs)."""
    follow_previous_kernel(OVERLAP)
    group, top, left = matrix_tile(ld, ld, BLOCK)
    if top > left:
        return
    rows, columns = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    at = entries(rows, columns, ld)
    first, step = group * ld * ld, groups.to(tl.int64) * ld * ld
    M += first + k * step
    Q += first + k * step

    factor, other, target = Q, M, M + step
    if D is not None:
        trace = tl.load(tau + group)
        if tl.program_id(1) == 1:
            factor, other, target = D + first + k % 2 * step, F + first, D + first + (k + 1) % 2 * step
    own, m = tl.load(factor + at), tl.load(M + at)
    products = product(factor + rows * ld, 1, other + columns * ld, 1, ld, DEPTH, LAYERS, PRECISION)
    result = next_m(m, own, products)
    if D is not None:  # noqa: SIM102 (this test is made at compile time)
        if tl.program_id(1) == 1:
            a, _ = scalar_iterates(eps / trace, k)
            result = (1.5 - 0.5 * a) * (1.5 - 0.5 * a) * own + products
    store_symmetric(target, result, rows, columns, ld)


@triton.jit(do_not_specialize=["last", "groups"])
def iter_norm_finish(
    shift: Pointer,
    delta: Pointer,
    tau: Pointer,
    P: Pointer,
    K: Pointer,
    weight: Pointer,
    mean: Pointer,
    matrix: Pointer,
    momentum: Scalar,
    last: Scalar,
    groups: Scalar,
    SIZE: tl.constexpr,
    LD: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """K and the running statistics from P_T, which is `P[last]`. Grid: (G · tiles²,)."""
    follow_previous_kernel(OVERLAP)
    group, top, left = matrix_tile(LD, LD, BLOCK)
    rows, columns = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    trace = tl.load(tau + group)
    p = tl.load(P + (last * groups + group) * (LD * LD) + entries(rows, columns, LD))
    _publish(p, trace, group, rows, columns, K, weight, matrix, momentum, SIZE, LD)
    if mean is not None:
        blend_mean(
            mean, shift, delta, group * SIZE + rows, momentum, (rows < SIZE) & (left == 0) & is_finite(trace)
        )
