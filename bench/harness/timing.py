"""Time several functions side by side, and say how far the result can be trusted."""

import contextlib
import gc
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch

from .rows import Figure

Work = Callable[[], object]
Setting = Callable[[], AbstractContextManager[Any]]
Key = TypeVar("Key", bound=Hashable)

# With fewer rounds, even the whole range of the samples holds their true median less than 95% of the time.
FEWEST_ROUNDS = 6
# Each look at the samples is one more chance to stop on noise. Five looks at 99% keep that within 5%.
LOOKS, CONFIDENCE_OF_A_LOOK = (16, 32, 64, 128, 256), 0.99
FLUSHED_BYTES = 256 * 2**20  # as in `triton.testing.do_bench`: several times any card's L2 cache


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def interleave(
    works: Mapping[Key, Work],
    device: torch.device,
    *,
    seconds: float,
    whole_steps: bool = False,
    settings: Mapping[Key, Setting] | None = None,
    undecided: Callable[[dict[Key, list[float]]], list[Key]] | None = None,
    show: Callable[[str], None] = lambda text: None,
) -> dict[Key, list[float]]:
    """Seconds per call of each function, one sample a round. The functions must have been warmed up.

    A sample is the mean of a burst of calls, under the function's entry in `settings`. Every round has a new
    order, so that a drift in the machine's speed falls on all alike. On a GPU each call finds the L2 cache
    flushed, except that `whole_steps` of training follow one another as they do in a real run.
    After each of `LOOKS` rounds, only the functions that `undecided` names go on.
    """
    time_burst, burst = partial(time_in_a_row, device=device), 0.1 if whole_steps else 0.03
    if device.type == "cuda" and not whole_steps:
        cache = torch.empty(FLUSHED_BYTES // 4, dtype=torch.int32, device=device)
        time_burst, burst = partial(time_cold, flush=cache.zero_), 0.003
    samples: dict[Key, list[float]] = {key: [] for key in works}
    calls = dict.fromkeys(works, 1)
    order, shuffler, start = list(works), random.Random(0), time.perf_counter()
    for done in itertools.count():
        if undecided and done in LOOKS:
            order = [key for key in undecided(samples) if key in order]
        elapsed = time.perf_counter() - start
        if not order or (done >= FEWEST_ROUNDS and elapsed >= seconds):
            break
        show(f"round {done + 1}, {elapsed:.0f} of about {seconds:.0f} s")
        shuffler.shuffle(order)
        for key in order:
            with (settings or {}).get(key, contextlib.nullcontext)(), contextlib.ExitStack() as cleanup:
                gc.disable()
                cleanup.callback(gc.enable)
                while (took := time_burst(works[key], calls[key])) < min(burst, seconds) and not done:
                    calls[key] *= 2
            samples[key].append(took / calls[key])
    return samples


def time_in_a_row(work: Work, calls: int, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return time.perf_counter() - start


def time_cold(work: Work, calls: int, flush: Work) -> float:
    """Each call counts for the longer of the device's time and the host's, which is what training pays.

    The events alone would miss whatever the host gets done while the device is still flushing.
    """
    total, begun, ended = 0.0, torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(calls):
        flush()
        begun.record()
        start = time.perf_counter()
        work()
        on_the_host = time.perf_counter() - start
        ended.record()
        ended.synchronize()
        total += max(on_the_host, begun.elapsed_time(ended) / 1e3)
    return total


def median(samples: Sequence[float]) -> Figure:
    q1, middle, q3 = statistics.quantiles(samples, n=4, method="inclusive")
    return Figure(middle, "s", quartiles=(q1, q3))


def passes(forward: Sequence[float], both: Sequence[float]) -> dict[str, Figure]:
    backward = Figure(statistics.median(both) - statistics.median(forward), "s")
    return {"Forward": median(forward), "Backward": backward, "Both": median(both)}


def ratio(samples: Sequence[float], baseline: Sequence[float], confidence: float = 0.95) -> Figure:
    """The median of the ratios within each round that both took part in.

    The interval is the sign test's, which assumes nothing about the shape of the noise.
    """
    ratios = sorted(sample / base for sample, base in zip(samples, baseline, strict=False))
    n = len(ratios)
    tails = itertools.accumulate(2 * math.comb(n, k) / 2**n for k in range(n))
    rank = sum(1 for _ in itertools.takewhile(lambda chance: chance <= 1 - confidence, tails))
    if not rank:
        raise ValueError(f"{n} rounds are too few for a {confidence:.0%} interval")
    return Figure(statistics.median(ratios), "×", (ratios[rank - 1], ratios[-rank]))


class GraphReplay:
    """A function captured once as a CUDA graph; each call replays it."""

    def __init__(self, work: Work) -> None:
        self._work = work  # The graph holds only addresses; this keeps the tensors at them alive.
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        # Warm up on the stream that captures, because cuBLAS sets up its workspace per stream.
        with torch.cuda.stream(stream):
            for _ in range(3):
                work()
            with torch.cuda.graph(self._graph, stream=stream):
                work()
        self()

    def __call__(self) -> None:
        self._graph.replay()
