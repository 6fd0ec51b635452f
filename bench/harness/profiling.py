"""What a function allocates, what it saves for backward, and where its time goes."""

import itertools
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from . import internals
from .rows import Figure, Row
from .timing import Work, synchronize

Event = dict[str, Any]

_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LEAST_SHARE = 0.002  # of the time, for one of PyTorch's operators to get a row of its own


def trace(work: Work, device: torch.device, *, memory: bool = False) -> list[Event]:
    """The profiler's events for one call, in order of time."""
    if device.type == "cpu":  # Or the profiler logs its start, its stop, and the lack of a GPU as an error.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
    synchronize(device)
    with profile(activities=activities, profile_memory=memory, acc_events=True) as profiler:
        work()
        synchronize(device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text(encoding="utf-8", errors="replace"))["traceEvents"]
    return sorted((event for event in events if "ts" in event), key=lambda event: float(event["ts"]))


def peak_bytes(work: Work, device: torch.device) -> int | None:
    """The most tensor memory that a call holds beyond what existed before it; None where torch cannot say."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type == "cpu":
        events = trace(work, device, memory=True)
        changes = (event["args"]["Bytes"] for event in events if event.get("name") == "[memory]")
        return max(itertools.accumulate(changes, initial=0))
    return None


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    """The memory behind some tensors, counting views of one storage once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def saved_bytes(forward: Work) -> int:
    """The memory that autograd keeps for the backward."""
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    return storage_bytes(saved)


def parts(case: str, work: Work, device: torch.device, calls: int) -> list[Row]:
    """A call's time in each kernel on a GPU, and elsewhere in each of our stages and PyTorch's operators."""

    def repeated() -> None:
        for _ in range(calls):
            work()

    with internals.profiled(device):
        work()
        events = trace(repeated, device)
    return list(tally(case, _kernels(events) if device.type == "cuda" else _outermost(events), calls))


def tally(case: str, events: Iterable[Event], calls: int) -> Iterator[Row]:
    """In the order in which the parts first ran."""
    by_name: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        name = event["name"].removeprefix("void ").replace("(anonymous namespace)::", "")
        by_name[name.partition("(")[0][:70]].append(event)
    if not by_name:
        raise RuntimeError("the profiler saw nothing; on a GPU it needs CUPTI, and no other profiler")
    by_name["all"] = list(itertools.chain(*by_name.values()))
    total = sum(event["dur"] for event in by_name["all"])
    for name, runs in by_name.items():
        microseconds = sum(event["dur"] for event in runs)
        figures = {
            "Calls": Figure(len(runs) / calls, "count"),
            "Time": Figure(microseconds * 1e-6 / calls, "s"),
            "Share": Figure(microseconds / total, "%"),
        }
        for title, key in (("Registers", "registers per thread"), ("Shared bytes", "shared memory")):
            if name != "all" and key in runs[0].get("args", ()):
                figures[title] = Figure(runs[0]["args"][key], "count")
        if microseconds >= _LEAST_SHARE * total or not name.startswith("aten::"):
            yield Row("profile", {"Profile": case, "Part": name}, figures)


def _kernels(events: Iterable[Event]) -> Iterator[Event]:
    return (event for event in events if event.get("cat") in _ON_THE_GPU)


def _outermost(events: Iterable[Event]) -> Iterator[Event]:
    busy_until = 0.0
    for event in events:
        if event.get("name", "").startswith(("aten::", internals.STAGE_PREFIX)) and event["ts"] >= busy_until:
            busy_until = event["ts"] + event["dur"]
            yield event
