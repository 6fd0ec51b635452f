"""What Triton's compiler reports of each kernel: registers, spills and shared memory. No GPU is needed."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import multiprocessing
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import triton

from . import offline
from .kernel_path import Call
from .offline import Usage


class TritonCompiler:
    """Compiles in worker processes. They fill Triton's cache on disk, where a launch finds its kernel."""

    def __init__(self, capability: int, jobs: int) -> None:
        if triton.knobs.runtime.interpret:
            raise SystemExit("error: Triton compiles nothing while TRITON_INTERPRET is set")
        self._capability = capability
        self._pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))

    def __enter__(self) -> TritonCompiler:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def usage(self, plans: Sequence[Sequence[Call]]) -> list[list[Usage | str]]:
        """For each call of each plan, what its kernel uses, or why it does not compile."""
        # A plan repeats a kernel for each iteration. Those calls go to one worker, which compiles it once.
        tasks: dict[tuple[int, str], list[Call]] = defaultdict(list)
        for index, calls in enumerate(plans):
            for call in calls:
                tasks[index, call.kernel].append(_by_name(call))
        done = self._pool.map(functools.partial(_compile, self._capability), tasks.values())
        found = dict(zip(tasks, map(iter, done), strict=True))
        return [[next(found[index, call.kernel]) for call in calls] for index, calls in enumerate(plans)]


def _by_name(call: Call) -> Call:
    """A kernel cannot be pickled, but its name can."""
    name = call.launch.kernel.fn.__module__, call.kernel
    return call._replace(launch=call.launch._replace(kernel=name))


def _compile(capability: int, calls: Sequence[Call]) -> list[Usage | str]:
    results: list[Usage | str] = []
    for launch, dtypes in calls:
        module, name = launch.kernel
        launch = launch._replace(kernel=getattr(importlib.import_module(module), name))
        try:
            results.append(_usage(offline.compile_launch(launch, dtypes, capability)))
        except Exception as error:  # Each of Triton's stages has an error of its own.
            results.append(f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}")
    return results


_usage = functools.cache(offline.usage)
