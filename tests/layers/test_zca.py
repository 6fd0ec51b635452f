"""Exact ZCA, by either solver."""

from functools import partial

import oracle
import pytest
import torch
from cases import (
    assert_follows_the_oracle,
    assert_within,
    errors,
    features,
    noise,
    randomised,
    step,
)

import whiten


@pytest.mark.parametrize(("shape", "groups"), [((200, 24), 1), ((20, 80), 1), ((4, 12, 5, 5), 3)])
def test_matches_the_oracle(path, shape, groups):
    layer = randomised(path.layer(whiten.ZCANorm, shape[1], groups))
    assert_follows_the_oracle(layer, features(shape))


def test_output_is_white(torch_path):
    y = torch_path.layer(whiten.ZCANorm, 16, eps=1e-10)(torch.randn(100, 16) @ (torch.eye(16) + 0.3))
    assert oracle.error(y.T @ y / 100, torch.eye(16)) < 1e-6


DEGENERATE = {
    "repeated": torch.cat([torch.eye(4), -torch.eye(4)]),
    "zero": torch.cat([features((8, 2)), torch.ones(8, 2)], 1),
    "duplicate": features((8, 2)).repeat(1, 2),
}


@pytest.mark.parametrize("x", DEGENERATE.values(), ids=DEGENERATE)
def test_gradient_at_repeated_and_zero_eigenvalues(float64_path, x):
    layer = float64_path.layer(whiten.ZCANorm, 4, eps=1e-3, dtype=torch.float64)
    assert_within(errors(layer, x.double()), 1e-10)
    assert torch.autograd.gradcheck(layer, x.double().requires_grad_(), fast_mode=True)


def test_duplicate_features_stay_finite_where_eps_is_lost_in_rounding(torch_path):
    x = 1e12 * features((50, 4), rank=4).repeat(1, 2)
    results = step(torch_path.layer(whiten.ZCANorm, 8), x, noise(x))
    assert all(value.isfinite().all() for value in results.values())
    assert oracle.error(results["y"].var(0, correction=0), torch.full((8,), 0.5)) < 1e-5


def test_a_second_derivative_is_refused(torch_path):
    x = features((30, 4)).requires_grad_()
    (dx,) = torch.autograd.grad(torch_path.layer(whiten.ZCANorm, 4)(x), x, noise(x), create_graph=True)
    with pytest.raises(RuntimeError, match="no second-order gradient"):
        dx.square().sum().backward()


scaled = partial(whiten.ZCANorm, solver="newton_schulz")


def test_newton_schulz_is_exact(path):
    layer = randomised(path.layer(scaled, 12, 2))
    assert_follows_the_oracle(layer, features((3, 12, 5, 5), 12))


@pytest.mark.slow_if_interpreted
def test_newton_schulz_is_exact_on_fewer_samples_than_channels(fused_path):
    layer = randomised(fused_path.layer(scaled, 70, track_running_stats=False))
    assert_within(errors(layer, features((10, 70), 70)), 1e-5)


@pytest.mark.parametrize("shape", [(300, 40), (300, 80)])
def test_newton_schulz_reaches_a_millionth_of_the_variance(torch_path, shape):
    samples, channels = shape
    white = whiten.ZCANorm(channels, affine=False)(torch.randn(shape, dtype=torch.float64))
    shares = torch.logspace(-5.9, -1, channels, dtype=torch.float64)
    assert shares.sum() < 1
    y = torch_path.layer(scaled, channels, eps=1e-12)((white * shares.sqrt()).float())
    assert oracle.error(y.T @ y / samples, torch.eye(channels)) < 1e-4


@pytest.mark.parametrize("scale", [0.0, 1e-6, 1.0, 1e12])
@pytest.mark.parametrize("shape", [(50, 2), (2, 8), (3000, 40), (20, 70)])
def test_newton_schulz_stays_finite_at_rank_one(torch_path, shape, scale):
    x = scale * torch.randn(shape[0], 1) * torch.randn(shape[1])
    results = step(torch_path.layer(scaled, shape[1], track_running_stats=shape[0] > shape[1]), x, noise(x))
    assert all(value.isfinite().all() for value in results.values())
    assert results["y"].var(0, correction=0).sum() < 1.05
