"""Time candidate tiles for the kernels, and print the table of tiles with the best ones.

The table is that of whiten/_backends/cuda/tiles.py.

Each entry is timed on the benchmark cases that use it, as whole forwards replayed from a CUDA graph. The
search tries every tile that differs from the best so far in one field, combines the changes that gained, and
goes on until none does. A tile is rejected if it spills, needs more shared memory than every supported card
has, or misses the accuracy bound against the float64 reference. The CUDA backward's two tiles are timed last.
No source file is changed.
"""

import copy
import dataclasses
import functools
import inspect
import itertools
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from harness import cases, cli, internals, offline, timing, variants
from harness.cases import Case
from harness.internals import TILE, TILES, Tile, backward_tile, forward_tile
from harness.offline import Usage
from harness.rows import Figure, Row
from harness.timing import Setting
from torch import Tensor, nn

MAX_SHARED_BYTES = 99 * 1024  # One table serves all cards, and sm_86 and sm_89 have the least.
FLOAT32_ERROR = 1e-5
CHECKED_BUFFERS = ("running_mean", "running_cov", "running_var", "whitening")
LEAST_GAIN = 0.01  # Less may be noise, and is no reason to leave a tile that the tests have run.


class Card(NamedTuple):
    multiprocessors: int = 132  # an H100's
    capability: int = 90


