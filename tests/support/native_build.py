"""The CPU extension for the tests: the installed one, or csrc/cpu compiled at every vector width."""

import contextlib
import functools
import importlib.util
import sys
import sysconfig
from unittest import mock

import pytest
from cuda_on_cpu import build as compiler
from kernels_on_cpu import fresh_plans

from whiten._backends import cpu

SOURCE = compiler.ROOT / "csrc" / "cpu"
WIDTHS = ["4 lanes", "8 lanes", "16 lanes"]  # as for NEON, AVX2 and AVX-512

_COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fopenmp", *compiler._WARNINGS, "-Wno-psabi"]
_SANITIZED = ["-Og", "-g1", "-fsanitize=address"]


def build(sanitized=False):
    """No processor runs all three instruction sets, so the compiler maps each width to this one's."""
    flags = [*_COMMON, *compiler._vector_flags(), *(_SANITIZED if sanitized else ["-O1"])]
    headers = [*sorted(SOURCE.glob("*.h")), SOURCE.parent / "stages.h"]
    bindings = [*flags, "-DWHITEN_EVERY_WIDTH", f"-I{sysconfig.get_path('include')}", "-c"]
    objects = [compiler._make(bindings, [SOURCE / "bindings.cpp"], headers)]
    for lanes in (4, 8, 16):
        objects += [
            compiler._make([*flags, f"-DWHITEN_LANES={lanes}", "-c"], [SOURCE / "kernels.cpp"], headers)
        ]
    return compiler._make([*flags, "-shared"], objects, suffix=".so")


@functools.cache
def compiled(width, sanitized=False):
    """Stands in for `cpu.choice()`. A sanitized one needs a process in `compiler.environment`."""
    if sys.platform != "linux" or not SOURCE.is_dir():
        pytest.skip("needs Linux and the source tree")
    spec = importlib.util.spec_from_file_location("_cpu", build(sanitized))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return cpu.Choice(module, width)


def installed_or_compiled(choice=cpu.choice):
    return choice() if choice().extension else compiled("8 lanes")


@contextlib.contextmanager
def cpu_extension(choice, widest_group=cpu.WIDEST_GROUP):
    """The CPU back end takes these kernels, for groups of up to this size."""
    with mock.patch.multiple(cpu, choice=lambda: choice, WIDEST_GROUP=widest_group), fresh_plans():
        yield


def choice_with(extension, capability):
    """What the CPU back end would choose with this module installed, or None, and this capability of ATen."""
    with (
        mock.patch.dict(sys.modules, {"whiten._cpu": extension}),
        mock.patch("torch.backends.cpu.get_cpu_capability", return_value=capability),
    ):
        return cpu.choice.__wrapped__()
