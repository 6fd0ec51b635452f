"""The matrix functions, `Whitener` and W-MSE's whitening, each beside what its users would call instead.

A case is named like `inv_sqrt,64x256x256`. Everything is float32.
"""

import os
import re
import statistics
import time
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import whiten

from . import timing
from .rows import Figure, Row
from .variants import Passes

COMPONENTS = 64
MUON_STEPS, MUON_COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)  # the defaults of `torch.optim.Muon`
MUON_RTOL = 1e-3  # Those steps leave smaller singular values below one half.


class Contest(NamedTuple):
    baseline: str
    theirs: timing.Work
    ours: timing.Work
    error: Callable[[Any], float]  # of what either returns, against float64


def relative_error(value: Tensor, exact: Tensor) -> float:
    return float((value.detach().to(exact) - exact.detach()).norm() / exact.detach().norm())


def _with_backward(baseline: str, theirs: Any, ours: Any, exact: Any, x: Tensor, gradient: Tensor) -> Contest:
    """The error is the larger of the output's and the gradient's."""
    wanted = Passes.of(exact, x.cpu().double(), gradient.cpu().double()).both()
    works = (Passes.of(function, x, gradient).both for function in (theirs, ours))
    return Contest(baseline, next(works), next(works), lambda found: max(map(relative_error, found, wanted)))


def _root(name: str, power: float, shape: tuple[int, ...], device: torch.device) -> Contest:
    """Of covariances of twice as many Gaussian samples as features, whose condition number is about 34."""

    def by_eigh(a: Tensor) -> Tensor:
        values, V = torch.linalg.eigh(a)
        return V * values.pow(power).unsqueeze(-2) @ V.mT

    if shape[-1] != shape[-2]:
        raise ValueError(f"{name} needs square matrices, got {shape}")
    samples = torch.randn(*shape[:-1], 2 * shape[-1], device=device)
    a, gradient = samples @ samples.mT / samples.shape[-1], torch.randn(shape, device=device)
    ours = getattr(whiten.functional, name)
    return _with_backward("eigh", by_eigh, ours, by_eigh, (a + a.mT) / 2, gradient + gradient.mT)


def _w_mse(shape: tuple[int, ...], device: torch.device) -> Contest:
    """As in that loss, neither layer has parameters or running statistics. Ours divides by m, not m − 1."""
    os.environ.setdefault("LIGHTLY_DID_VERSION_CHECK", "True")  # or importing it calls its server
    from lightly.loss.wmse_loss import Whitening2d

    theirs = Whitening2d(shape[1], track_running_stats=False)
    ours = partial(whiten.CholeskyNorm, shape[1], eps=1e-12, affine=False, track_running_stats=False)
    contest = _with_backward("lightly", theirs, ours(), ours(fused=False), *torch.randn(2, *shape).to(device))
    unbias = (shape[0] / (shape[0] - 1)) ** 0.5

    def error(found: tuple[Tensor, Tensor]) -> float:
        return min(contest.error(found), contest.error([each * unbias for each in found]))

    return contest._replace(error=error)


def muon_iteration(a: Tensor) -> Tensor:
    """The iteration of `torch.optim.Muon`, without its cast to bfloat16."""
    first, second, third = MUON_COEFFICIENTS
    is_tall = a.shape[0] > a.shape[1]
    x = (a.T if is_tall else a) / a.norm()
    for _ in range(MUON_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=second, alpha=third), x, beta=first)
    return x.T if is_tall else x


def _orthogonalize(shape: tuple[int, ...], device: torch.device) -> Contest:
    a = torch.randn(shape, device=device)
    U, _, Vh = torch.linalg.svd(a.cpu().double(), full_matrices=False)
    ours = partial(whiten.functional.orthogonalize, a, rtol=MUON_RTOL)
    return Contest("Muon", partial(muon_iteration, a), ours, partial(relative_error, exact=U @ Vh))


def _pca(times_fit: bool, shape: tuple[int, ...], device: torch.device) -> Contest:
    """On NumPy arrays, whatever the device. The error is the distance of the output's covariance from I."""
    from sklearn.decomposition import PCA

    x = (1 + torch.randn(shape) * torch.logspace(0, -1.5, shape[1])).numpy()
    components = min(COMPONENTS, min(shape) // 2)
    # Like scikit-learn's, ours is to whiten these very rows, so it does not shrink.
    theirs = PCA(components, whiten=True)
    ours = whiten.Whitener(method="pca", n_components=components, shrinkage=0.0)

    def error(result: Any) -> float:
        y = torch.as_tensor(result.transform(x) if times_fit else result).double()
        identity = torch.eye(components, dtype=torch.float64)
        return min(relative_error(y.T.cov(correction=correction), identity) for correction in (0, 1))

    works = (partial(pca.fit if times_fit else pca.fit(x).transform, x) for pca in (theirs, ours))
    return Contest("scikit-learn", _on_its_best_threads(next(works)), next(works), error)


def _on_its_best_threads(work: timing.Work) -> timing.Work:
    """NumPy and SciPy each have a pool of threads, which can make a call several times slower than none."""
    from threadpoolctl import ThreadpoolController

    alone = ThreadpoolController().wrap(limits=1, user_api="blas")(work)
    return min(work, alone, key=lambda each: statistics.median(timeit.repeat(each, number=1)))


CONTESTS: dict[str, Callable[[tuple[int, ...], torch.device], Contest]] = {
    "sqrt": partial(_root, "sqrt", 0.5),
    "inv_sqrt": partial(_root, "inv_sqrt", -0.5),
    "orthogonalize": _orthogonalize,
    "pca-fit": partial(_pca, True),
    "pca-transform": partial(_pca, False),
    "w-mse": _w_mse,
}


def is_named(name: str) -> bool:
    return name.partition(",")[0] in CONTESTS


def parse(name: str) -> tuple[str, tuple[int, ...]]:
    function, _, shape = name.partition(",")
    batch = r"([1-9]\d*x)?" if function.endswith("sqrt") else ""
    if not re.fullmatch(batch + r"[1-9]\d*x[1-9]\d*", shape):
        raise ValueError(f"{name!r} is not {function},ROWSxCOLUMNS")
    return function, tuple(map(int, shape.split("x")))


def contest(name: str, device: torch.device) -> Contest:
    function, shape = parse(name)
    torch.manual_seed(0)
    return CONTESTS[function](shape, device)


def _after_a_rest() -> AbstractContextManager[None]:
    """NumPy's threads and PyTorch's each spin for a while after a call, on the cores that the other needs."""
    time.sleep(0.2)
    return nullcontext()


def measure(name: str, device: torch.device, seconds: float, show: Callable[[str], None]) -> Row:
    show("warming up")
    baseline, theirs, ours, error = contest(name, device)
    works = {"theirs": theirs, "ours": ours}
    errors = {side: Figure(error(work()), "error") for side, work in works.items()}
    settings = dict.fromkeys(works, _after_a_rest) if baseline == "scikit-learn" else None
    samples = timing.interleave(works, device, seconds=seconds, settings=settings, show=show)
    figures = {
        "Baseline": Figure(baseline),
        "Its time": timing.median(samples["theirs"]),
        "Our time": timing.median(samples["ours"]),
        "Speed-up": timing.ratio(samples["theirs"], samples["ours"]),
        "Its error": errors["theirs"],
        "Our error": errors["ours"],
    }
    return Row("functions", {"Case": name}, figures)