class Workload(NamedTuple):
    layer: str
    case: Case
    card: Card

    def launches(self, entry: str, tile: Tile) -> tuple[list[Any], internals.Dtypes]:
        with forward_tile(entry, tile):
            layer = variants.module(self.layer, self.case, len(self.case.shape))
            return internals.forward_launches(layer, self.case.empty(), *self.card)

    def users(self, entry: str) -> dict[int, str]:
        """The launches that use an entry, by their place, with their kernels' names."""
        launches, _ = self.launches(entry, TILES[entry]._replace(stages=-1))
        return {
            i: each.kernel.fn.__name__ for i, each in enumerate(launches) if each.options["num_stages"] < 0
        }

    def usage(self, entry: str, tile: Tile) -> list[Usage | str]:
        """What those launches use with this tile, or why they do not compile. The others get compiled too."""
        launches, dtypes = self.launches(entry, tile)
        try:
            kernels = [offline.compile_launch(each, dtypes, self.card.capability) for each in launches]
        except Exception as error:  # Each of Triton's stages has an error of its own.
            return [f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"]
        return [offline.usage(kernels[place]) for place in self.users(entry)]

    def __str__(self) -> str:
        return f"{self.layer} {self.case.name}"


@dataclasses.dataclass
class Trial:
    tile: Tile
    usage: Usage
    rejected: str  # the reason, if there is one
    seconds: list[float] = dataclasses.field(default_factory=list)  # on each workload
    time: float = 1.0  # the geometric mean of those, over that of the round's first finisher

    def row(self, title: str) -> Row:
        titles = "Registers", "Spilled bytes", "Shared bytes"
        figures = {name: Figure(count, "count") for name, count in zip(titles, self.usage, strict=True)}
        if self.rejected or self.seconds:
            figures["Relative time, or why rejected"] = Figure(self.rejected or self.time, "×")
        return Row("tiles", {"Entry": title, "Tile": spelled(self.tile)}, figures)


def choices(entry: str, tile: Tile) -> dict[str, Sequence[Any]]:
    """The values that the kernels allow in each field of an entry."""
    precisions = ("tf32x3", "ieee", *(["bf16x3"] if entry.endswith("bfloat16") else []))
    if entry == "whole":  # Its block is the group's size, and its loop loads nothing.
        return {"warps": (2, 4), "precision": precisions}
    # Matrices are padded to a multiple of TILE and read without a mask, so their tiles have to divide it.
    dividing = (TILE // 4, TILE // 2, TILE)
    return {
        "block": (32, 64, 128) if tile.programs else dividing,
        "warps": (1, 2, 4),
        "stages": (1, 2, 3, 4, 5),
        "precision": precisions,
        "depth": dividing if tile.depth else (),
        "programs": (1, 2, 3, 4, 6) if tile.programs else (),
    }


def is_safe(tile: Tile) -> bool:
    """Triton has miscompiled chained products of 64 rows with 8 warps."""
    return tile.warps < 8 or tile.block > 64 or tile.layers > 1


def neighbours(entry: str, tile: Tile) -> list[Tile]:
    found = [
        tile._replace(**{name: value}) for name, values in choices(entry, tile).items() for value in values
    ]
    # A warp takes 16 rows, so a new block also gets a try with the warps that suit it.
    found += [tile._replace(block=rows, warps=rows // 16) for rows in choices(entry, tile).get("block", ())]
    if entry.endswith("product"):  # Or a warp takes a layer of the sum.
        found = [other._replace(layers=other.warps) if tile.layers > 1 else other for other in found]
        found += [tile._replace(layers=layers, warps=layers) for layers in (4, 8)]
        found += [tile._replace(layers=1, warps=tile.block // 16)]
    return [other for other in dict.fromkeys(found) if other != tile and is_safe(other)]


def with_other_gains(winner: Tile, trials: Sequence[Trial]) -> list[Tile]:
    """The winner of a round with each other change that gained in it: a few tiles, and the likeliest."""
    start = trials[0].tile
    return [
        Tile._make(
            new if new != old else won for old, new, won in zip(start, trial.tile, winner, strict=True)
        )
        for trial in trials
        if trial.time < 1 - LEAST_GAIN
    ]


def unfit(usages: Sequence[Usage | str], allowed_spill: int) -> str:
    """Why the compiler's reports rule a tile out, or nothing."""
    for usage in usages:
        if isinstance(usage, str):
            return f"does not compile: {usage}"
        if usage.spilled_bytes > allowed_spill:
            return f"spills {usage.spilled_bytes} bytes"
        if usage.shared_bytes > MAX_SHARED_BYTES:
            return f"needs {usage.shared_bytes} bytes of shared memory"
    return ""


def most(usages: Sequence[Usage | str]) -> Usage:
    compiled = [usage for usage in usages if not isinstance(usage, str)]
    return Usage(*map(max, zip(Usage(0, 0, 0), *compiled, strict=True)))


class Bench:
    """One workload on the device, with its float64 results."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        layer, case, _ = workload
        self._device = device
        self._x, self._gradient = case.tensors(device)
        self._module = variants.module(layer, case, self._x.ndim).to(device)
        reference = copy.deepcopy(self._module).double()
        reference.fused = False  # type: ignore[assignment]
        # Rounded to float32, which adds a hundredth of the bound and halves what stays on the device.
        self._exact = {
            name: value.float()
            for name, value in self._results(reference, self._x.double(), self._gradient.double()).items()
        }

    @staticmethod
    def _results(module: nn.Module, x: Tensor, gradient: Tensor) -> dict[str, Tensor]:
        module = copy.deepcopy(module)
        module.momentum = 1.0  # type: ignore[assignment]  # so that the buffers show the float32 statistics
        x = x.detach().requires_grad_()
        y = module(x)
        buffers = {name: getattr(module, name) for name in CHECKED_BUFFERS if hasattr(module, name)}
        return {"y": y.detach(), "dx": torch.autograd.grad(y, x, gradient)[0], **buffers}

    def inaccuracy(self) -> str:
        """Which result misses its bound, or nothing. Half precision may cost twice its own rounding."""
        for name, value in self._results(self._module, self._x, self._gradient).items():
            exact = self._exact[name]
            error, rounding = (
                ((a - exact).norm() / exact.norm()).item() for a in (value, exact.to(value.dtype))
            )
            if not error <= max(FLOAT32_ERROR, 2 * rounding):
                return f"{name} has an error of {error:.1e}"
        return ""

    def race(self, settings: dict[Any, Setting], direction: str) -> dict[Any, float | str]:
        """Under each setting, the seconds that a call takes, or why it is rejected."""
        works, rejected = {}, {}
        for key, setting in settings.items():
            try:
                with setting(), internals.on_the_described_path(self._device):
                    if reason := self.inaccuracy():
                        rejected[key] = reason
                    else:
                        passes = variants.Passes.of(copy.deepcopy(self._module), self._x, self._gradient)
                        works[key] = timing.GraphReplay(getattr(passes, direction))
            except RuntimeError as fallback:
                rejected[key] = str(fallback)
        samples = timing.interleave(works, self._device, seconds=0.05 * len(works))
        return {key: statistics.median(times) for key, times in samples.items()} | rejected


class Sweep:
    """The search. It never changes `TILES`: each entry is tried with the others as the source has them."""

    def __init__(
        self,
        workloads: Sequence[Workload],
        in_parallel: Callable[..., Iterable[list[Usage | str]]],
        bench: Callable[[Workload], Bench],
    ) -> None:
        self._workloads, self._map = workloads, in_parallel
        self._bench = functools.cache(bench)
        self._tried: set[tuple[str, Tile]] = set()
        self.best = dict(TILES)
        self.unfinished: list[str] = []

    def users(self, entry: str) -> list[Workload]:
        """Where two layers would run the same kernels on one case, the first stands for both."""
        found: dict[tuple[Any, ...], Workload] = {}
        for workload in self._workloads:
            if kernels := workload.users(entry):
                found.setdefault((workload.case, *kernels.values()), workload)
        return list(found.values())

    def screen(self, entry: str, others: Sequence[Tile]) -> list[Trial]:
        """Compiles the best tile so far, and only then its rivals, which share its other kernels."""
        best, users = self.best[entry], self.users(entry)

        def start(tile: Tile) -> Iterator[Usage | str]:
            self._tried.add((entry, tile))
            return itertools.chain.from_iterable(self._map(methodcaller("usage", entry, tile), users))

        usages = {best: list(start(best))}
        usages |= {tile: list(found) for tile, found in {tile: start(tile) for tile in others}.items()}
        # Should the tile in use spill, those that spill no more than it stay in the race.
        allowed_spill = most(usages[best]).spilled_bytes
        return [Trial(tile, most(found), unfit(found, allowed_spill)) for tile, found in usages.items()]

    def improve(self, entry: str, others: Sequence[Tile]) -> list[Trial]:
        """One round."""
        trials = self.screen(entry, others)
        for workload in self.users(entry):
            racing = {trial.tile: trial for trial in trials if not trial.rejected}
            settings: dict[Any, Setting] = {t: functools.partial(forward_tile, entry, t) for t in racing}
            for tile, outcome in self._bench(workload).race(settings, "forward").items():
                if isinstance(outcome, str):
                    racing[tile].rejected = f"{outcome} on {workload}"
                else:
                    racing[tile].seconds.append(outcome)

        finishers = [trial for trial in trials if not trial.rejected]
        if finishers:
            means = [statistics.geometric_mean(trial.seconds) for trial in finishers]
            for trial, mean in zip(finishers, means, strict=True):
                trial.time = mean / means[0]
            winner = min(finishers, key=lambda trial: trial.time)
            if trials[0].rejected or winner.time < 1 - LEAST_GAIN:
                self.best[entry] = winner.tile
        return trials

    def rounds(self, entries: Sequence[str], seconds: float) -> Iterator[tuple[str, list[Trial]]]:
        """Each entry has its turn before any has a second. No round starts after `seconds`."""
        deadline = time.monotonic() + seconds
        self.unfinished = list(entries)
        while self.unfinished and time.monotonic() < deadline:
            entry = self.unfinished.pop(0)
            before = self.best[entry]
            others = self._untried(entry, neighbours(entry, before))
            while others and time.monotonic() < deadline:
                trials = self.improve(entry, others)
                yield entry, trials
                others = self._untried(entry, with_other_gains(self.best[entry], trials))
            if others or self.best[entry] != before:
                self.unfinished.append(entry)

    def _untried(self, entry: str, candidates: Sequence[Tile]) -> list[Tile]:
        return [t for t in dict.fromkeys(candidates) if (entry, t) not in self._tried and is_safe(t)]

    def backward_tiles(self) -> Iterator[Row]:
        """Only wide groups have a tiled backward. Tile 0 is the one that csrc/cuda/plan.cu chooses."""
        titles = {32: "Tile 32", 64: "Tile 64", 0: "As chosen"}
        settings: dict[Any, Setting] = {
            title: functools.partial(backward_tile, t) for t, title in titles.items()
        }
        for workload in self._workloads:
            if workload.case.features > TILE * workload.case.groups:
                times = self._bench(workload).race(settings, "both")
                figures = {title: Figure(time, "s") for title, time in times.items()}
                yield Row("backward_tiles", {"Forward plus backward": str(workload)}, figures)


def spelled(tile: Tile) -> str:
    given = {name: value for name, value in tile._asdict().items() if value != Tile._field_defaults.get(name)}
    return f"Tile({', '.join(f'{name}={value!r}' for name, value in given.items())})".replace("'", '"')


def source(table: dict[str, Tile]) -> str:
    """The statement that defines `TILES`, comments and all, with these tiles in it."""
    statement = "TILES = " + inspect.getsource(internals.tiles).partition("\nTILES = ")[2]
    return re.sub(
        r'"(\w+)": Tile\(.*\)', lambda found: f'"{found[1]}": {spelled(table[found[1]])}', statement
    )


def tune(sweep: Sweep, entries: Sequence[str], seconds: float, add: Callable[[list[Row]], None]) -> None:
    """Adds each round to the record at once, since a kernel that faults ends the process."""
    last_rounds = {}
    for index, (entry, trials) in enumerate(sweep.rounds(entries, seconds), 1):
        add([trial.row(f"{entry}, round {index}") for trial in trials])
        last_rounds[entry] = trials
    add([Row("best_tiles", {"Entry": e}, {"Tile": Figure(spelled(sweep.best[e]))}) for e in entries])
    print("", source(sweep.best), sep="\n", flush=True)
    if sweep.unfinished:
        print(f"\nTime ran out before these were settled: {' '.join(sweep.unfinished)}")
    add(list(sweep.backward_tiles()))
    if failed := [entry for entry, trials in last_rounds.items() if all(t.rejected for t in trials)]:
        sys.exit(f"error: every tile was rejected, the one in use too, for: {' '.join(failed)}")


def main(argv: Sequence[str]) -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--entries", nargs="+", choices=TILES, default=list(TILES), metavar="NAME", help=" ".join(TILES))
    add("--cases", nargs="+", default=["*"], metavar="CASE", help="as in layers.py")
    add("--seconds", type=cli.seconds, default=200, help="no round starts after this long (default: 200)")
    add("--compile-only", action="store_true", help="list what the first round's tiles use; needs no GPU")
    add("--jobs", type=cli.at_least(1), default=min(os.cpu_count() or 1, 16), help="compilers at once")
    args = parser.parse_args(argv)
    device, on_gpu = args.device, args.device.type == "cuda"
    try:
        selected = list(map(Case.parse, cases.select(args.cases, ["64x8"] if args.quick else cases.GPU)))
    except ValueError as error:
        sys.exit(f"error: {error}")
    if not args.compile_only and (not on_gpu or internals.is_portable(device)):
        sys.exit(f"error: timing needs a GPU's kernels, not {internals.describe(device)}; try --compile-only")

    card = Card()
    if on_gpu:
        found = torch.cuda.get_device_properties(device)
        card = Card(found.multi_processor_count, 10 * found.major + found.minor)
    run = cli.Run("tiles", argv, args, f"compiled for sm_{card.capability}")
    workloads = [Workload(layer, case, card) for case in selected for layer in variants.on_kernels(case)]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as compilers:
        sweep = Sweep(workloads, compilers.map, lambda workload: Bench(workload, device))
        entries = [entry for entry in args.entries if sweep.users(entry)]
        if unused := [entry for entry in args.entries if entry not in entries]:
            print(f"None of these cases uses: {' '.join(unused)}")
        if not args.compile_only:
            return tune(sweep, entries, args.seconds, run.add)
        for entry in entries:
            run.add(trial.row(entry) for trial in sweep.screen(entry, neighbours(entry, TILES[entry])))


if __name__ == "__main__":
    main(sys.argv[1:])
