"""Activation checkpointing changes no gradient, though SWBN's matrix has moved on by the recomputation."""

import copy
import gc
from functools import partial

import pytest
import torch
from cases import assert_same, features, noise, uninterpreted
from torch import nn
from torch.utils.checkpoint import checkpoint

import whiten

SWBN = partial(whiten.SWBN, alpha=0.1)
each_kind_of_checkpoint = pytest.mark.parametrize("reentrant", [False, True])


def batch(path, seed=0):
    return features((24, 8), rank=8, seed=seed).to(path.device).requires_grad_()


def train(model, steps, call):
    """The gradients of each step, for a list of steps that each have several views."""
    gradients = {}
    for number, views in enumerate(steps):
        loss = sum((call(model, x) * noise(x, seed)).sum() for seed, x in enumerate(views))
        model.zero_grad()
        loss.backward()
        gradients |= {(number, name): parameter.grad.clone() for name, parameter in model.named_parameters()}
    return gradients


def assert_checkpointing_changes_nothing(path, kind, reentrant, steps, function=lambda model, x: model(x)):
    plain = nn.Sequential(nn.Linear(8, 8, bias=False, device=path.device), path.layer(kind, 8), nn.Tanh())
    saving = copy.deepcopy(plain)
    found = train(saving, steps, lambda model, x: checkpoint(function, model, x, use_reentrant=reentrant))
    assert_same(found, train(plain, steps, function), 1e-6)
    if hasattr(plain[1], "whitening"):
        assert torch.equal(saving[1].whitening, plain[1].whitening)


@pytest.mark.parametrize(
    "kind", [SWBN, uninterpreted(whiten.IterNorm), uninterpreted(whiten.ZCANorm)], ids=["swbn", "iter", "zca"]
)
@each_kind_of_checkpoint
@pytest.mark.slow_if_interpreted
def test_checkpointing_with_two_views(path, kind, reentrant):
    assert_checkpointing_changes_nothing(path, kind, reentrant, [[batch(path, 0), batch(path, 1)]] * 2)


@each_kind_of_checkpoint
def test_checkpointing_swbn_on_identical_views(torch_path, reentrant):
    assert_checkpointing_changes_nothing(torch_path, SWBN, reentrant, [[batch(torch_path)] * 3] * 2)


@each_kind_of_checkpoint
def test_checkpointing_swbn_twice_in_one_function(torch_path, reentrant):
    steps = [[batch(torch_path)]] * 2
    check = partial(assert_checkpointing_changes_nothing, torch_path, SWBN, reentrant, steps)
    check(lambda model, x: model(model(x)))
    check(lambda model, x: checkpoint(model, x, use_reentrant=False) ** 2)
    with pytest.raises(RuntimeError, match="same input twice"):
        check(lambda model, x: model(x) * model(x))


@each_kind_of_checkpoint
def test_swbn_refuses_a_recomputation_that_it_cannot_match(torch_path, reentrant):
    layer = torch_path.layer(whiten.SWBN, 8)
    y = checkpoint(
        lambda x: layer(x + torch.randn_like(x)),
        batch(torch_path),
        use_reentrant=reentrant,
        preserve_rng_state=False,
    )
    with pytest.raises(RuntimeError, match="matrix that it used is unknown"):
        y.sum().backward()


@each_kind_of_checkpoint
def test_a_checkpoint_after_plain_calls_repeats_with_its_own_matrix(torch_path, reentrant):
    layer, x = torch_path.layer(SWBN, 8), batch(torch_path)
    layer(x)
    (expected,) = torch.autograd.grad(copy.deepcopy(layer)(x), x, noise(x))
    y = checkpoint(layer, x, use_reentrant=reentrant)
    layer(x)
    y.backward(noise(x))
    torch.testing.assert_close(x.grad, expected)


@each_kind_of_checkpoint
def test_a_retained_graph_never_takes_the_matrix_of_a_later_call(torch_path, reentrant):
    layer, x = torch_path.layer(SWBN, 8), batch(torch_path)
    y = checkpoint(layer, x, use_reentrant=reentrant)

    def gradient(y):
        x.grad = None
        y.backward(noise(x), retain_graph=True)
        return x.grad

    first = gradient(y)
    assert torch.equal(gradient(y), first)
    later = checkpoint(layer, x, use_reentrant=reentrant)
    if reentrant:
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            gradient(y)
    else:
        assert torch.equal(gradient(y), first)
    assert not torch.allclose(gradient(later), first)


def offloaded(layer, x):
    with torch.autograd.graph.save_on_cpu():
        return layer(x)


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (offloaded, 0),
        (partial(checkpoint, use_reentrant=False), 0),
        (partial(checkpoint, use_reentrant=True), 1),  # nothing says whether its graph was retained
    ],
    ids=["save_on_cpu", "checkpoint", "reentrant"],
)
def test_swbn_keeps_no_copies_of_its_matrix_after_its_steps(call, most):
    layer, x = SWBN(13), torch.randn(24, 13, requires_grad=True)

    def matrices():
        return sum(type(each) is torch.Tensor and each.shape == (1, 13, 13) for each in gc.get_objects())

    before = matrices()
    for _ in range(5):
        call(layer, x).sum().backward()
    assert matrices() - before <= most
