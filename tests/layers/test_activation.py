"""`activation=`: applied with the whitening, and recomputed in the backward."""

import copy
from functools import partial

import oracle
import pytest
import torch
from cases import (
    assert_rounds_well,
    assert_same,
    assert_within,
    channels_last,
    dear,
    errors,
    features,
    noise,
    penalty_gradients,
    randomised,
    saved_beside,
    step,
    transposed,
    uninterpreted,
    with_gaps,
)
from torch import nn

import whiten

ONE_STEP = partial(whiten.IterNorm, T=1)
SWBN = partial(whiten.SWBN, alpha=0.01)
MODULES = {"relu": nn.ReLU, "silu": nn.SiLU}
each_activation = pytest.mark.parametrize("activation", MODULES)
# One for each way to apply: in one tile, in several, and on the sample side.
each_side = pytest.mark.parametrize("shape", [(40, 8), dear((70, 66)), (12, 66)], ids=str)


def clear_of_the_kink(exact, x, training=True):
    """A gradient for the output that is zero wherever a rounding error could decide ReLU's slope."""
    linear = copy.deepcopy(exact)
    linear.activation = None
    clear = torch.tensor(abs(linear.step(x, x, training)["y"]) > 1e-3, device=x.device)
    assert clear.float().mean() > 0.9
    return noise(x).mul_(clear)


def assert_right_in_both_modes(layer, x):
    exact = oracle.of(randomised(layer))
    for training in (True, False):
        assert_within(errors(layer.train(training), x, clear_of_the_kink(exact, x, training), exact), 1e-5)


@each_activation
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (whiten.IterNorm, (40, 8)),
        (ONE_STEP, (70, 66)),
        (ONE_STEP, (12, 66)),
        dear(partial(ONE_STEP, num_groups=2, bias=False), (2, 132, 5)),
        uninterpreted(whiten.IterNorm, (300, 140)),
        (partial(ONE_STEP, num_groups=3, affine="dense"), (2, 12, 17)),
        uninterpreted(partial(ONE_STEP, affine=False), (40, 8)),
        (SWBN, (3, 8, 4, 5)),
        dear(partial(SWBN, num_groups=8), (40, 8)),
        dear(SWBN, (20, 66)),
        uninterpreted(whiten.ZCANorm, (40, 8)),
        uninterpreted(partial(whiten.ZCANorm, solver="newton_schulz"), (40, 4)),
        (whiten.CholeskyNorm, (40, 8)),
    ],
)
def test_every_layer_matches_the_oracle(path, kind, shape, activation):
    assert_right_in_both_modes(path.layer(kind, shape[1], activation=activation), features(shape, shape[1]))


def cropped(x):
    return x[:, :, 1:, 1:]


@pytest.mark.parametrize("shape", [(3, 16, 5, 6), uninterpreted((2, 66, 3, 4))], ids=str)
@pytest.mark.parametrize("layout", [channels_last, transposed, with_gaps, cropped])
def test_layouts(fused_path, layout, shape):
    """The gradient lies differently from the input, and is left as it was."""
    layer = randomised(fused_path.layer(ONE_STEP, shape[1], activation="silu"))
    x = layout(features(shape).to(fused_path.device))
    dy = noise(x).contiguous()
    given = dy.clone()
    assert_within(errors(layer, x, given), 1e-5)
    assert torch.equal(given, dy)


@each_side
def test_an_expanded_gradient(fused_path, shape):
    layer, x = randomised(fused_path.layer(ONE_STEP, shape[1], activation="silu")), features(shape)
    assert_within(errors(layer, x, torch.ones((), device=fused_path.device).expand(shape)), 1e-5)


@pytest.mark.parametrize("shape", [(2, 16, 8, 8), dear((70, 66)), dear((12, 66))], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, uninterpreted(torch.float16)], ids=str)
def test_half_precision(path, shape, dtype):
    """SiLU's gradient may be rounded on its way to the whitening, as it is between two modules."""
    relu, silu = (randomised(path.layer(ONE_STEP, shape[1], activation=name)) for name in MODULES)
    x = features(shape).to(dtype)
    assert_rounds_well(relu, x, clear_of_the_kink(oracle.of(relu), x))
    assert_within(errors(silu, x), torch.finfo(dtype).eps / 2)


@each_side
def test_a_large_mean_costs_the_recomputation_no_accuracy(fused_path, shape):
    layer = randomised(fused_path.layer(ONE_STEP, shape[1], activation="silu"))
    assert_within(errors(layer, torch.randn(shape) + 1e4), 1e-5)


def test_silu_saturates_without_overflow(path):
    layer = path.layer(ONE_STEP, 4, activation="silu")
    layer.bias.data = torch.tensor([-1e4, -100, 100, 1e4], device=path.device)
    assert_within(errors(layer, features((20, 4))), 1e-5)


