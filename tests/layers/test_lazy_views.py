"""PyTorch can leave a negation, or zeros, unwritten. Memory then does not hold what the tensor says."""

import copy
from functools import partial

import oracle
import pytest
import torch
from cases import assert_same, assert_within, errors, features, noise, randomised, step, uninterpreted
from torch.testing._internal.two_tensor import TwoTensor

import whiten
from whiten._core import direct

LAYERS = {"iter_norm": partial(whiten.IterNorm, T=2), "swbn": partial(whiten.SWBN, alpha=0.05)}
FLOATS = [
    (kind, name)
    for kind in LAYERS
    for name, t in LAYERS[kind](2).state_dict().items()
    if t.is_floating_point()
]
# A plan must not be made for a lazy view, nor one that was made for plain memory be used on it.
planned_or_not = pytest.mark.parametrize("planned", [uninterpreted(False), True], ids=["new", "planned"])


def negated(tensor):
    """The same values, contiguous, over memory that holds their negatives."""
    return torch._neg_view(-tensor.detach())


def zeros(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def twins(path, kind, planned):
    """A trained layer, a copy that takes the reference, and a batch."""
    twin, x = randomised(LAYERS[kind](8, fused=False, device=path.device)), features((20, 8)).to(path.device)
    twin(x.square())
    twin.eval().train()
    layer = copy.deepcopy(twin)
    layer.fused = path.name != "reference"
    for training in (True, False) if planned else ():
        step(copy.deepcopy(layer).train(training), x, x)
    return layer, twin, x


def replace(layer, name, view):
    tensor = getattr(layer, name)
    setattr(layer, name, type(tensor)(view(tensor)) if name in ("weight", "bias") else view(tensor))


def assert_alike(layer, twin, x):
    for training in (True, False):
        assert_same(step(layer.train(training), x, noise(x)), step(twin.train(training), x, noise(x)), 1e-5)


@pytest.mark.not_interpreted
@planned_or_not
@pytest.mark.parametrize(("kind", "name"), [*FLOATS, ("iter_norm", "num_batches_tracked")])
def test_a_negated_parameter_or_buffer(path, kind, name, planned):
    layer, twin, x = twins(path, kind, planned)
    replace(layer, name, negated)
    assert getattr(layer, name).is_neg()
    assert_alike(layer, twin, x)


@pytest.mark.not_interpreted
@planned_or_not
@pytest.mark.parametrize("name", ["weight", "bias", "running_mean"])
def test_a_parameter_or_mean_of_unwritten_zeros(fused_path, name, planned):
    layer, twin, x = twins(fused_path, "swbn", planned)
    replace(layer, name, zeros)
    replace(twin, name, torch.zeros_like)
    for training in (False,) if name == "running_mean" else (True, False):  # it cannot be written to
        found, expected = (step(each.train(training), x, noise(x)) for each in (layer, twin))
        assert_same(found, expected, 1e-5)


@planned_or_not
@pytest.mark.parametrize("view", [negated, uninterpreted(zeros)])
def test_a_lazy_alpha(fused_path, view, planned):
    layer, x = fused_path.layer(whiten.SWBN, 8), features((20, 8)).to(fused_path.device)
    layer.alpha = torch.tensor(0.05, device=fused_path.device)
    if planned:
        copy.deepcopy(layer)(x)
    layer.alpha = view(layer.alpha)
    exact = oracle.of(whiten.SWBN(8, alpha=0.05 if view is negated else 0.0))
    assert_within(errors(layer, x, exact=exact), 1e-5)


@planned_or_not
@pytest.mark.parametrize("activation", [uninterpreted(None), "silu"])
def test_a_lazy_input_or_gradient(fused_path, activation, planned):
    layer, twin, x = twins(fused_path, "iter_norm", planned)
    layer.activation = twin.activation = activation
    assert_same(step(layer, negated(x), negated(noise(x))), step(twin, x, noise(x)), 1e-5)
    torch.testing.assert_close(layer(zeros(x)), twin(torch.zeros_like(x)))
    layer(x.requires_grad_()).sgn().sum().backward()  # whose gradient autograd leaves unwritten
    assert not x.grad.any()


@pytest.mark.parametrize("name", ["mean", "matrix", "weight", "bias"])
def test_the_function_with_a_negated_argument(torch_path, name):
    plain = {
        "mean": torch.rand(8),
        "matrix": torch.rand(1, 8, 8),
        "weight": torch.rand(8),
        "bias": torch.rand(8),
    }
    lazy = copy.deepcopy(plain) | {name: negated(plain[name])}
    for training in (True, False):
        call = partial(whiten.functional.iter_norm, training=training, fused=torch_path.name != "reference")
        found, expected = (call(features((20, 8)), *each.values()) for each in (lazy, plain))
        assert_same(lazy | {"y": found}, plain | {"y": expected}, 1e-6)


@pytest.mark.parametrize("name", ["weight", "running_cov"])
def test_a_negated_tensor_in_a_compiled_layer(name):
    torch.compiler.reset()
    twin, x = randomised(whiten.IterNorm(8, momentum=0.5)), features((20, 8))
    layer = copy.deepcopy(twin)
    replace(layer, name, negated)
    layer.compile(fullgraph=True, backend="eager")
    assert_same(step(layer, x, noise(x)), step(twin, x, noise(x)), 1e-6)


def test_a_tensor_that_only_wraps_others_has_no_memory_to_read():
    layer, x = whiten.IterNorm(8, track_running_stats=False), features((20, 8), rank=8)
    torch.testing.assert_close(layer(TwoTensor(x, x.clone())).a, layer(x))
    found, expected = (direct.moments(each, 1, 2) for each in (TwoTensor(x, x.clone()), x))
    torch.testing.assert_close([each.a for each in found], list(expected), rtol=1e-5, atol=1e-6)
