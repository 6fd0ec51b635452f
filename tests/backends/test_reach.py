"""`whiten check` and the GPU tests reach every kernel on an H100, and go round each streaming loop again.

Compilers have got loops wrong from their second trip on, and on 132 multiprocessors a small case makes one.
"""

import collections

import cuda_on_cpu
import gpu_cases
import pytest
import torch
from planning import entry_points, planned

import whiten
from whiten import _cli
from whiten._backends.cuda.tiles import TILES
from whiten._core.problem import TILE

pytest.importorskip("triton")
pytestmark = cuda_on_cpu.needs_source

TRIPS = 3
STREAMING = ("partial_moments", "apply")


def run(kind, shape, dtype=torch.float32, memory_format=torch.contiguous_format, training=True):
    x = torch.empty(shape, dtype=dtype, memory_format=memory_format).zero_()
    return x, planned(kind(shape[1]).train(training), x)


@pytest.fixture(scope="module")
def check():
    cases = _cli._CASES + _cli._GPU_CASES
    return [run(case.layer, case.shape, case.dtype, case.memory_format, case.training) for case in cases]


@pytest.fixture(scope="module")
def gpu_tests():
    return [run(whiten.IterNorm, *case) for case in gpu_cases.STREAMED]


def trips(x, launches):
    """Yields each form of a streaming kernel, and how many trips its programs make, or a lower bound."""
    for kernel, grid, given, _ in launches.forward:
        if (name := kernel.fn.__name__) not in STREAMING:
            continue
        blocks = given["outer"] * given["inner"] // given["BLOCK"]
        if name == "partial_moments":
            count = blocks // grid[1]
        elif given["TILES"] == 1:  # with the programs that update the buffers
            count = blocks * -(-given["channels"] // (given["PACK"] * given["SIZE"])) // grid[0]
        else:
            name, count = "apply, tiled", given["SIZE"] // given["DEPTH"]
        yield (name, x.dtype, "planes" if given["RUN"] else "channels last"), count
    for name, blocks in launches.backward.items():
        if name.startswith(("moments_kernel", "apply_kernel")):
            yield name, x.numel() // (TILE * TILE * blocks)


def test_check_reaches_every_triton_kernel_and_tile(check):
    assert {each.kernel.fn.__name__ for _, case in check for each in case.forward} == set(entry_points())
    used = {tile for _, case in check for tile in case.tiles}
    assert not [name for name, tile in TILES.items() if tile not in used]


def test_check_reaches_every_compiled_cuda_kernel(check):
    compiled = set(cuda_on_cpu.compiled_kernels(cuda_on_cpu.load()).values())
    assert compiled and {name for _, case in check for name in case.backward} == compiled


@pytest.mark.parametrize("suite", ["check", "gpu_tests"])
def test_every_streaming_kernel_makes_several_trips_in_each_dtype_and_layout(request, suite):
    most = collections.Counter()
    for case in request.getfixturevalue(suite):
        most |= dict(trips(*case))
    dtypes, layouts = (torch.float32, torch.bfloat16, torch.float16), ("planes", "channels last")
    forms = [(name, dtype, layout) for name in STREAMING for dtype in dtypes for layout in layouts]
    forms += [("apply, tiled", torch.float32, "channels last"), ("apply, tiled", torch.bfloat16, "planes")]
    kernels = cuda_on_cpu.compiled_kernels(cuda_on_cpu.load()).values()
    forms += [name for name in kernels if name.startswith(("moments_kernel", "apply_kernel"))]
    assert not {form: most[form] for form in forms if most[form] < TRIPS}


@pytest.mark.parametrize("name", [name for name in gpu_cases.CASES if "samples" not in name])
def test_the_tests_of_streams_and_graphs_make_several_trips_too(name):
    assert min(count for _, count in trips(*run(*gpu_cases.CASES[name]))) >= TRIPS
