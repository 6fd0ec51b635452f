"""Compares each configuration of the kernels with the portable path on the user's GPU, once.

A compiler can get a kernel wrong for one card alone. The verdicts are kept on disk, under a key that holds
everything that goes into the machine code.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

import torch
import triton
from triton.compiler.compiler import get_cache_invalidating_env_vars

from ..._core.problem import Problem
from ..._core.stages import KernelFailure, Refusal
from . import failures, gpu
from .probe import Probe, probes_for

# What this process has learnt of each configuration. It is never evicted, or a kernel would fail again.
verdicts: dict[str, Refusal | None] = {}
crowded: dict[str, tuple[int, Refusal]] = {}  # the bytes that were in use when a probe found no room


def verify_kernels(problem: Problem) -> Refusal | None:
    """Why the kernels that this problem needs are not to be used, if they are not."""
    return next(filter(None, map(_verdict, probes_for(problem))), None)


def _verdict(probe: Probe) -> Refusal | None:
    device = gpu.index(probe.problem.device)
    configuration = repr((probe.kernels(), gpu.launching(device), gpu.identity(device)))
    if configuration in verdicts:
        return verdicts[configuration]
    # Each attempt that finds no room empties the allocator's cache, so a loop must not make one each step.
    in_use = gpu.bytes_in_use(device)
    if configuration in crowded and in_use >= crowded[configuration][0]:
        return crowded[configuration][1]
    try:
        verdicts[configuration] = _judge(probe, configuration, device)
    except torch.OutOfMemoryError as error:
        crowded[configuration] = in_use, failures.explain(error)._replace(lasts=False)
        return crowded[configuration][1]
    except KernelFailure as failure:  # the next process may find a compiler, so this is not kept on disk
        verdicts[configuration] = failure.refusal
    return verdicts[configuration]


def _judge(probe: Probe, configuration: str, device: int) -> Refusal | None:
    file = _folder() / hashlib.sha256(repr((configuration, _software())).encode()).hexdigest()
    if (mismatch := _recall(file)) is None:
        with gpu.aside(device):
            mismatch = probe.mismatch()
        _keep(file, mismatch)
    reason = (
        f"its kernels give a wrong result here ({mismatch}); upgrade torch or the driver, or "
        f"{failures.NEWER_PTXAS}, and report the output of `whiten check`. "
        f"To test them again, delete {file.parent}"
    )
    return Refusal(reason, warning="mismatch") if mismatch else None


def _software() -> tuple[object, ...]:
    """Triton's own list of the variables that change its code leaves out those that choose its tools."""
    tools = {k: v for k, v in os.environ.items() if k.startswith(("TRITON_", "PTXAS_")) and "DIR" not in k}
    settings = sorted((tools | get_cache_invalidating_env_vars()).items())
    return torch.__version__, triton.__version__, settings, _source_digest(gpu.extension().__file__)


@functools.cache
def _source_digest(extension: str) -> str:
    files = [Path(extension), *sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _folder() -> Path:
    """The number is that of the format: a file holds what was wrong, or "ok"."""
    root = os.environ.get("WHITEN_CACHE_DIR")
    return Path(
        root or Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "whiten"),
        "verdicts-1",
    )


def _recall(file: Path) -> str | None:
    try:
        verdict = file.read_text(encoding="utf-8")
    except (OSError, UnicodeError):
        return None
    return "" if verdict == "ok" else verdict if " is off by " in verdict else None


def _keep(file: Path, mismatch: str) -> None:
    """In one step, as ranks start together. Without a writable folder, each process checks for itself."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=file.parent, delete=False) as unfinished:
            unfinished.write(mismatch or "ok")
        os.replace(unfinished.name, file)
