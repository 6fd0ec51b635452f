"""The baselines compute the papers' formulas; a wrong baseline would make every comparison meaningless."""

import pytest
import torch
from torch.testing import assert_close

from whiten._published import PublishedIterNorm, PublishedSWBN

LAYOUTS = [
    ((20, 6), torch.contiguous_format),
    ((4, 6), torch.contiguous_format),
    ((5, 6, 7), torch.contiguous_format),
    ((1, 6, 9), torch.contiguous_format),
    ((5, 6, 3, 4), torch.contiguous_format),
    ((5, 6, 1, 2), torch.contiguous_format),
    ((5, 6, 3, 4), torch.channels_last),
    ((3, 6, 2, 3, 2), torch.channels_last_3d),
]


def batch(shape, memory_format=torch.contiguous_format):
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=torch.float64).cumsum(1) + 1
    return x.contiguous(memory_format=memory_format).requires_grad_()


def randomised(layer):
    for parameter in layer.double().parameters():
        torch.nn.init.normal_(parameter)
    return layer


def groups_of(x, groups):
    return x.movedim(1, -1).flatten(0, -2).chunk(groups, 1)


def assemble(parts, x, layer):
    y = torch.cat(parts, 1)
    if layer.weight is not None:
        y = y * layer.weight + layer.bias
    return y.reshape(x.movedim(1, -1).shape).movedim(-1, 1)


def definition(rows, T):
    centred = rows - rows.mean(0)
    p = torch.eye(rows.shape[1], dtype=rows.dtype)
    sigma = centred.T @ centred / len(rows) + 1e-5 * p
    for _ in range(T):
        p = 1.5 * p - 0.5 * p @ p @ p @ sigma / sigma.trace()
    return p / sigma.trace().sqrt()


def assert_same_function(y, expected, x, layer):
    assert_close(y, expected)
    assert y.is_contiguous() == x.is_contiguous()
    assert y.movedim(1, -1).is_contiguous() == x.movedim(1, -1).is_contiguous()
    inputs, dy = [x, *layer.parameters()], torch.randn_like(y)
    assert_close(torch.autograd.grad(y, inputs, dy), torch.autograd.grad(expected, inputs, dy))


@pytest.mark.parametrize(("shape", "memory_format"), LAYOUTS)
@pytest.mark.parametrize(("groups", "T", "affine"), [(1, 5, True), (2, 1, False), (3, 0, True), (6, 2, True)])
def test_iternorm_follows_the_definition(shape, memory_format, groups, T, affine):
    x, layer = batch(shape, memory_format), randomised(PublishedIterNorm(6, groups, T, affine=affine))
    expected = [(rows - rows.mean(0)) @ definition(rows, T) for rows in groups_of(x, groups)]
    assert_same_function(layer(x), assemble(expected, x, layer), x, layer)


def test_iternorm_evaluates_with_its_running_statistics():
    x, layer = batch((5, 6, 3, 4)), randomised(PublishedIterNorm(6, 2, momentum=0.25))
    layer(x)
    parts = groups_of(x, 2)
    means = torch.stack([0.25 * rows.mean(0) for rows in parts]).detach()
    matrices = torch.stack([0.75 * torch.eye(3) + 0.25 * definition(rows, 5) for rows in parts]).detach()
    state = {"weight": layer.weight, "bias": layer.bias, "running_mean": means[..., None]}
    assert_close(dict(layer.state_dict()), state | {"running_wm": matrices})
    expected = [(rows - mean) @ w for rows, mean, w in zip(parts, means, matrices, strict=True)]
    assert_same_function(layer.eval()(x), assemble(expected, x, layer), x, layer)


def test_iternorm_reads_track_running_stats_on_each_call():
    x, layer = batch((20, 6)), PublishedIterNorm(6).double()
    layer.track_running_stats = False
    by_batch = layer(x)
    assert_close(layer.eval()(x), by_batch)
    layer.track_running_stats = True
    assert_close(layer(x), x)


@pytest.mark.parametrize(("shape", "memory_format"), LAYOUTS)
def test_swbn_follows_the_kl_rule_over_two_calls(shape, memory_format):
    x, layer = batch(shape, memory_format), randomised(PublishedSWBN(6, 2, alpha=0.1))
    outputs = [layer(x), layer(x)]
    eye = torch.eye(3, dtype=torch.float64)
    matrices = [eye, eye]
    for y in outputs:
        expected = []
        for group, rows in enumerate(groups_of(x, 2)):
            xs = (rows - rows.mean(0)) / (rows.var(0, correction=0) + 1e-8).sqrt()
            w, r = matrices[group], (xs.T @ xs / len(xs)).detach()
            w = w - 0.1 * (w @ r @ w.T - eye) @ w
            matrices[group] = (w + w.T) / 2
            expected.append(xs @ matrices[group])
        assert_same_function(y, assemble(expected, x, layer), x, layer)
    assert_close(layer.whitening, torch.stack(matrices))


@pytest.mark.parametrize("layer", [PublishedIterNorm, PublishedSWBN])
def test_half_precision_is_computed_in_float32_even_under_autocast(layer):
    x = batch((5, 6, 3, 4)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(6)(x)
    assert_close(y, layer(6)(x.float()).bfloat16(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [PublishedIterNorm, PublishedSWBN])
def test_traces_as_one_graph(layer):
    x, eager, traced = batch((5, 6, 3, 4)), layer(6, 2).double(), layer(6, 2).double()
    y = torch.compile(traced, fullgraph=True, backend="aot_eager")(x)
    assert_same_function(y, eager(x), x, torch.nn.Identity())
    assert_close(traced.state_dict(), eager.state_dict())


def test_groups_must_divide_the_width():
    with pytest.raises(ValueError, match="num_groups"):
        PublishedIterNorm(6, 4)
