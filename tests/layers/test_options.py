"""`bias=False`, `affine="dense"` and each kind of `momentum`, on every layer."""

import copy
from functools import partial

import oracle
import pytest
import torch
from cases import (
    assert_follows_the_oracle,
    assert_same,
    assert_within,
    dear,
    errors_in,
    features,
    noise,
    randomised,
    statistics,
    step,
    uninterpreted,
)

import whiten

each_layer = pytest.mark.parametrize(
    "kind", [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm, whiten.CholeskyNorm]
)
COUNT = "num_batches_tracked"


def averages(layer):
    names = "running_mean", "running_var", "running_cov", "running_power"
    return {name: buffer.clone() for name, buffer in layer.named_buffers() if name in names}


def mean_over(kind, batches):
    """The mean of the statistics that a new layer with momentum 1 takes from each batch."""
    each = []
    for x in batches:
        layer = kind(8, 2, momentum=1.0)
        layer(x)
        each.append(averages(layer))
    return {name: torch.stack([one[name] for one in each]).mean(0) for name in each[0]}


@each_layer
@pytest.mark.parametrize("shape", [(40, 8, 3), (3, 8)])
@pytest.mark.parametrize(("affine", "bias"), [(True, False), ("dense", True), ("dense", False)])
def test_a_dense_scale_or_no_bias(torch_path, kind, shape, affine, bias):
    layer = torch_path.layer(kind, 8, 2, affine=affine, bias=bias, eps=1e-2)
    assert ("bias" in layer.state_dict()) == ("bias=False" not in repr(layer)) == bias
    assert_follows_the_oracle(randomised(layer), features(shape), 2e-5)


@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.ZCANorm])  # SWBN's is among its own tests
def test_dense_scale_on_the_kernels(kernel_path, kind):
    layer = kernel_path.layer(kind, 8, 2, affine="dense", bias=False, eps=1e-2)
    assert_follows_the_oracle(randomised(layer), features((40, 8, 3)), 2e-5)


@each_layer
def test_a_dense_scale_starts_as_the_plain_one(kind):
    x = features((30, 8), rank=8)
    torch.testing.assert_close(kind(None, 2, affine="dense")(x), kind(8, 2)(x))


@each_layer
@pytest.mark.parametrize("affine", [True, "dense"])
@pytest.mark.parametrize("tracked", [True, False])
def test_a_lazy_layer_with_no_bias_loads(kind, affine, tracked):
    options = {"num_groups": 2, "affine": affine, "bias": False, "track_running_stats": tracked}
    source, lazy = randomised(kind(8, **options)), kind(**options)
    lazy.load_state_dict(source.state_dict())
    assert_same(lazy.state_dict(), source.state_dict())
    lazy.reset_parameters()
    assert_same(lazy.state_dict(), kind(8, **options).state_dict())


@each_layer
@pytest.mark.parametrize("affine", [True, "dense"])
def test_a_layer_with_no_bias_folds(kind, affine):
    layer, x = randomised(kind(8, 2, affine=affine, bias=False)), features((30, 8))
    layer(x)
    torch.testing.assert_close(whiten.fold(layer)(x), layer.eval()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "channels"),
    [
        (partial(whiten.IterNorm, T=1), 4),
        dear(partial(whiten.IterNorm, T=1), 66),
        uninterpreted(whiten.SWBN, 4),
    ],
)
@pytest.mark.parametrize("momentum", ["auto", uninterpreted(None), uninterpreted(0.3)])
def test_each_batch_gets_its_share(path, kind, channels, momentum):
    """For "auto" on four channels: 1/n twice, the most, by the size, 1/n again, and the least."""
    layer = path.layer(kind, channels, momentum=momentum)
    exact = oracle.of(layer)
    for seed, (samples, earlier) in enumerate([(9, 0), (9, 1), (230, 2), (90, 3), (9, 4), (9, 99)]):
        layer.num_batches_tracked[:] = exact.batches[:] = earlier
        x = features((samples, channels), seed=seed)
        layer(x.to(path.device))
        expected = exact.step(x, x)
        assert_within(errors_in(statistics(layer), expected), 1e-5)


