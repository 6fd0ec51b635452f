"""FlopCounterMode, forward-mode differentiation, and gradients for many cotangents at once."""

import oracle
import pytest
import torch
from cases import features, noise, randomised
from torch.utils.flop_counter import FlopCounterMode

import whiten

LAYERS = [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm, whiten.CholeskyNorm]


def operations(layer, x):
    with FlopCounterMode(display=False) as forward:
        y = layer(x.requires_grad_())
    with FlopCounterMode(display=False) as backward:
        y.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_count_is_near_that_of_the_references_own_products(kind, training):
    """The fused backward takes three products over the activation, or two, where autograd takes four."""
    x = features((16, 32, 8, 8))
    fused, plain = (operations(kind(32, 2, fused=fused).train(training), x) for fused in (True, False))
    assert fused[0] == pytest.approx(plain[0], rel=0.05)
    assert 0.45 * plain[1] <= fused[1] <= plain[1]


def test_the_sample_side_counts_its_smaller_matrices():
    x = features((16, 256))
    assert (
        0
        < operations(whiten.IterNorm(256), x)[0]
        < 0.01 * operations(whiten.IterNorm(256, fused=False), x)[0]
    )


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("fused", [True, False])
def test_jvp_is_the_transpose_of_the_gradient(kind, fused):
    layer = randomised(kind(6, 2, track_running_stats=False, fused=fused)).double().eval()
    x = features((20, 6), rank=6).double().requires_grad_()
    _, tangent = torch.func.jvp(layer, (x.detach(),), (noise(x, 1),))
    (dx,) = torch.autograd.grad(layer(x), x, noise(x, 2))
    assert oracle.error((tangent * noise(x, 2)).sum(), (dx * noise(x, 1)).sum()) < 1e-9
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_exact_zca_refuses_a_second_derivative_in_any_mode(outer, inner):
    layer = whiten.ZCANorm(2, track_running_stats=False)
    with pytest.raises(RuntimeError, match="no second-order gradient"):
        outer(inner(lambda x: layer(x).pow(3).sum()))(torch.randn(5, 2))


@pytest.mark.parametrize("kind", LAYERS)
def test_a_vectorised_jacobian(kind):
    layer, x = randomised(kind(3, track_running_stats=False)).eval(), torch.randn(7, 3)
    jacobian = torch.autograd.functional.jacobian
    assert oracle.error(jacobian(layer, x, vectorize=True), jacobian(layer, x)) < 1e-5


def test_a_layer_that_is_folded_while_operations_are_counted_is_solved_first():
    layer, x = whiten.IterNorm(8), features((30, 8))
    layer(x)
    with FlopCounterMode(display=False):
        folded = whiten.fold(layer)
    assert oracle.error(folded(x), layer.eval()(x)) < 1e-5
