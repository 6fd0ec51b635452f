"""Each baseline of the benchmarks computes what it is named for, and so does our side of the comparison."""

import pytest
import torch
from bench_scripts import load
from harness import functions, profiling, variants
from harness.cases import Case

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "name",
    [
        "sqrt,8x8",
        "inv_sqrt,2x8x8",
        pytest.param("pca-fit,12x40", marks=pytest.mark.slow),
        pytest.param("pca-transform,200x8", marks=pytest.mark.slow),
        pytest.param("w-mse,32x8", marks=pytest.mark.slow),
    ],
)
def test_both_sides_of_a_comparison_are_right(name):
    found = functions.measure(name, CPU, 0, print).figures
    assert max(found["Its error"].value, found["Our error"].value) < 1e-4


def test_orthogonalize_is_timed_at_no_less_than_muons_accuracy():
    found = functions.measure("orthogonalize,16x64", CPU, 0, print).figures
    assert found["Our error"].value < found["Its error"].value < 0.3


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_the_muon_iteration_is_the_optimisers(shape):
    weight, gradient = torch.zeros(shape, requires_grad=True), torch.randn(shape)
    weight.grad = gradient.clone()
    torch.optim.Muon([weight], lr=1, weight_decay=0, momentum=0).step()
    step = -weight.detach() / max(1, shape[0] / shape[1]) ** 0.5
    assert functions.relative_error(functions.muon_iteration(gradient), step) < 0.05  # It works in bfloat16.


def test_batchnorm_with_relu_saves_two_activations_and_a_fused_layer_one():
    case = Case.parse("16x4x16x16,channels-last,relu")
    built = [variants.build(layer, case, *case.tensors(CPU)) for layer in ("batchnorm", "iternorm", "swbn")]
    assert all(passes.forward().min() == 0 for passes in built)
    saved = [profiling.saved_bytes(passes.forward) / case.nbytes for passes in built]
    assert saved == pytest.approx([2, 1, 1], abs=0.05)


@pytest.mark.slow
def test_the_simclr_loss_is_lightlys(monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # or importing it calls its server
    loss = pytest.importorskip("lightly.loss").NTXentLoss(temperature=0.5)
    first, second = torch.randn(2, 5, 7, requires_grad=True)
    torch.testing.assert_close(load("overhead").nt_xent(first, second), loss(first, second))
