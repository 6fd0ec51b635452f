"""`layer(x, mask=...)`: the valid positions are whitened as a batch of their own, and the rest are zero."""

import copy

import oracle
import pytest
import torch
from cases import assert_same, assert_within, errors_in, features, noise, randomised, statistics, step
from torch.utils.checkpoint import checkpoint

import whiten

each_layer = pytest.mark.parametrize(
    "kind", [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm, whiten.CholeskyNorm]
)


def padded(shape, axis=1, share=0.4, seed=0):
    """An input and an output gradient that are NaN and inf at the masked positions, and the mask."""
    x = features(shape, rank=8, axis=axis, seed=seed)
    mask = torch.rand(x.select(axis, 0).shape, generator=torch.Generator().manual_seed(seed)) < share
    padding = ~mask.unsqueeze(axis % x.dim())
    return x.masked_fill(padding, torch.nan), noise(x).masked_fill(padding, torch.inf), mask


def masked_step(layer, x, dy, mask, call=None):
    x = x.detach().requires_grad_()
    y = (layer if call is None else call)(x, mask=mask)
    layer.zero_grad()
    y.backward(dy)
    gradients = {f"d{name}": parameter.grad.clone() for name, parameter in layer.named_parameters()}
    return {"y": y.detach(), "dx": x.grad, **gradients, **statistics(layer)}


@each_layer
@pytest.mark.parametrize(
    ("shape", "axis", "activation"),
    [
        ((90, 8), 1, None),
        ((8, 90), 0, None),
        ((6, 15, 8), -1, "silu"),
        ((4, 8, 5, 5), 1, "relu"),
        ((3, 4, 8, 2, 4), 2, None),
    ],
)
def test_against_the_oracle(torch_path, kind, shape, axis, activation):
    layer = randomised(torch_path.layer(kind, 8, 2, channel_axis=axis, activation=activation))
    exact = oracle.of(layer)
    exact.axis = 1
    for seed, training in enumerate([True, True, False]):
        x, dy, mask = padded(shape, axis, seed=seed)
        expected = exact.step(x.movedim(axis, -1)[mask], dy.movedim(axis, -1)[mask], training)
        found = masked_step(layer.train(training), x, dy, mask)
        for name in ("y", "dx"):
            assert not found[name].movedim(axis, -1)[~mask].any()
            found[name] = found[name].movedim(axis, -1)[mask]
        assert_within(errors_in(found, expected), 2e-5)


@each_layer
@pytest.mark.parametrize(
    "options", [{"track_running_stats": False}, {"momentum": None}, {"num_features": None}], ids=str
)
@pytest.mark.parametrize("training", [True, False])
def test_with_other_options(kind, options, training):
    layer, twin = (kind(**{"num_features": 8} | options, channel_axis=-1).train(training) for _ in range(2))
    x, dy, mask = padded((6, 15, 8), -1)
    found = masked_step(layer, x, dy, mask)
    found |= {name: found[name][mask] for name in ("y", "dx")}
    assert_same(found, step(twin, x[mask], dy[mask]), 1e-5)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_dtype_and_memory_format_are_kept(training, dtype, memory_format):
    x, _, mask = padded((4, 8, 5, 5))
    x = x.to(dtype, memory_format=memory_format).requires_grad_()
    y = whiten.IterNorm(8).train(training)(x, mask=mask)
    assert (y.dtype, y.stride()) == (dtype, x.stride())
    y.relu_().sum().backward()
    assert x.grad.isfinite().all() and x.isnan().any()


@each_layer
@pytest.mark.parametrize("training", [True, False])
def test_no_valid_position(kind, training):
    layer = randomised(kind(8)).train(training)
    before = copy.deepcopy(layer.state_dict())
    found = masked_step(layer, *padded((4, 8, 5), share=0))
    assert not any(found[name].any() for name in ("y", "dx", "dweight", "dbias"))
    assert_same(layer.state_dict(), before)


@each_layer
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(kind, reentrant):
    options = {"alpha": 1e-2} if kind is whiten.SWBN else {}
    layer, twin = (randomised(kind(8, momentum=0.0, **options)) for _ in range(2))
    batch = padded((6, 8, 15))
    found = masked_step(layer, *batch, lambda x, mask: checkpoint(layer, x, mask, use_reentrant=reentrant))
    expected = masked_step(twin, *batch)
    expected["num_batches_tracked"] *= 2  # the recomputation counts, as in BatchNorm
    assert_same(found, expected, 1e-6)


@pytest.mark.parametrize(
    ("kind", "training"),
    [
        (whiten.IterNorm, False),
        (whiten.IterNorm, True),
        pytest.param(whiten.SWBN, True, marks=pytest.mark.slow),
    ],
)
def test_compiled(kind, training):
    torch.compiler.reset()
    layer, twin = (randomised(kind(8)).train(training) for _ in range(2))
    compiled = torch.compile(layer, fullgraph=not training, backend="eager")
    for seed, share in enumerate([0.4, 0.7, 0]):
        batch = padded((6, 8, 15), share=share, seed=seed)
        assert_same(masked_step(layer, *batch, compiled), masked_step(twin, *batch), 1e-5)


def test_one_graph_is_refused_in_training_with_the_reason():
    torch.compiler.reset()
    x, _, mask = padded((6, 8, 15))
    with pytest.raises(RuntimeError, match="fullgraph=False"):
        torch.compile(whiten.IterNorm(8), fullgraph=True, backend="eager")(x, mask=mask)


def test_evaluation_exports():
    layer = randomised(whiten.IterNorm(8)).eval()
    (x, _, mask), (other, _, other_mask) = (padded((6, 8, 15), seed=seed) for seed in range(2))
    exported = torch.export.export(layer, (x, mask)).module()
    torch.testing.assert_close(exported(other, other_mask), layer(other, other_mask))


def test_meta_device():
    with torch.device("meta"):
        assert whiten.SWBN(8)(torch.empty(4, 8, 3), mask=torch.empty(4, 3, dtype=torch.bool)).is_meta


@pytest.mark.parametrize("width", [8, None])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(4, 5, dtype=torch.long), r"mask.*bool.*attention_mask.bool\(\).*int64"),
        ([[True] * 5] * 4, "mask.*bool.*list"),
        (torch.ones(4, 1, 5, dtype=torch.bool), r"mask.*shape \(4, 5\)"),
        (torch.ones(5, 4, dtype=torch.bool), r"mask.*shape \(4, 5\)"),
        (torch.ones(4, 5, dtype=torch.bool, device="meta"), "mask.*meta"),
        (torch.arange(20).view(4, 5) == 3, "more than 1 value per channel.*mask"),
    ],
)
def test_bad_masks(width, mask, message):
    layer = whiten.SWBN(width)
    with pytest.raises((TypeError, ValueError), match=message):
        layer(torch.randn(4, 8, 5), mask=mask)
    assert layer.num_features == width and not layer.running_mean.any()
