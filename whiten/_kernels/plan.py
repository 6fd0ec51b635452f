"""Which kernels one forward launches, on what grids, and the scratch memory that they need."""

import math
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from .._layout import Strides
from .._problem import ITER_NORM, RUNNING, TILE, Problem, Rates, Sections
from . import apply, moments, sample_side, solve_fixed, solve_iter_norm, solve_swbn
from .launch import Batch, Launch, Operand, launch
from .tiles import TILES, Tile

TENSORS = ("x", "y", "weight", "bias", "mean", "matrix", "var", "alpha_on_device", "state", "scratch")
RATES = Rates._fields

_SMALL_PRODUCT = 256  # the largest order at which no multiprocessor gets a second 32 × 32 tile
_MEDIUM_PRODUCT = 512  # the largest order at which 64 × 64 tiles would leave multiprocessors idle
_ELEMENTWISE = Tile(block=TILE, warps=8, stages=1, precision="")
_CENTRE = Tile(block=256, warps=8, stages=1, precision="")
_REDUCE = Tile(block=0, warps=4, stages=1, precision="")


def _run_length(inner: int, strides: Strides) -> int:
    """How many samples one aligned access can take, up to 16 bytes of halves. 0 where channels come last."""
    if inner == 1:
        return 0
    return math.gcd(inner, *strides[:2], 8) if strides[2] == 1 else 1