@each_side
def test_relu_has_no_slope_at_zero(path, shape):
    """As where a residual block's last scale starts at zero."""
    layer, x = path.layer(ONE_STEP, shape[1], activation="relu"), features(shape)
    nn.init.zeros_(layer.weight)
    found = step(layer, x, noise(x))
    assert not any(found[name].any() for name in ("y", "dx", "dweight", "dbias"))


@pytest.mark.parametrize("shape", [(40, 8), uninterpreted((70, 66)), dear((12, 66))], ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wanted", ["dx", "dweight", "dbias"])
def test_only_the_gradient_asked_for(fused_path, shape, training, wanted):
    layer = randomised(fused_path.layer(ONE_STEP, shape[1], activation="silu")).train(training)
    x = features(shape).to(fused_path.device)
    expected = oracle.of(layer).step(x, noise(x), training)[wanted]
    tensors = {"dx": x, "dweight": layer.weight, "dbias": layer.bias}
    for name, tensor in tensors.items():
        tensor.requires_grad_(name == wanted)
    layer(x).backward(noise(x))
    assert oracle.error(tensors[wanted].grad, expected) < 1e-5


@each_activation
@each_side
def test_nan_is_passed_on(path, shape, activation):
    """A gradient scaler must see it."""
    layer, x = path.layer(ONE_STEP, shape[1], activation=activation), features(shape)
    x[3, 1] = torch.nan
    found = step(layer, x, noise(x))
    assert all(found[name].isnan().all() for name in ("y", "dx", "dweight"))
    y = layer.eval()(x.to(path.device))
    assert y[3, 1].isnan() and y[:3].isfinite().all()


def test_relu_stops_an_infinite_gradient_where_it_is_flat(path):
    layer, x = randomised(path.layer(ONE_STEP, 8, activation="relu")), features((40, 8))
    exact = oracle.of(layer)
    dy = clear_of_the_kink(exact, x)
    expected = exact.step(x, dy)
    found = step(layer, x, dy.masked_fill(torch.tensor(expected["y"] == 0) & (dy != 0), torch.inf))
    assert oracle.error(found["dx"], expected["dx"]) < 1e-5


@each_activation
def test_the_output_may_be_overwritten_and_the_backward_repeated(path, activation):
    layer, x = randomised(path.layer(SWBN, 8, activation=activation)), features((40, 8))
    exact = oracle.of(layer)
    x, dy = x.to(path.device).requires_grad_(), clear_of_the_kink(exact, x).to(path.device)
    y = layer(x).sub_(5)
    layer(x.square())  # moves the matrix before the backward
    expected = exact.step(x, dy)["dx"]
    for _ in range(2):
        assert oracle.error(torch.autograd.grad(y, x, dy, retain_graph=True)[0], expected) < 1e-5


@pytest.mark.not_interpreted
@each_activation
@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN])
@pytest.mark.parametrize("training", [True, False])
def test_second_order_gradients_are_those_of_two_modules(path, kind, training, activation):
    fused = randomised(path.layer(kind, 8, activation=activation)).train(training)
    apart = nn.Sequential(randomised(path.layer(kind, 8)).train(training), MODULES[activation]())
    x = features((24, 8), rank=8).to(path.device).requires_grad_()
    assert_same(penalty_gradients(fused, x), penalty_gradients(apart, x), 1e-4)


@pytest.mark.not_interpreted
@each_activation
@pytest.mark.parametrize("shape", [(4, 16, 8, 8), (12, 66)], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_it_saves_no_more_than_the_layer_without_it(fused_path, shape, training, activation):
    plain, fused = (fused_path.layer(whiten.IterNorm, shape[1], activation=a) for a in (None, activation))
    x = features(shape).to(fused_path.device)
    assert 0 < saved_beside(fused.train(training), x) == saved_beside(plain.train(training), x)


@each_activation
@pytest.mark.parametrize("training", [True, False])
def test_the_functions_take_it(training, activation):
    def outputs(**keywords):
        x, mean, matrix = features((20, 8)), torch.zeros(8), torch.eye(8)[None]
        keywords["training"] = training
        by_swbn = whiten.functional.swbn(x, mean, torch.ones(8), matrix, **keywords)
        return torch.stack([by_swbn, whiten.functional.iter_norm(x, mean, matrix, **keywords)])

    torch.testing.assert_close(outputs(activation=activation), MODULES[activation]()(outputs()))


def test_it_is_shown_and_adds_nothing_to_the_state():
    layer = whiten.IterNorm(8, activation="relu")
    assert "activation='relu'" in repr(layer) and "activation" not in repr(whiten.IterNorm(8))
    assert_same(layer.state_dict(), whiten.IterNorm(8).state_dict())
