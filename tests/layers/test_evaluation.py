"""Evaluation gives unseen samples the scale that they have in training, with no further step."""

import copy
import functools

import oracle
import pytest
import torch
from cases import features

import whiten

WIDTH = 96
KINDS = {f"T={T}": functools.partial(whiten.IterNorm, T=T) for T in (0, 2, 5, 8, 10, 12, 15, 20)} | {
    "eigh": whiten.ZCANorm,
    "scaled steps": functools.partial(whiten.ZCANorm, solver="newton_schulz"),
    "Cholesky": whiten.CholeskyNorm,
    "shrunk Cholesky": functools.partial(whiten.CholeskyNorm, shrinkage=0.01),
}
EXACT = {name: KINDS[name] for name in ("T=20", "eigh", "scaled steps", "Cholesky")}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
each_exact_kind = pytest.mark.parametrize("kind", EXACT.values(), ids=EXACT)


@functools.cache
def population(name, width=WIDTH):
    generator = torch.Generator().manual_seed(0)
    if name == "rectified":
        return features((24_000, width), rank=16)
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    spread = torch.ones(width) if name == "white" else torch.arange(1, width + 1) ** -1.0
    return 0.01 * torch.randn(24_000, width, generator=generator) * spread @ rotation + 3


def trained(kind, data, batch, steps, **options):
    layer = kind(data.shape[1], affine=False, **options)
    for x in data.split(batch)[:steps]:
        layer(x)
    return layer


def evaluation_over_training(layer, data, batch):
    """The output's standard deviation on samples from the end of `data`, which training has not reached."""
    fresh, twin = data[-max(480, 2 * batch) :], copy.deepcopy(layer).train()
    return float(layer.eval()(fresh).std() / torch.cat([twin(x) for x in fresh.split(batch)]).std())


@each_kind
@pytest.mark.parametrize("name", ["rectified", "white", "power law"])
def test_the_scale_is_that_of_training_at_any_batch_size(kind, name):
    for batch in (WIDTH // 8, WIDTH // 2, WIDTH, 5 * WIDTH):
        layer = trained(kind, population(name), batch, steps=25)
        assert 0.8 < evaluation_over_training(layer, population(name), batch) < 1.2, batch


@each_exact_kind
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_from_the_first_batch_on(kind, steps):
    for batch in (WIDTH // 8, WIDTH // 2, WIDTH, 5 * WIDTH):
        layer = trained(kind, population("rectified"), batch, steps)
        assert 0.75 < evaluation_over_training(layer, population("rectified"), batch) < 1.25, batch


@each_exact_kind
@pytest.mark.parametrize("momentum", [None, 0.1, 0.5])
def test_with_any_momentum(kind, momentum):
    layer = trained(kind, population("rectified"), 24, steps=60, momentum=momentum)
    assert 0.75 < evaluation_over_training(layer, population("rectified"), 24) < 1.25


def test_at_the_shape_of_self_supervised_learning():
    data = population("rectified", 512)
    assert 0.9 < evaluation_over_training(trained(KINDS["T=20"], data, 256, steps=12), data, 256) < 1.1


@each_exact_kind
@pytest.mark.parametrize(("batch", "calibration"), [(12, 2400), (48, 2400), (48, 48), (480, 2400), (480, 96)])
def test_after_recalibration_on_much_or_little(kind, batch, calibration):
    data = population("rectified")
    layer = trained(kind, data, batch, steps=25)
    for _ in range(2):
        whiten.recalibrate(layer, data[12_000 : 12_000 + calibration].split(400))
        assert 0.75 < evaluation_over_training(layer, data, batch) < 1.25


@each_kind
@pytest.mark.parametrize("batch", [6, 200])
def test_the_matrix_is_the_oracles(kind, batch):
    layer = kind(32, num_groups=2, dtype=torch.float64, eps=1e-3)
    exact = oracle.of(layer)
    for x in features((4 * batch, 32)).double().split(batch):
        layer(x), exact.step(x, x)
    expected = [exact.evaluation_matrix(group).T for group in range(2)]
    assert oracle.error(layer.running_wm, expected) < 1e-4


@each_exact_kind
def test_plenty_of_samples_get_no_ridge(kind):
    x = features((2000, 16), rank=16)
    layer = kind(16, momentum=1.0)
    assert oracle.error(layer(x), layer.eval()(x)) < 1e-4


@each_exact_kind
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e4])
def test_dead_and_repeated_channels_stay_small(kind, scale):
    data = population("rectified")[:4000].clone() * scale
    data[:, 0], data[:, 1], data[:, 2] = 0, data[:, 3], data[:, 4] + data[:, 5]
    layer = trained(kind, data, 240, steps=10, eps=1e-5 * min(scale, 1) ** 2)
    assert 0.8 < evaluation_over_training(layer, data, 240) < 1.2


def test_large_batches_keep_up_with_moving_features():
    layer, x = whiten.ZCANorm(8), features((1024, 8), rank=8)
    for step in range(30):
        moved = x @ torch.linalg.matrix_exp(0.02 * step * (torch.ones(8, 8).triu() - torch.ones(8, 8).tril()))
        y = layer(moved)
    assert oracle.error(layer.eval()(moved), y) < 0.15


@pytest.mark.parametrize("cast", ["float", "bfloat16"])
def test_exact_zca_evaluates_directions_that_a_float32_covariance_would_lose(cast):
    rotation = torch.linalg.qr(torch.randn(16, 16)).Q
    x = torch.randn(2000, 16) * torch.logspace(3, -2, 16) @ rotation
    layer = getattr(whiten.ZCANorm(16, affine=False), cast)()
    assert oracle.error(layer(x), layer.eval()(x)) < 1e-2


def test_cholesky_keeps_the_channels_at_zero_that_a_small_batch_leaves_there():
    data = population("rectified")
    layer = trained(whiten.CholeskyNorm, data, 48, steps=25)
    in_training, in_evaluation = layer(data[-48:]).std(0), layer.eval()(data[-2000:-48]).std(0)
    assert (in_training[52:] < 0.2).all() and not in_evaluation[48:].any()
    assert ((in_evaluation[:46] - 1).abs() < 0.3).all()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("items", "share"), [(2, 0.1), (16, 0.4), (64, 0.8)])
def test_a_few_large_images_count_as_a_small_batch(torch_path, items, share, masked):
    layer, x = torch_path.layer(whiten.IterNorm, 4), 1 + torch.randn(items, 4, 16, 16)
    layer.num_batches_tracked.fill_(100)
    layer(x, mask=torch.ones(items, 16, 16, dtype=torch.bool) if masked else None)
    assert oracle.error(layer.running_mean, share * x.mean((0, 2, 3))) < 1e-5