class Plan:
    """`moments` runs first, and `rest` after the ranks have merged them. Without ranks, all is in `rest`."""

    def __init__(
        self,
        problem: Problem,
        strides: Strides,
        dtype: torch.dtype,
        running: bool,
        dense: bool,
        multiprocessors: int,
        overlap: bool,
    ) -> None:
        self._problem, self._multiprocessors = problem, multiprocessors
        self._suffix = "_bfloat16" if dtype == torch.bfloat16 else ""
        settings, layout, size = problem.settings, problem.layout, problem.size
        self._matrices = (problem.groups, problem.ld, problem.ld)
        self._tiles = cdiv(size, TILE)
        pack = max(TILE // size, 1)
        self._bands = cdiv(problem.groups, pack)
        run = _run_length(layout.inner, strides)
        pitches = layout.channels, strides[0], pack * size
        self._vectors = run >= 4 if run else strides[1] == 1 and math.gcd(*pitches) % 16 == 0
        self._scratch: dict[str, tuple[int, ...]] = {}
        self._known: dict[str, Any] = {
            **{name: Operand(name) for name in (*TENSORS, *RATES, *problem.state.shapes)},
            **dict(zip(("stride_outer", "stride_channel", "stride_inner"), strides, strict=True)),
            "outer": layout.outer, "channels": layout.channels, "inner": layout.inner,
            "samples": problem.samples, "groups": problem.groups, "ld": problem.ld, "T": settings.T,
            "SIZE": size, "PACK": pack, "TILES": self._tiles, "LD": problem.ld, "WIDTH": problem.width,
            "RUN": run, "DENSE": dense, "FROBENIUS": settings.criterion == "fro",
            "OVERLAP": overlap, "cov": None, "U": None, "D": None, "F": None, "V": None,
        }  # fmt: skip

        if problem.sample_side:
            first, second = [], self._sample_side(running)
        else:
            first = [] if settings.solver == RUNNING else self._moments()
            second = [*self._solve(), *self._apply()]
        if not settings.process_group:
            first, second = [], first + second

        self.scratch = Sections(**self._scratch)
        bindings = {name: (place, 0) for place, name in enumerate((*TENSORS, *RATES))}
        for flat, sections in (("state", problem.state), ("scratch", self.scratch)):
            bindings |= {name: (TENSORS.index(flat), 4 * start) for name, start in sections.offsets.items()}
        self.moments, self.rest = Batch(first, bindings), Batch(second, bindings)

    def _reserve(self, **shapes: tuple[int, ...]) -> None:
        self._scratch |= shapes
        self._known |= {name: Operand(name) for name in shapes}

    def _launch(self, kernel: Any, grid: tuple[int, ...], tile: Tile, **overrides: Any) -> Launch:
        return launch(kernel, grid, tile, self._known, **overrides)

    def _tiled(self, kernel: Any, tile: Tile, jobs: int = 1, **overrides: Any) -> Launch:
        """One program for each tile of each group's ld × ld matrix, and for each job."""
        programs = self._problem.groups * cdiv(self._problem.ld, tile.block) ** 2
        return self._launch(kernel, (programs, jobs), tile, **overrides)

    def _streaming_tile(self, name: str, scalar_block: int) -> Tile:
        """Without vector accesses a thread holds an address for each element, and a full tile spills."""
        tile = TILES[name + self._suffix]
        if self._vectors:
            return tile
        return tile._replace(block=scalar_block, stages=1, programs=2 * tile.programs)

    def _splits(self, tile: Tile, tiles: int) -> int:
        return min(self._most_splits(tile, tiles), cdiv(self._problem.samples, tile.block))

    def _most_splits(self, tile: Tile, tiles: int) -> int:
        """How many ways to split the samples, so that `tiles` tiles fill the GPU once."""
        return max(tile.programs * self._multiprocessors // tiles, 1)

    def _moments(self) -> list[Launch]:
        self._reserve(cov=self._matrices)
        if self._problem.samples == 0:
            return []
        tile, across = self._streaming_tile("moments", 32), self._tiles
        if across > 1:  # a program then holds two blocks of samples
            tile = tile._replace(block=min(tile.block, 32))
        tiles, working = self._bands * across**2, self._bands * across * (across + 1) // 2
        splits = self._splits(tile, working)
        self._reserve(
            partial_products=(splits, tiles, TILE, TILE), partial_sums=(splits, tiles // across, TILE)
        )
        # A program adds TILE rows at a time: one row of many splits, or many rows of a few.
        at_once = min(next_power_of_2(self._most_splits(tile, working)), TILE)
        return [
            self._launch(moments.partial_moments, (tiles, splits), tile),
            self._launch(
                moments.reduce_moments,
                (tiles, at_once),
                _REDUCE,
                splits=splits,
                ROWS=TILE // at_once,
                SPLITS=at_once,
            ),
        ]

    def _apply(self) -> list[Launch]:
        if self._problem.samples == 0:
            return []
        tile = self._streaming_tile("apply", 16 if self._tiles == 1 else 32)
        tiles = self._bands * self._tiles
        if self._tiles == 1:
            return [self._launch(apply.apply, (tiles, self._splits(tile, tiles)), tile)]
        return [self._launch(apply.apply_tiled, (tiles * cdiv(self._problem.samples, tile.block),), tile)]

    def _solve(self) -> list[Launch]:
        problem, settings = self._problem, self._problem.settings
        small = problem.size <= TILE
        block = max(next_power_of_2(min(problem.size, TILE)), 16)  # the least that `tl.dot` takes
        whole = TILES["whole"]._replace(block=block, warps=min(TILES["whole"].warps, block // 16))
        if settings.solver == ITER_NORM and small:
            return [self._tiled(solve_iter_norm.iter_norm_whole, whole)]
        if settings.solver == ITER_NORM:
            return [
                self._tiled(solve_iter_norm.iter_norm_start, _ELEMENTWISE),
                *self._newton_schulz(self._product_tile(problem.size), difference=False),
                self._tiled(solve_iter_norm.iter_norm_finish, _ELEMENTWISE, last=max(settings.T - 1, 0)),
            ]
        if settings.criterion and small:
            return [self._tiled(solve_swbn.swbn_whole, whole)]
        return [
            *(self._swbn_step() if settings.criterion else []),
            self._tiled(solve_fixed.fixed_matrix, whole),
        ]

    @staticmethod
    def _product_tile(order: int) -> Tile:
        if order <= _SMALL_PRODUCT:
            return TILES["small_product"]
        return TILES["medium_product" if order <= _MEDIUM_PRODUCT else "large_product"]

    def _newton_schulz(self, tile: Tile, difference: bool) -> list[Launch]:
        """Step 0 has no product for P or U, and the last step needs no Q, M or D."""
        launches, T = [], self._problem.settings.T
        for k in range(T):
            first_job = 0 if k + 1 < T else 1
            jobs = (2 + difference if k > 0 else 1) - first_job
            if jobs > 0:
                launches.append(
                    self._tiled(solve_iter_norm.iter_norm_squares, tile, jobs, k=k, first_job=first_job)
                )
            if k + 1 < T:
                launches.append(self._tiled(solve_iter_norm.iter_norm_cubes, tile, 1 + difference, k=k))
        return launches

    def _swbn_step(self) -> list[Launch]:
        problem, tile = self._problem, self._product_tile(self._problem.size)
        norms = (problem.ld // tile.block) ** 2
        self._reserve(R=self._matrices, old=self._matrices, WR=self._matrices, norms=(problem.groups, norms))
        R, old, WR = Operand("R"), Operand("old"), Operand("WR")
        E, change = R, Operand("K")  # R is dead by then, and K is not yet written
        right = WR if problem.settings.criterion == "fro" else old
        return [
            self._tiled(solve_swbn.swbn_start, _ELEMENTWISE),
            self._tiled(solve_swbn.swbn_product, tile, a=old, b=R, result=WR, norms=None),
            self._tiled(solve_swbn.swbn_product, tile, a=WR, b=old, result=E),
            self._tiled(solve_swbn.swbn_product, tile, a=E, b=right, result=change, norms=None),
            self._tiled(solve_swbn.swbn_finish, _ELEMENTWISE, change=change, NORMS=norms),
        ]

    def _sample_side(self, running: bool) -> list[Launch]:
        groups, ld, width = self._problem.state.shapes["K"]
        strips = groups * width // sample_side.STRIP.value
        self._known["Xc"] = Operand("K")
        self._reserve(variances=(strips,))
        if running:
            self._reserve(U=(2, *self._matrices), D=(2, *self._matrices))
            self._reserve(F=self._matrices, V=(groups, ld, width))
        # Chosen by the width alone, so that a new batch size compiles nothing.
        small, wide = TILES["small_product"], self._product_tile(max(width, _MEDIUM_PRODUCT))
        applying = groups * (ld // wide.block) * (width // wide.block), 1 + running
        launches = [
            self._launch(sample_side.centre, (strips,), _CENTRE),
            self._tiled(sample_side.gram, small),
            *self._newton_schulz(small, difference=running),
            self._launch(sample_side.apply_to_samples, applying, wide),
        ]
        if running:
            launches.append(
                self._launch(sample_side.update_running, (groups * (width // wide.block) ** 2,), wide)
            )
        return launches
