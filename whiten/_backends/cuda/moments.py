"""The mean and covariance of each group, in one pass over the activation and a deterministic reduction."""

import triton
import triton.language as tl

from ..._core import problem
from .activations import Axes, input_axes, load_tile
from .primitives import (
    TILE,
    Block,
    Pointer,
    Scalar,
    band_channels,
    band_entries,
    entries,
    follow_previous_kernel,
    gram_tile,
    kernel,
    lopsided_gram,
)

SHIFT_SAMPLES = tl.constexpr(problem.SHIFT_SAMPLES)


@triton.jit
def _shift(x: Pointer, axes: Axes, channel: Block, exists: Block) -> Block:
    """A point near the mean, the same in every program, and exactly the value of a constant channel."""
    sample = (tl.arange(0, SHIFT_SAMPLES).to(tl.int64) * (axes[0] - 1) // (SHIFT_SAMPLES - 1)).to(tl.int32)
    # Transposed, or Triton imposes this gather's scalar layout, and its bank conflicts, on the caller's loop.
    values = tl.trans(load_tile(x, axes, sample, channel, exists, 0))
    # Between the extremes, so that equal values give that value whatever their sum rounds to.
    mean = tl.sum(values, 1) * (1 / SHIFT_SAMPLES)
    mean = tl.minimum(tl.maximum(mean, tl.min(values, 1)), tl.max(values, 1))
    # In the input's dtype, so that x − shift has few enough bits for a split product to be exact.
    return mean.to(x.dtype.element_ty).to(tl.float32)


@kernel
def partial_moments(
    x: Pointer,
    shift: Pointer,
    partial_products: Pointer,  # (splits, tiles, TILE, TILE)
    partial_sums: Pointer,  # (splits, bands · TILES, TILE)
    outer: Scalar,
    channels: Scalar,
    inner: Scalar,
    stride_outer: Scalar,
    stride_channel: Scalar,
    stride_inner: Scalar,
    RUN: tl.constexpr,
    SIZE: tl.constexpr,
    PACK: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One tile of E[(x − shift)(x − shift)ᵀ], over every `splits`-th sample block. Grid: (tiles, splits)."""
    follow_previous_kernel(OVERLAP)
    tile, split = tl.program_id(0), tl.program_id(1)
    band, i, j = tile // (TILES * TILES), tile // TILES % TILES, tile % TILES
    if i > j:
        return
    axes = input_axes(outer, inner, stride_outer, stride_channel, stride_inner, RUN)
    samples, lane = axes[0], tl.arange(0, TILE)
    rows, row_exists = band_channels(band, i * TILE + lane, channels, SIZE, PACK)
    columns, column_exists = band_channels(band, j * TILE + lane, channels, SIZE, PACK)
    row_shift = _shift(x, axes, rows, row_exists)
    if TILES > 1:
        column_shift = _shift(x, axes, columns, column_exists)

    products = tl.zeros((TILE, TILE), tl.float32)
    sums = tl.zeros((BLOCK, TILE), tl.float32)
    for start in range(split * BLOCK, samples, tl.num_programs(1) * BLOCK):
        sample = start + tl.arange(0, BLOCK)
        a = load_tile(x, axes, sample, rows, row_exists, RUN) - row_shift[None, :]
        a = tl.where((sample < samples)[:, None], a, 0.0)
        if TILES > 1:  # zeros in `a` are enough to drop the samples past the end
            b = load_tile(x, axes, sample, columns, column_exists, RUN) - column_shift[None, :]
            products += gram_tile(a, b, PRECISION)
        else:
            products += lopsided_gram(a, PRECISION)
        sums += a
    if TILES == 1:
        products = 0.5 * products + 0.5 * tl.trans(products)

    share = tl.div_rn(1.0, samples.to(tl.float32))  # now, since the whole sum could overflow
    slot = split.to(tl.int64) * tl.num_programs(0) + tile
    tl.store(partial_products + slot * (TILE * TILE) + entries(lane, lane, TILE), products * share)
    if i == j:
        tl.store(partial_sums + slot // TILES * TILE + lane, tl.sum(sums, 0) * share)
        if split == 0:
            tl.store(shift + rows, row_shift, row_exists)


@kernel
def reduce_moments(
    partial_products: Pointer,
    partial_sums: Pointer,
    cov: Pointer,
    delta: Pointer,
    count: Pointer,
    samples: Scalar,
    splits: Scalar,
    channels: Scalar,
    SIZE: tl.constexpr,
    PACK: tl.constexpr,
    TILES: tl.constexpr,
    LD: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds the partial moments in a fixed order, and centres them. Grid: (tiles, TILE / ROWS)."""
    follow_previous_kernel(OVERLAP)
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    band, i, j = tile // (TILES * TILES), tile // TILES % TILES, tile % TILES
    if i > j:
        return
    lane, strip = tl.arange(0, TILE), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    products = tl.zeros((SPLITS, ROWS, TILE), tl.float32)
    row_sums = tl.zeros((SPLITS, ROWS), tl.float32)
    column_sums = tl.zeros((SPLITS, TILE), tl.float32)
    for start in range(0, splits, SPLITS):
        split = (start + tl.arange(0, SPLITS)).to(tl.int64)
        present = split < splits
        at_tile = partial_products + (split * tiles + tile) * (TILE * TILE)
        products += tl.load(
            at_tile[:, None, None] + entries(strip, lane, TILE)[None], present[:, None, None], 0.0
        )
        at_band = (partial_sums + (split * (tiles // TILES) + band * TILES) * TILE)[:, None]
        row_sums += tl.load(at_band + (i * TILE + strip)[None, :], present[:, None], 0.0)
        column_sums += tl.load(at_band + (j * TILE + lane)[None, :], present[:, None], 0.0)

    rows, columns = i * TILE + strip, j * TILE + lane
    row_delta = tl.sum(row_sums, 0)
    centred = tl.sum(products, 0) - row_delta[:, None] * tl.sum(column_sums, 0)[None, :]
    upper, stored = band_entries(band, rows, columns, channels // SIZE, PACK, LD)
    tl.store(cov + upper, centred, stored & (rows[:, None] <= columns[None, :]))
    lower, stored_too = band_entries(band, columns, rows, channels // SIZE, PACK, LD)
    tl.store(cov + lower, tl.trans(centred), stored_too & (columns[:, None] > rows[None, :]))
    if i == j:
        channel, exists = band_channels(band, rows, channels, SIZE, PACK)
        tl.store(delta + channel, row_delta, exists)
    tl.store(count, samples * 1.0, (tile == 0) & (tl.program_id(1) == 0))
