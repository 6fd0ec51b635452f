"""All that the launch code asks of a GPU. The tests replace these functions to run the kernels on a CPU."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from ..._core import compat

_OLDEST_TRITON, _NEWEST_TESTED_TRITON = (3, 5), (3, 8)
_RELAXED_CAPTURE = 2  # a cudaStreamCaptureMode
_CUDA_12_DRIVER = """\
the driver supports CUDA {driver}, but the extension was built with CUDA {built}. \
Update the driver to 580 or newer, or install micromamba (conda and mamba take the same arguments), and in \
whiten's source folder run
    micromamba create -y -p ./build/cuda12 --override-channels -c conda-forge cuda-nvcc-impl cuda-version=12.8
    CUDA_HOME=$PWD/build/cuda12 pip install --force-reinstall --no-deps --no-cache-dir ."""


class Launching(NamedTuple):
    """How a series of kernels reaches the GPU; see csrc/cuda/plan.h."""

    overlap: bool = False
    replay: bool = False


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@functools.cache
def obstacle(device: torch.device) -> str:
    """Why this NVIDIA GPU cannot run the kernels, with the remedy. Empty if it can."""
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"this GPU is sm_{major}{minor}; the kernels need sm_80 (A100, RTX 30) or newer"
    try:
        if (found := _triton_version()) < _OLDEST_TRITON:
            return f"Triton {found[0]}.{found[1]} is older than 3.5; upgrade torch, which brings it"
    except ImportError as error:
        return f"Triton cannot be imported ({error}); install the release that your torch asks for"
    try:
        native = extension()
    except ImportError as error:
        return (
            f"the CUDA extension cannot be imported ({error}); run `pip install .` without WHITEN_NO_CUDA, "
            "and start Python outside the checkout, which would hide the installed package"
        )
    if not (cause := native.probe(index(device))):
        return ""
    driver, built = (f"{version // 1000}.{version % 1000 // 10}" for version in native.cuda_versions())
    if driver.startswith("12.") and not built.startswith("12."):
        return _CUDA_12_DRIVER.format(driver=driver, built=built)
    return (
        f"the CUDA extension cannot run here ({cause}); update the driver, or reinstall with this "
        f"driver's own nvcc on PATH and TORCH_CUDA_ARCH_LIST={major}.{minor}"
    )


def extension() -> ModuleType:
    return importlib.import_module("whiten._C")


def _triton_version() -> tuple[int, ...]:
    return tuple(int(part) for part in importlib.import_module("triton").__version__.split(".")[:2])


def launches_directly() -> bool:
    """Launching a compiled kernel without Triton relies on its calling convention, which is not public."""
    return _triton_version() <= _NEWEST_TESTED_TRITON


def requested_launching() -> Launching:
    value = os.environ.get("WHITEN_LAUNCH") or "plain"
    ways = set() if value == "plain" else {way.strip() for way in value.split(",")}
    if not ways <= set(Launching._fields):
        raise ValueError(f'WHITEN_LAUNCH must be plain, overlap, replay or "overlap,replay", got {value!r}')
    return Launching("overlap" in ways, "replay" in ways)


def launching(device: int) -> Launching:
    overlap, replay = requested_launching()
    return Launching(overlap and can_overlap(device), replay)


@functools.cache
def multiprocessors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def can_overlap(device: int) -> bool:
    return extension().can_overlap(device)


current_stream = compat.current_stream


@contextlib.contextmanager
def aside(device: int) -> Iterator[None]:
    """For work that is no part of the user's step: it may wait for the GPU, and no CUDA graph records it."""
    with torch.cuda.device(device), contextlib.ExitStack() as stack:
        if mode := torch.cuda.get_sync_debug_mode():
            torch.cuda.set_sync_debug_mode(0)
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
        if torch.cuda.is_current_stream_capturing():
            exchange = extension().exchange_capture_mode
            stack.callback(exchange, exchange(_RELAXED_CAPTURE))
            stack.enter_context(torch.cuda.stream(_side_stream(device)))
        yield


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all probes, since each stream keeps a cuBLAS workspace and freed memory to itself.

    `device` is current. The stream that `torch.cuda.graph` captures is from the pool of the other priority.
    """
    return torch.cuda.Stream(priority=-1)


def bytes_in_use(device: int) -> int:
    return torch.cuda.memory_allocated(device)


@functools.cache
def identity(device: int) -> tuple[object, ...]:
    """The card and its driver."""
    card, module = torch.cuda.get_device_properties(device), Path("/proc/driver/nvidia/version")
    build = module.read_bytes() if module.is_file() else b""  # WSL has none
    return card.name, card.major, card.minor, card.multi_processor_count, extension().cuda_versions(), build
