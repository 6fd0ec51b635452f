"""SWBN's matrix stays finite on finite batches, and recovers. Ordinary training takes the paper's step."""

import oracle
import pytest
import torch
from cases import assert_within, dear, errors, features

import whiten

each_rule = pytest.mark.parametrize("criterion", ["kl", "fro"])


def distance_from_white(y):
    return oracle.error(y.T @ y / len(y), torch.eye(y.shape[1]))


@each_rule
@pytest.mark.parametrize("alpha", [1e-2, 0.1])
def test_a_channel_that_dies_and_revives(criterion, alpha):
    layer = whiten.SWBN(8, alpha=alpha, criterion=criterion)
    with torch.no_grad():
        for _ in range(500):
            layer(torch.randn(64, 8) * (torch.arange(8) > 0))
        assert layer.whitening.abs().max() <= 1001
        for _ in range(300):
            layer(torch.randn(256, 8))
        assert distance_from_white(layer(torch.randn(4096, 8))) < 0.15


@each_rule
@pytest.mark.parametrize("size", [128, pytest.param(512, marks=pytest.mark.slow)])
def test_channels_that_move_together(torch_path, criterion, size):
    layer = torch_path.layer(whiten.SWBN, size, alpha=5.12 / size, criterion=criterion)
    with torch.no_grad():
        outputs = [layer(torch.randn(256, 1) + 0.3 * torch.randn(256, size)) for _ in range(15)]
    assert layer.whitening.isfinite().all()
    assert distance_from_white(outputs[-1]) < 0.5 * distance_from_white(outputs[0])


@each_rule
@pytest.mark.parametrize("size", [8, 66])
def test_a_long_step_is_cut_short_on_every_path(path, criterion, size):
    layer, x = path.layer(whiten.SWBN, size, alpha=10.0, criterion=criterion), features((20, size))
    assert_within(errors(layer, x), 1e-5)
    assert layer.whitening.abs().max() < 1.5


@pytest.mark.parametrize("size", [8, dear(66)])
def test_a_dead_channels_gain_stops_at_a_thousand_on_every_path(path, size):
    layer, x = path.layer(whiten.SWBN, size, alpha=0.01), torch.randn(200, size)
    layer.whitening[0, 0, 0], x[:, 0] = 1000.0, 0.0
    layer(x.to(path.device))
    assert abs(layer.whitening[0, 0, 0] - 1000) < 0.01  # the paper's step would add 10


@each_rule
def test_an_ordinary_step_is_the_papers(path, criterion):
    layer, x = path.layer(whiten.SWBN, 16, alpha=1e-2, criterion=criterion), features((200, 16))
    layer(x.to(path.device))
    R = torch.corrcoef(x.double().T)
    E = R - torch.eye(16)
    change = E if criterion == "kl" else E @ R / E.norm()
    assert oracle.error(layer.whitening, torch.eye(16) - 1e-2 * change) < 1e-6
