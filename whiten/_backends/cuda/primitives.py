"""Device functions that the kernels share: products, addressing and the affine step."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..._core import problem

# For the reader: Triton infers the type of every argument that is not a constexpr.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

TILE = tl.constexpr(problem.TILE)
FLOAT32_MAX = tl.constexpr(3.4028234e38)
_LARGEST_PART = tl.constexpr(3.39e38)  # beyond it, the leading bits of a value may round to infinity

# Counts that change with the batch or with T. No kernel is compiled for their being 1, or a multiple of 16.
UNSPECIALISED = ("outer", "samples", "splits", "groups", "parts", "T", "k", "first_job", "last")
kernel = triton.jit(do_not_specialize=UNSPECIALISED)  # for the functions that are launched


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """The first thing that every kernel does, as in csrc/cuda/ptx.cuh."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _parts(a: Block, PRECISION: tl.constexpr) -> tuple[Block, Block]:
    """The leading bits of each value, rounded, and the rest. A NaN may lead with zero, but its rest is NaN.

    Triton's own tf32x3 and its conversion to bfloat16 take more instructions.
    """
    unit: tl.constexpr = 1 << (16 if PRECISION == "bf16x3" else 13)
    high = ((a.to(tl.int32, bitcast=True) + unit // 2) & -unit).to(tl.float32, bitcast=True)
    return high, a - high


@triton.jit
def _dot_of_parts(a: Block, b: Block, total: Block, PRECISION: tl.constexpr) -> Block:
    if PRECISION == "bf16x3":
        a, b = a.to(tl.bfloat16), b.to(tl.bfloat16)
    return tl.dot(a, b, total, input_precision="tf32")


@triton.jit
def dot(a: Block, b: Block, PRECISION: tl.constexpr) -> Block:
    """The product of two float32 blocks, from zero.

    Tensor cores truncate as they accumulate, which biases a long sum, so callers add the results themselves.
    """
    if PRECISION == "ieee":
        result = tl.dot(a, b, input_precision="ieee")
    else:
        a_high, a_low = _parts(a, PRECISION)
        b_high, b_low = _parts(b, PRECISION)
        result = _dot_of_parts(a_low, b_high, None, PRECISION)
        result = _dot_of_parts(a_high, b_low, result, PRECISION)
        result = _dot_of_parts(a_high, b_high, result, PRECISION)
    return result


@triton.jit
def dot_by_group(
    a: Block, matrix: Block, SIZE: tl.constexpr, TRAINING: tl.constexpr, PRECISION: tl.constexpr
) -> Block:
    """`dot` with a block-diagonal matrix, whose zeros must not carry NaN or infinity into another group.

    Such a value is left out. In training it has made its group's block NaN already. Otherwise one more
    product finds the results that it belongs to.
    """
    usable = tl.abs(a) <= _LARGEST_PART
    result = dot(tl.where(usable, a, 0.0), matrix, PRECISION)
    if not TRAINING:
        member = tl.arange(0, TILE) // SIZE
        left_out = _dot_of_parts(tl.where(usable, 0.0, 1.0), identity(member, member), None, PRECISION)
        result = tl.where(left_out > 0, float("nan"), result)
    return result


@triton.jit
def gram_tile(a: Block, b: Block, PRECISION: tl.constexpr) -> Block:
    """aᵀb. The product of bfloat16's low parts counts: it is as large as a singular batch's eigenvalues."""
    if PRECISION == "bf16x3":
        a_high, a_low = _parts(tl.trans(a), PRECISION)
        b_high, b_low = _parts(b, PRECISION)
        result = _dot_of_parts(a_low, b_low, None, PRECISION)
        result = _dot_of_parts(a_low, b_high, result, PRECISION)
        result = _dot_of_parts(a_high, b_low, result, PRECISION)
        result = _dot_of_parts(a_high, b_high, result, PRECISION)
    else:
        result = dot(tl.trans(a), b, PRECISION)
    return result


@triton.jit
def lopsided_gram(a: Block, PRECISION: tl.constexpr) -> Block:
    """A matrix whose symmetric part is aᵀa, which takes a product of parts less than `gram_tile`."""
    if PRECISION == "ieee":
        result = dot(tl.trans(a), a, PRECISION)
    else:
        high, low = _parts(a, PRECISION)
        result = _dot_of_parts(tl.trans(high), low + low, None, PRECISION)
        if PRECISION == "bf16x3":
            result = _dot_of_parts(tl.trans(low), low, result, PRECISION)
        result = _dot_of_parts(tl.trans(high), high, result, PRECISION)
    return result


@triton.jit
def _sum_of_layers(layers: Block) -> Block:
    """Over axis 0, which runs across warps. One change of layout moves it into each thread's registers."""
    parts = tl.permute(layers, 1, 2, 0)
    for _ in tl.static_range(4):
        if parts.shape[2] > 1:
            even, odd = tl.split(tl.reshape(parts, parts.shape[0], parts.shape[1], parts.shape[2] // 2, 2))
            parts = even + odd
    return tl.reshape(parts, parts.shape[0], parts.shape[1])


@triton.jit
def product(
    left: Pointer,
    left_step: Scalar,
    right: Pointer,
    right_step: Scalar,
    depth: Scalar,
    DEPTH: tl.constexpr,
    LAYERS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Block:
    """Σₖ left[i][k · left_step] · right[j][k · right_step], for vectors of pointers into padded matrices.

    A small product takes as long as one of its tiles does, so there each of LAYERS warps takes a share of k.
    """
    if LAYERS == 1:
        k = tl.arange(0, DEPTH)
        a = left[:, None] + k[None, :] * left_step
        b = right[None, :] + k[:, None] * right_step
        total = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
        for _ in range(0, depth, DEPTH):
            total += dot(tl.load(a), tl.load(b), PRECISION)
            a += DEPTH * left_step
            b += DEPTH * right_step
    else:
        first = (tl.arange(0, LAYERS) * DEPTH)[:, None, None]
        a = left[None, :, None] + (first + tl.arange(0, DEPTH)[None, None, :]) * left_step
        b = right[None, None, :] + (first + tl.arange(0, DEPTH)[None, :, None]) * right_step
        layers = tl.zeros((LAYERS, left.shape[0], right.shape[0]), tl.float32)
        for start in range(0, depth, LAYERS * DEPTH):
            inside = start + first < depth
            layers += dot(tl.load(a, inside, 0.0), tl.load(b, inside, 0.0), PRECISION)
            a += LAYERS * DEPTH * left_step
            b += LAYERS * DEPTH * right_step
        total = _sum_of_layers(layers)
    return total


@triton.jit
def matrix_tile(height: Scalar, width: Scalar, BLOCK: tl.constexpr) -> tuple[Scalar, Scalar, Scalar]:
    """This program's group, first row and first column. Grid axis 0 is groups × row tiles × column tiles."""
    down, across = (height + BLOCK - 1) // BLOCK, (width + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    return (
        (program // (down * across)).to(tl.int64),
        program // across % down * BLOCK,
        program % across * BLOCK,
    )


@triton.jit
def entries(rows: Block, columns: Block, ld: Scalar) -> Block:
    return rows[:, None] * ld + columns[None, :]


@triton.jit
def both_below(rows: Block, columns: Block, size: Scalar) -> Block:
    return (rows[:, None] < size) & (columns[None, :] < size)


@triton.jit
def identity(rows: Block, columns: Block) -> Block:
    return (rows[:, None] == columns[None, :]).to(tl.float32)


@triton.jit
def store_symmetric(matrix: Pointer, value: Block, rows: Block, columns: Block, ld: Scalar) -> None:
    """Stores a tile's share of the upper triangle and its mirror image. No entry is written twice."""
    tl.store(matrix + entries(rows, columns, ld), value, rows[:, None] <= columns[None, :])
    tl.store(matrix + rows[:, None] + columns[None, :] * ld, value, rows[:, None] < columns[None, :])


@triton.jit
def strided_sum(first: Pointer, count: Scalar, step: tl.constexpr) -> Scalar:
    """The sum of `count` values. With a step of ld + 1, a trace."""
    total = tl.zeros((128,), tl.float32)
    for start in range(0, count, 128):
        index = start + tl.arange(0, 128)
        total += tl.load(first + index * step, index < count, 0.0)
    return tl.sum(total)


@triton.jit
def is_finite(value: Scalar) -> Scalar:
    return tl.abs(value) <= FLOAT32_MAX


@triton.jit
def inverse_sqrt(value: Block) -> Block:
    """Correctly rounded steps: the fast instruction's error would be shared by a whole output."""
    return tl.div_rn(1.0, tl.sqrt_rn(value))


@triton.jit
def times_weight(matrix: Block, weight: Pointer, channel: Block, mask: Block) -> Block:
    """`matrix` Γ, for a diagonal Γ or none."""
    if weight is not None:
        matrix *= tl.load(weight + channel, mask, 0.0).to(tl.float32)[None, :]
    return matrix


@triton.jit
def dense_weight(weight: Pointer, group: Scalar, rows: Block, columns: Block, SIZE: tl.constexpr) -> Block:
    """A tile of a group's Γ, with zeros beyond its edges."""
    at = weight + group * (SIZE * SIZE) + entries(rows, columns, SIZE)
    return tl.load(at, both_below(rows, columns, SIZE), 0.0).to(tl.float32)


@triton.jit
def plus_bias(samples: Block, bias: Pointer, channel: Block, mask: Block) -> Block:
    if bias is not None:
        samples += tl.load(bias + channel, mask, 0.0).to(tl.float32)[None, :]
    return samples


@triton.jit
def activate(z: Block, ACTIVATION: tl.constexpr) -> Block:
    if ACTIVATION == "relu":
        z = tl.where(z <= 0, 0.0, z)  # which passes NaN on
    elif ACTIVATION == "silu":
        z *= tl.sigmoid(z)
    return z


@triton.jit
def band_channels(
    band: Scalar, index: Block, channels: Scalar, SIZE: tl.constexpr, PACK: tl.constexpr
) -> tuple[Block, Block]:
    """The channels at `index` within a band, and which of them exist.

    A band is one large group, or PACK small groups that share a tile as one block-diagonal matrix.
    """
    channel = band * (PACK * SIZE) + index
    return channel, (index < PACK * SIZE) & (channel < channels)


@triton.jit
def band_entries(
    band: Scalar, rows: Block, columns: Block, groups: Scalar, PACK: tl.constexpr, LD: tl.constexpr
) -> tuple[Block, Block]:
    """Where a band's matrix lies in a (G, LD, LD) array, and which of its entries are stored there."""
    offsets = band.to(tl.int64) * (PACK * LD * LD) + entries(rows, columns % LD, LD)
    member = rows // LD
    stored = (member < PACK) & (band * PACK + member < groups)
    return offsets, stored[:, None] & (member[:, None] == (columns // LD)[None, :])
