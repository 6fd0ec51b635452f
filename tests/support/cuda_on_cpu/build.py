"""Compiles csrc/ for the CPU with g++. Each object is cached under a hash of all that goes into it."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
CSRC = ROOT / "csrc" / "cuda"
CACHE = Path(os.environ.get("WHITEN_TEST_CACHE", ROOT / "build" / "cuda_on_cpu"))

_COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
_WARNINGS = ["-Wall", "-Wextra", "-Wno-unknown-pragmas", "-Wno-missing-field-initializers"]

# A misaligned vector is a fault on a GPU, so every build of the kernels checks alignment.
_ALIGNMENT = ["-fsanitize=alignment", "-fno-sanitize-recover=all"]
_KERNEL_FLAGS = {
    None: ["-O2", *_ALIGNMENT, "-fsanitize-undefined-trap-on-error"],
    "address": ["-O1", "-g1", "-fsanitize=address,bounds,signed-integer-overflow", *_ALIGNMENT],
    "thread": ["-O1", "-g1", "-fsanitize=thread"],
}


def build(sanitizer=None):
    """The path of the extension, built with no sanitizer, or with "address" or "thread"."""
    emulated = [*_COMMON, *_WARNINGS, *_vector_flags(), f"-I{HERE / 'include'}"]
    kernel_flags = _KERNEL_FLAGS[sanitizer]
    headers = [*sorted(HERE.glob("*.h")), *sorted(HERE.glob("include/*.h"))]
    host_headers = [*sorted(CSRC.glob("*.h")), CSRC.parent / "stages.h"]
    kernels, kernel_headers = sorted(CSRC.glob("*.cu")), [*host_headers, *sorted(CSRC.glob("*.cuh"))]
    python = [f"-I{sysconfig.get_path('include')}", f"-I{_pybind11_headers()}"]

    objects = [_make([*_COMMON, *python, "-c"], [CSRC / "bindings.cpp"], host_headers)]
    objects += [_make([*emulated, "-O3", "-c"], [source], headers) for source in sorted(HERE.glob("*.cpp"))]
    # One translation unit, so that the C++ library's headers are read once.
    as_cpp = [*emulated, *kernel_flags, "-include", "ptx.h", "-iquote", str(CSRC), "-c", "-x", "c++"]
    as_cpp += [flag for source in kernels[1:] for flag in ("-include", source.name)]
    objects += [_make(as_cpp, kernels[:1], [*kernels, *headers, *kernel_headers])]
    return _make([*kernel_flags, "-shared", "-pthread"], objects, suffix=".so")


def environment(sanitizer):
    """The environment of a Python process that is to load a sanitized build."""
    # The sanitizers intercept exceptions, and look for the C++ library as the process starts.
    names = [{"address": "libasan.so", "thread": "libtsan.so"}[sanitizer], "libstdc++.so"]
    return os.environ | {
        "LD_PRELOAD": ":".join(_compiler(f"-print-file-name={name}") for name in names),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:redzone=256:malloc_context_size=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OMP_NUM_THREADS": "1",
    }


def lines_printed_by(module, *arguments, env):
    """Runs a module of tests/support as a script, which has to succeed."""
    command = [sys.executable, "-m", module, *arguments]
    run = subprocess.run(command, cwd=HERE.parent, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout.splitlines()


def _make(flags, inputs, headers=(), suffix=".o"):
    # Paths within the checkout stay out of the hash, so that a copy of it can share the cache.
    digest = hashlib.sha256(f"{_compiler('--version')} {flags}".replace(str(ROOT), "").encode())
    for path in [*inputs, *headers]:
        digest.update(path.read_bytes())
    output = CACHE / f"{digest.hexdigest()[:24]}{suffix}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with output.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            unfinished = output.with_suffix(".part")
            subprocess.run(["g++", *flags, *inputs, "-o", unfinished], check=True)
            unfinished.rename(output)
    return output


@functools.cache
def _compiler(question):
    return subprocess.check_output(["g++", question], text=True).strip()


def _vector_flags():
    """Fused multiply-adds, where the CPU has them: faster, and rounded as on a GPU."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return ["-mavx2", "-mfma"] if {"avx2", "fma"} <= features else []


def _pybind11_headers():
    spec = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
    return Path(spec.origin).parent / "include"
