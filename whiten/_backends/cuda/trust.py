"""Compares each configuration of the kernels with the portable path on the user's GPU, once.

A compiler can get a kernel wrong for one card alone. The verdicts are kept on disk, under a key that holds
everything that goes into the machine code.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import triton
from torch import Tensor

from ..._core.layout import alignment
from ..._core.operands import Buffers, Hyperparameters
from ..._core.plan import Plan
from ..._core.problem import TILE, Geometry, Problem, Recipe, Source, geometry_of
from ..._core.stages import KernelFailure, Refusal
from ..._solvers.newton_schulz import NewtonSchulz
from .. import blas, cuda
from . import failures, gpu, tiles

_TRIPS = 3  # of each streaming loop. Reported miscompilations need more than one.
_TOLERANCE = 1e-4  # of the largest entry; plain TF32 products are ten times further off
_SCALED_STEPS = 20  # how much more than plain Newton-Schulz steps they amplify rounding
_CAPTURING = Refusal(
    "the kernels for this layer cannot be checked while a CUDA graph is being captured; run one step first",
    warning="capturing",
    lasts=False,
)

verdicts: dict[str, Refusal | None] = {}  # of this process, by configuration, or by a problem without room


def objection(problem: Problem) -> Refusal | None:
    """Why the kernels that this problem needs are not to be used, if they are not."""
    device, probes = gpu.index(problem.device), [_long_probe(problem)]
    # On the sample side, which of the backward's kernels run depends on the sample count.
    variants = set()  # type: ignore[var-annotated]
    configuration = repr((probes[0], sorted(variants), gpu.launching(device), tiles.TILES))
    if configuration in verdicts:
        return verdicts[configuration]
    if repr(problem) in verdicts:
        return verdicts[repr(problem)]
    key = repr((configuration, gpu.identity(device), _software()))
    file = _folder() / hashlib.sha256(key.encode()).hexdigest()
    try:
        if (mismatch := _recall(file)) is None:
            if gpu.is_capturing(device):
                return _CAPTURING
            with gpu.waiting_allowed(), _cublas_allowed():
                mismatch = next(filter(None, (_mismatch(*probe) for probe in probes)), "")
            _keep(file, mismatch)
    except torch.OutOfMemoryError as error:
        # All stages of a call must hear the same, and a loop must not empty the allocator's cache each step.
        # Another batch size tries again.
        return verdicts.setdefault(repr(problem), failures.explain(error)._replace(lasts=False))
    except KernelFailure as failure:  # the next process may find a compiler, so this is not kept on disk
        verdicts[configuration] = failure.refusal
        return failure.refusal
    reason = (
        f"its kernels give a wrong result here ({mismatch}); upgrade torch or the driver, or point "
        "TRITON_PTXAS_PATH at a newer ptxas, and report the output of `whiten check`. "
        f"To test them again, delete {file.parent}"
    )
    verdicts[configuration] = Refusal(reason, warning="mismatch") if mismatch else None
    return verdicts[configuration]


def _long_probe(problem: Problem) -> tuple[Problem, Geometry]:
    """A problem that compiles to the same kernels, and whose loops all make several trips.

    It depends on nothing that the kernels are not specialised on, such as the batch size, T or the ranks.
    """
    recipe, channels = problem.recipe._replace(axis=1, process_group=""), problem.form.channels
    if recipe.source is Source.RANKS:
        recipe = recipe._replace(source=Source.BATCH)

    inner = _aligned_like(problem.form.inner, 33)
    if problem.sample_side:
        outer = min(problem.size - 1, 5 * TILE + 33) // inner
    else:
        programs = math.ceil(2 * gpu.multiprocessors(gpu.index(problem.device)) / math.ceil(channels / TILE))
        outer = max(_TRIPS * TILE * programs, 2 * problem.size) // inner + 1

    if isinstance(solver := recipe.solver, NewtonSchulz):
        # M starts near I/n and grows by a² a step. Until it is near I, its products hardly touch the result.
        # Each step costs three matrices, and nine steps bring any size near enough.
        steps = min(math.ceil(math.log(min(problem.size, outer * inner), 1.5**2)), 9)
        solver = dataclasses.replace(solver, T=max(_TRIPS + 1, steps, len(solver.schedule)))
        recipe = recipe._replace(solver=solver)
    return _probe(problem, recipe, outer, inner)


def _probe(problem: Problem, recipe: Recipe, outer: int, inner: int) -> tuple[Problem, Geometry]:
    channels = problem.form.channels
    inner_stride = _aligned_like(problem.form.strides[2], 2)
    channel_stride = _aligned_like(problem.form.strides[1], inner * inner_stride)
    strides = _aligned_like(problem.form.strides[0], channels * channel_stride), channel_stride, inner_stride
    dense = geometry_of((outer, channels, inner), (channels * inner, inner, 1), 1, recipe.groups)
    form = dense.form._replace(strides=problem.form.strides)
    return dataclasses.replace(problem, recipe=recipe, form=form), dense._replace(strides=strides, form=form)


def _aligned_like(value: int, least: int) -> int:
    """1, or the first number from `least` on with the alignment of `value`."""
    return 1 if value == 1 else next(n for n in range(least, least + 33) if alignment(n) == alignment(value))


@contextlib.contextmanager
def _cublas_allowed() -> Iterator[None]:
    """In deterministic mode torch 2.9 refuses cuBLAS without a setting that the kernels do not need."""
    strict = torch.get_deterministic_debug_mode() == 2
    if strict:
        torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        if strict:
            torch.set_deterministic_debug_mode("error")


class _Unchecked:
    """The kernels as a back end that asks for no verdict."""

    declines, prepare = staticmethod(cuda.lacks), staticmethod(cuda.prepare)


def _mismatch(probe: Problem, geometry: Geometry) -> str:
    """What the kernels get wrong, or nothing. They run twice, since the first launch takes another route."""
    solver = probe.recipe.solver
    scaled = isinstance(solver, NewtonSchulz) and len(solver.schedule) > 1
    tolerance = _TOLERANCE * (_SCALED_STEPS if scaled and probe.recipe.source is Source.BATCH else 1)
    with torch.no_grad():
        expected = _results(Plan(probe, (blas,)), geometry)
        kernels = Plan(probe, (_Unchecked(), blas), falls_back=False)
        for _ in range(2):
            for name, found in _results(kernels, geometry).items():
                exact = expected[name].float()
                error = float((found - exact).abs().max() / exact.abs().max())
                if not error <= tolerance + 2 * torch.finfo(found.dtype).eps:
                    return f"{name} is off by {error:.0e}"
    return ""


def _results(plan: Plan, geometry: Geometry) -> dict[str, Tensor]:
    """One forward and backward, on the same numbers every time.

    They must let right kernels pass by a wide margin: the covariance is well conditioned, no result is near
    zero as a whole, and sums over the samples fit float16.
    """
    problem, layout = plan.problem, geometry.layout
    groups, size, channels = problem.groups, problem.size, layout.channels
    generator = torch.Generator(problem.device).manual_seed(0)
    random = functools.partial(torch.randn, generator=generator, device=problem.device, dtype=torch.float32)

    # Strides of 1 can make samples overlap, so it is x's memory that is filled. Neighbouring channels
    # correlate.
    shape = layout.outer, channels, layout.inner
    extent = 1 + sum((length - 1) * stride for length, stride in zip(shape, geometry.strides, strict=True))
    noise = random(extent + geometry.strides[1])
    x = (0.5 + noise[:extent] + 0.3 * noise[-extent:]).to(problem.dtype).as_strided(shape, geometry.strides)
    dy = layout.empty(x).copy_((0.5 * x + random(shape)) * geometry.samples**-0.5)

    matrices = random(2, groups, size, size) * (0.1 / size**0.5)
    matrices.diagonal(dim1=2, dim2=3).add_(1)
    weight = matrices[0] if problem.recipe.dense else 1 + 0.3 * random(channels)
    affine = [
        t.to(dtype) if dtype else None
        for t, dtype in ((weight, problem.weight), (random(channels), problem.bias))
    ]
    statistics = 0.1 * random(channels), matrices[1].clone(), 1 + random(channels).abs()
    buffers = Buffers(
        *[t if present else None for t, present in zip(statistics, problem.buffers[:3], strict=True)]
    )
    alpha = x.new_full((), 0.02, dtype=torch.float32) if problem.tensor_alpha else 0.02
    eps = 0.2 * max(size / geometry.samples, 1)  # few samples share the variance among few directions

    call = plan.forward(
        geometry, x, affine[0], affine[1], buffers, Hyperparameters(eps, 0.5, alpha, 0.9 * size)
    )
    gradients = plan.backward(
        geometry, dy, x, affine[0], affine[1], call.state, (True, bool(problem.weight), bool(problem.bias))
    )
    names = (
        "the output",
        "dx",
        "the weight's gradient",
        "the bias's gradient",
        *(f"the running {f}" for f in Buffers._fields),
    )
    return {name: t for name, t in zip(names, (call.y, *gradients, *buffers), strict=True) if t is not None}


def _software() -> tuple[object, ...]:
    settings = {k: v for k, v in os.environ.items() if k.startswith(("TRITON_", "PTXAS_")) and "DIR" not in k}
    return (
        torch.__version__,
        triton.__version__,
        sorted(settings.items()),
        _source_digest(gpu.extension().__file__),
    )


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