@pytest.mark.parametrize("shape", [(30, 8), (9, 66)])
def test_no_momentum_moves_no_bit(path, shape):
    layer = path.layer(whiten.IterNorm, shape[1], T=1)
    layer(features(shape).to(path.device))
    layer.momentum, expected = 0.0, statistics(layer)
    layer(features(shape, seed=1).to(path.device))
    expected[COUNT] += 1
    torch.testing.assert_close(statistics(layer), expected, rtol=0, atol=0)


@each_layer
@pytest.mark.parametrize("scale", [1e-8, 1e12])
def test_cumulative_average(torch_path, kind, scale):
    layer = torch_path.layer(kind, 8, 2, momentum=None)
    batches = [scale * torch.randn(30, 8).add(shift) for shift in range(4)]
    for x in batches:
        layer(x)
    layer.eval()(batches[0])
    assert_same(averages(layer), mean_over(kind, batches), 1e-5)
    assert layer.num_batches_tracked.tolist() == [4, 4]


@each_layer
def test_momentum_changes_no_output_or_gradient(kind):
    x = features((30, 8))
    found, expected = (step(randomised(kind(8, momentum=m)), x, noise(x)) for m in (None, 1.0))
    assert_same(found, expected, 1e-7)


@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN, uninterpreted(whiten.ZCANorm)])
def test_bad_batches_are_not_counted(path, kind):
    layer, (first, spoilt, last) = path.layer(kind, 8, 2, momentum=None), torch.randn(3, 30, 8)
    with_nan = spoilt.clone()
    with_nan[3, 5] = torch.nan
    for x in (torch.empty(0, 8), torch.full((30, 8), torch.inf), first, with_nan, last):
        layer(x.to(path.device))
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(first[:1].to(path.device))
    assert layer.num_batches_tracked.tolist() == [3, 2]
    for group, batches in enumerate([(first, spoilt, last), (first, last)]):
        for name, expected in mean_over(kind, batches).items():
            torch.testing.assert_close(
                getattr(layer, name).cpu().view(2, -1)[group], expected.view(2, -1)[group]
            )


@each_layer
@pytest.mark.parametrize("width", [8, None])
@pytest.mark.parametrize("assign", [False, True])
def test_the_count_is_saved(kind, width, assign):
    source, resumed, batches = kind(8, 2, momentum=None), kind(width, 2, momentum=None), torch.randn(3, 30, 8)
    for x in batches[:2]:
        source(x)
    resumed.load_state_dict(dict(source.state_dict()), assign=assign)  # as safetensors, without metadata
    resumed.half().float()(batches[2])
    assert_same(averages(resumed), mean_over(kind, batches), 1e-5)
    assert resumed.num_batches_tracked.dtype == torch.long


@each_layer
def test_a_cumulative_average_goes_on_from_the_batches_so_far(kind):
    layer, batches = kind(8, 2, momentum=0.5), torch.randn(4, 30, 8)
    for x in batches[:3]:
        layer(x)
    layer.momentum, before = None, averages(layer)
    layer(batches[3])
    expected = {
        name: 0.75 * before[name] + 0.25 * last for name, last in mean_over(kind, batches[3:]).items()
    }
    assert_same(averages(layer), expected, 1e-5)


@each_layer
def test_a_reset_starts_the_average_again(kind):
    layer, batches = kind(8, 2, momentum=None), torch.randn(3, 30, 8)
    layer(batches[0])
    layer.reset_running_stats()
    layer = copy.deepcopy(layer)
    for x in batches[1:]:
        layer(x)
    assert_same(averages(layer), mean_over(kind, batches[1:]), 1e-5)


def test_a_cumulative_average_compiles_to_one_graph():
    torch.compiler.reset()
    kind = whiten.IterNorm
    layer, batches = kind(8, 2, momentum=None), torch.randn(3, 30, 8).unbind()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(batches[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (batches[1], batches[1] * torch.nan, batches[2]):
            compiled(x)
    assert_same(averages(layer), mean_over(kind, batches), 1e-5)


@each_layer
def test_a_cumulative_average_advances_under_torch_func(kind):
    layer, batches = kind(8, 2, momentum=None), torch.randn(2, 30, 8)
    for x in batches:
        torch.func.grad(lambda x: layer(x).pow(3).sum())(x)
    assert_same(averages(layer), mean_over(kind, batches), 1e-5)


@each_layer
def test_an_untracked_layer_has_no_count(kind):
    layer = kind(8, momentum=None, track_running_stats=False)
    layer(torch.randn(30, 8))
    assert COUNT not in layer.state_dict()
