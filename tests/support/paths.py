"""The paths that a test can run on. The kernels run on a GPU if there is one, and on the CPU if not."""

import contextlib
import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


class Path(NamedTuple):
    name: str
    device: str

    def layer(self, kind, *arguments, **keywords):
        return kind(*arguments, fused=self.name != "reference", device=self.device, **keywords)


@contextlib.contextmanager
def entered(name, poison=True, **answers):
    """On the kernels, a fallback is an error. The answers are those of `pretended_gpu`."""
    from kernels_on_cpu import kernels_on_cpu, uninitialised_memory_is_nan
    from native_build import cpu_extension, installed_or_compiled

    backend = {"portable": "portable", "kernels": "kernels", "cuda": "kernels"}.get(name, "auto")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, WHITEN_BACKEND=backend))
        if name == "kernels":
            if HAS_GPU:
                pytest.skip("the kernels run on the GPU instead")
            stack.enter_context(kernels_on_cpu(**answers))
        if name == "native":
            stack.enter_context(cpu_extension(installed_or_compiled()))
        if poison:
            stack.enter_context(uninitialised_memory_is_nan())
        yield Path(name, "cuda" if name == "cuda" else "cpu")
