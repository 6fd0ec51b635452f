"""Compiles a plan's kernels for a GPU that need not be present, and reports what they would use."""

import functools
import re
import subprocess
import tempfile
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from .internals import Dtypes, stand_ins


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


class _Driver:
    """All that Triton's JIT asks of a driver in order to compile."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> str:
        return f"sm_{self._capability}"  # only a key in the JIT's caches, apart from any real device's

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


def compile_launch(launch: Any, dtypes: Dtypes, capability: int) -> Any:
    """The kernel exactly as the JIT would specialise it. It stays in Triton's cache on disk."""
    with mock.patch("triton.runtime.jit.driver", mock.Mock(active=_Driver(capability))):
        return launch.kernel.warmup(*stand_ins(launch, dtypes), grid=launch.grid, **launch.options)


@functools.cache
def usage(kernel: Any) -> Usage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return Usage(found["REG"], found["STACK"] + found["LOCAL"], kernel.metadata.shared)
