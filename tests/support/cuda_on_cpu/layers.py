"""Sends the layers' backward through the emulated CUDA source, after a forward that costs next to nothing.

Triton's interpreter takes seconds for a forward, and far longer under a sanitizer. The portable forward saves
the same state.
"""

import contextlib
import os
from unittest import mock

from kernels_on_cpu import pretended_gpu, uninitialised_memory_is_nan

from whiten._backends import cuda
from whiten._core.stages import Refusal, Stage

from . import load


@contextlib.contextmanager
def cuda_backward(extension, **answers):
    """A backward that falls back is an error. The answers are those of `pretended_gpu`."""

    def declines(problem, stage, original=cuda.declines):
        return (
            Refusal("too slow here", is_fallback=False) if stage <= Stage.APPLY else original(problem, stage)
        )

    with (
        pretended_gpu(extension, **answers),
        mock.patch.object(cuda, "declines", declines),
        mock.patch.dict(os.environ, WHITEN_BACKEND="kernels"),
        uninitialised_memory_is_nan(),
    ):
        yield


def backward_without(stage, only_if=lambda dx, stages: True):
    """A fault: the emulated extension leaves out a stage."""
    plan_type = load().Plan

    def run(plan, *arguments, original=plan_type.run):
        *addresses, stream, stages = arguments
        original(plan, *addresses, stream, stages & ~stage if only_if(addresses[6], stages) else stages)

    return mock.patch.object(plan_type, "run", run)
