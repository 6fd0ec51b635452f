"""A frozen layer evaluates in every mode, and nothing in it moves."""

import copy
import pickle

import pytest
import torch
from cases import assert_same, features, noise, randomised, step
from torch import nn

import whiten

each_layer = pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm])


def train_step(model, optimiser):
    optimiser.zero_grad(set_to_none=False)
    y = model(torch.randn(30, 8))
    y.backward(noise(y))
    optimiser.step()


@each_layer
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}], ids=str)
def test_nothing_moves_until_unfrozen(kind, options):
    model = nn.Sequential(nn.Linear(8, 8), layer := kind(8, **options))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
    train_step(model, optimiser)  # leaves gradients and momentum behind
    pending = model(torch.randn(30, 8)).square().sum()
    assert whiten.freeze(model) is model
    pending.backward()

    before = copy.deepcopy(model.state_dict())
    train_step(model.train(), optimiser)
    moved = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert moved == {"0.weight", "0.bias"}

    assert whiten.unfreeze(model) is model
    train_step(model, optimiser)
    assert not any(torch.equal(value, before[f"1.{name}"]) for name, value in layer.state_dict().items())


@each_layer
@pytest.mark.parametrize("tracked", [True, False])
def test_it_evaluates_in_every_mode(kind, tracked):
    layer, x = randomised(kind(8, track_running_stats=tracked)), features((30, 8), seed=1)
    layer(features((30, 8)))
    expected = step(copy.deepcopy(layer).eval().requires_grad_(), x, noise(x))
    whiten.freeze(layer)
    for frozen in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        frozen.training = True  # as Lightning restores a mode, behind `train`
        y = frozen(x.requires_grad_())
        assert torch.equal(y, expected["y"]) and "frozen" in repr(frozen)
        torch.testing.assert_close(torch.autograd.grad(y, x, noise(x))[0], expected["dx"])


def test_unfreeze_restores_what_was_there():
    first, second = model = nn.Sequential(whiten.IterNorm(8), whiten.SWBN(8).eval())
    first.bias.requires_grad_(False)
    second.weight = first.weight
    whiten.unfreeze(whiten.freeze(whiten.freeze(model)))
    whiten.unfreeze(model)
    assert [p.requires_grad for p in (first.weight, first.bias, second.bias)] == [True, False, True]
    assert [first.training, second.training] == [True, False]


@each_layer
@pytest.mark.parametrize("load", [False, True])
def test_a_lazy_layer_stays_frozen_as_it_takes_its_width(kind, load):
    layer, source = whiten.freeze(kind()), kind(8)
    if load:
        source(features((30, 8)))
        layer.load_state_dict(source.state_dict())
    x = torch.randn(1, 8)
    assert torch.equal(layer(x), source.eval()(x)) and not layer(x).requires_grad
    assert_same(layer.state_dict(), source.state_dict())
    assert all(p.requires_grad for p in whiten.unfreeze(layer).parameters())


def test_the_scale_and_shift_may_learn_on_frozen_statistics():
    layer = whiten.freeze(whiten.SWBN(8)).requires_grad_()
    train_step(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
    assert layer.bias.any() and not layer.running_mean.any()


def test_other_modules_are_left_alone():
    norm = nn.BatchNorm1d(8)
    with pytest.warns(UserWarning, match="no whitening layers"):
        whiten.freeze(norm)
    assert norm.training and norm.weight.requires_grad


@each_layer
def test_a_layer_that_stops_tracking_holds_its_statistics_as_batch_norm_does(torch_path, kind):
    layer, x = randomised(torch_path.layer(kind, 8)), features((30, 8), rank=8, seed=1)
    layer(features((30, 8), rank=8))
    evaluated, twin = layer.eval()(x), copy.deepcopy(layer).train()
    before = copy.deepcopy(layer.state_dict())

    layer.track_running_stats, twin.alpha = False, 0.0
    torch.testing.assert_close(layer.train()(x), twin(x))  # by the batch's own statistics
    assert_same(layer.state_dict(), before)
    assert torch.equal(layer.eval()(x), evaluated)

    layer.track_running_stats = True
    layer.train()(x)
    assert torch.equal(layer.running_mean, twin.running_mean) and layer.num_batches_tracked == 2
