"""The emulated CUDA backward on gradients that are hard to round well."""

import cases
import cuda_on_cpu
import pytest
import torch
from cuda_on_cpu.layers import cuda_backward

from whiten import SWBN, IterNorm

pytestmark = cuda_on_cpu.needs_source


def errors(layer, x, dy):
    with cuda_backward(cuda_on_cpu.load()):
        return cases.errors(cases.randomised(layer), x, dy)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("shape", "mean"), [((300, 64), 0), ((300, 1), 0), ((5, 24, 7, 7), 100)])
@pytest.mark.parametrize("layer", [IterNorm, SWBN])
def test_bfloat16_input_costs_a_float32_weight_gradient_nothing(layer, shape, mean, training):
    x = (cases.features(shape) + mean).bfloat16()
    assert errors(layer(shape[1]).train(training), x, cases.noise(x))["dweight"] < 2e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_equal_samples_do_not_pile_up_an_error_where_dy_has_a_mean(dtype):
    x = cases.features((16, 16, 32, 32)).to(dtype)
    assert errors(IterNorm(16), x, cases.noise(x) + 1)["dweight"] < 1e-5
