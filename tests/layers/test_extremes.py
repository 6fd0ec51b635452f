"""Degenerate batches and extreme scales give finite, right results."""

from functools import partial

import numpy as np
import oracle
import pytest
import torch
from cases import (
    assert_rounds_well,
    assert_within,
    dear,
    errors,
    errors_in,
    features,
    noise,
    randomised,
    statistics,
    step,
    uninterpreted,
)

import whiten

TWO_STEPS = partial(whiten.IterNorm, T=2)  # which launch every kernel that more steps do
CASES = {
    "iter_norm": (whiten.IterNorm, (60, 16)),
    "iter_norm_tiled": (TWO_STEPS, (80, 66)),
    "iter_norm_samples": (TWO_STEPS, (20, 66)),
    "swbn": (whiten.SWBN, (60, 16)),
}
each_case = pytest.mark.parametrize(("kind", "shape"), CASES.values(), ids=CASES)


@each_case
@pytest.mark.parametrize("scale", [dear(1e-8), 1e15])
def test_scales(path, kind, shape, scale):
    layer = path.layer(kind, shape[1], momentum=1.0)  # a bias, or an old statistic, would hide a tiny result
    assert_within(errors(layer, features(shape) * scale), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN])
@pytest.mark.parametrize(
    ("shape", "scale"), [((256, 512), 1e-8), ((256, 512), 1e15), ((64, 8, 32, 32), 1e15)], ids=str
)
def test_scales_at_full_size(torch_path, kind, shape, scale):
    x = (torch.randn(shape) + 0.5) * scale  # a mean of nearly zero has no relative accuracy
    assert_within(errors(torch_path.layer(kind, shape[1], momentum=1.0), x), 1e-5)


@each_case
def test_constant_and_duplicate_features(path, kind, shape):
    x = features(shape)
    x[:, 0], x[:, 1], x[:, 2] = 0.0, 12345.678, x[:, 3]
    assert_within(errors(randomised(path.layer(kind, shape[1])), x), 1e-5)


@pytest.mark.slow_if_interpreted
@each_case
def test_a_constant_batch_gives_the_bias(path, kind, shape):
    layer, x = randomised(path.layer(kind, shape[1])), torch.full(shape, 0.1) * torch.arange(shape[1])
    assert torch.equal(layer(x.to(path.device)), layer.bias.expand(shape))


@pytest.mark.parametrize(
    ("kind", "channels"), [(whiten.IterNorm, 16), (whiten.IterNorm, 66), (whiten.SWBN, 16)]
)
def test_two_samples(path, kind, channels):
    layer, x = randomised(path.layer(kind, channels)), torch.randn(2, channels)
    exact = oracle.of(layer)
    expected, results = exact.step(x, noise(x)), step(layer, x, noise(x))
    if kind is whiten.SWBN:
        # Two standardised samples are ±1 whatever x is, so dx is a difference of equal terms. BatchNorm's
        # is too, and float32 can only hold it to a share of those terms.
        terms = np.linalg.norm(noise(x) / x.std(0, correction=0))
        assert np.linalg.norm(oracle.as_float64(results.pop("dx")) - expected["dx"]) < 1e-6 * terms
    assert_within(errors_in(results, expected), 1e-5)


@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN])
def test_an_outlier_in_the_first_sample_costs_no_accuracy(path, kind):
    x = torch.randn(600, 8)
    x[0] += 25
    assert_within(errors(path.layer(kind, 8, momentum=1.0), x), 1e-5)


@pytest.mark.parametrize("kind", [TWO_STEPS, whiten.SWBN], ids=["iter_norm", "swbn"])
@pytest.mark.parametrize("channels", [16, dear(66), uninterpreted(512)])
def test_float16_whose_variance_overflows_float16(path, kind, channels):
    assert_rounds_well(
        randomised(path.layer(kind, channels)).half(), (300 * torch.randn(48, channels)).half()
    )


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (TWO_STEPS, (30, 48)),
        dear(partial(whiten.IterNorm, T=1), (70, 132)),
        (partial(whiten.IterNorm, T=1), (20, 132)),
        (whiten.SWBN, (30, 48)),
        dear(whiten.SWBN, (30, 132)),
        uninterpreted(whiten.ZCANorm, (30, 8)),  # whose float64 moments hold what its buffers cannot
        (whiten.CholeskyNorm, (30, 8)),
    ],
)
@pytest.mark.parametrize("poison", [torch.nan, uninterpreted(torch.inf), 1e30])
def test_a_bad_batch_shows_but_spares_its_groups_statistics(path, kind, shape, poison):
    layer, x = path.layer(kind, shape[1], 2), features(shape, rank=8)
    expected, before = oracle.of(layer).step(x, x), statistics(layer)
    x[7, 3] = poison
    bad, good = layer(x.to(path.device)).chunk(2, 1)
    assert not bad.isfinite().any() and good.isfinite().all()
    for name, buffer in statistics(layer).items():
        assert torch.equal(buffer.view(2, -1)[0], before[name].view(2, -1)[0]), name
        assert oracle.error(buffer.view(2, -1)[1], expected[name][1]) < 1e-5, name


@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN])
def test_autocast_lets_no_overflow_into_the_statistics(torch_path, kind):
    """The reference then works in float64."""
    layer = torch_path.layer(kind, 4)
    before = statistics(layer)
    with torch.autocast("cpu"):
        assert not layer(1e30 * torch.randn(9, 4)).isfinite().any()
    torch.testing.assert_close(statistics(layer), before, rtol=0, atol=0)


@pytest.mark.parametrize("size", [8, dear(66)])
@pytest.mark.parametrize("kind", [whiten.SWBN, partial(whiten.IterNorm, T=1)], ids=["swbn", "iter_norm"])
@pytest.mark.parametrize("training", [True, False], ids=["training", "untracked evaluation"])
def test_a_variance_that_overflows_does_not_pass_for_zeros(path, kind, size, training):
    layer, x = path.layer(kind, size, track_running_stats=training).train(training), torch.randn(70, size)
    x[5, 3] = 1e21  # its square overflows even where a BLAS divides by the count first
    before = statistics(layer)
    assert not layer(x.to(path.device))[:, 3].isfinite().any()
    torch.testing.assert_close(statistics(layer), before, rtol=0, atol=0)
