"""A stored matrix acts on a column, as in the published layers, whether or not it is symmetric."""

import pytest
import torch
from cases import assert_within, dear, errors, features, noise, randomised
from oracle import as_float64, error, of

import whiten


def with_a_lopsided_matrix(layer):
    matrix = layer.whitening if isinstance(layer, whiten.SWBN) else layer.running_wm
    matrix += noise(matrix).triu() / layer.num_channels
    exact = of(randomised(layer))
    exact.matrix = as_float64(matrix)
    return layer, exact


@pytest.mark.not_interpreted
@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.ZCANorm])
def test_evaluation_and_folding_compute_the_published_product(path, kind):
    layer, _ = with_a_lopsided_matrix(path.layer(kind, 16, 2, affine=False).eval())
    layer.running_mean += 0.5
    x = features((9, 16)).to(path.device)
    published = (layer.running_wm @ (x.T.view(2, 8, 9) - layer.running_mean)).view(16, 9).T
    assert error(layer(x), published) < 1e-6
    assert error(whiten.fold(layer)(x), published) < 1e-6


@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN])
@pytest.mark.parametrize(("size", "affine"), [(8, True), (8, "dense"), (66, True), dear(130, "dense")])
def test_gradients_in_evaluation(path, kind, size, affine):
    layer, exact = with_a_lopsided_matrix(path.layer(kind, size, affine=affine).eval())
    assert_within(errors(layer, features((9, size)), exact=exact), 1e-5)


@pytest.mark.parametrize("size", [8, dear(66)])
def test_swbn_steps_from_such_a_matrix(path, size):
    layer, exact = with_a_lopsided_matrix(path.layer(whiten.SWBN, size, alpha=1e-3))
    assert_within(errors(layer, features((20, size)), exact=exact), 1e-5)


@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN])
def test_a_differentiable_backward_sees_the_same_matrix(path, kind):
    layer, exact = with_a_lopsided_matrix(path.layer(kind, 8).eval())
    x = features((9, 8)).to(path.device).requires_grad_()
    (dx,) = torch.autograd.grad(layer(x), x, noise(x), create_graph=True)
    assert error(dx, exact.step(x, noise(x), training=False)["dx"]) < 1e-5
