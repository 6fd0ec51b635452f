"""What the interpreted forward launches, and the forms of its kernels that a small GPU never reaches."""

from functools import partial

import cuda_on_cpu
import oracle
import pytest
import torch
from cases import assert_within, errors, features, randomised
from paths import HAS_GPU, entered
from planning import planned

import whiten

pytest.importorskip("triton")
pytestmark = [cuda_on_cpu.needs_source, pytest.mark.skipif(HAS_GPU, reason="needs the interpreter")]


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize(
    ("kind", "shape", "count"),
    [
        (whiten.IterNorm, (99, 64), 4),
        (whiten.IterNorm, (99, 80), 14),
        (whiten.IterNorm, (9, 80), 13),
        (whiten.SWBN, (99, 64), 4),
        (whiten.SWBN, (99, 80), 9),
    ],
)
def test_the_running_statistics_and_the_activation_cost_no_launch(kind, shape, count, activation):
    assert len(planned(kind(shape[1], activation=activation), features(shape)).forward) == count


@pytest.mark.parametrize(
    ("multiprocessors", "samples"),
    [(3, 391), pytest.param(9, 1159, marks=pytest.mark.slow), pytest.param(40, 2500, marks=pytest.mark.slow)],
)
def test_many_partial_sums_add_up(multiprocessors, samples):
    with entered("kernels", multiprocessors=multiprocessors):
        assert_within(errors(randomised(whiten.IterNorm(7, T=2)), features((samples, 7))), 1e-5)


@pytest.mark.parametrize(
    ("kind", "shape", "groups"),
    [
        (partial(whiten.IterNorm, T=1), (700, 6), 3),
        (partial(whiten.IterNorm, T=1), (66, 65), 1),
        (partial(whiten.IterNorm, T=1), (5, 130), 2),
        (partial(whiten.SWBN, alpha=0.01), (20, 65), 1),
    ],
)
def test_each_group_takes_the_share_that_its_own_count_gives(kind, shape, groups):
    layer = randomised(kind(shape[1], num_groups=groups, eps=0.1))
    exact = oracle.of(layer)
    exact.batches += [2, 0, 50][:groups]
    layer.num_batches_tracked += torch.tensor([2, 0, 50][:groups])
    with entered("kernels"):
        assert_within(errors(layer, features(shape), exact=exact), 1e-5)
    if hasattr(layer, "T"):
        assert torch.equal(layer.running_cov, layer.running_cov.mT)
