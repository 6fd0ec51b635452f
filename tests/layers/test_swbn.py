"""SWBN against the float64 oracle, on every path."""

import oracle
import pytest
import torch
from cases import assert_rounds_well, assert_within, dear, errors, features, noise, randomised, uninterpreted

import whiten

each_rule = pytest.mark.parametrize("criterion", ["kl", "fro"])
each_solver = pytest.mark.parametrize("size", [24, 72], ids=["small", "tiled"])


def make(path, channels, *arguments, **keywords):
    return randomised(path.layer(whiten.SWBN, channels, *arguments, **{"alpha": 1e-2, **keywords}))


@each_rule
def test_many_steps_match_the_oracle(path, criterion):
    steps = 5 if path.name == "kernels" else 50
    layer = make(path, 20, criterion=criterion, alpha=0.5 / steps)
    exact = oracle.of(layer)
    for seed in range(steps):
        assert_within(errors(layer, features((30, 20), seed=seed), exact=exact), 1e-5)
    assert oracle.error(layer.whitening, torch.eye(20)) > 0.05
    assert_within(errors(layer.eval(), features((30, 20)), exact=exact), 1e-5)


@pytest.mark.parametrize("size", [24, dear(66)], ids=["small", "tiled"])
@pytest.mark.parametrize(
    ("criterion", "options"),
    [
        ("kl", {"affine": "dense", "max_trace": 20.0}),
        ("fro", {"affine": False, "max_trace": 20.0}),
        uninterpreted("kl", {"affine": False}),
        uninterpreted("fro", {"affine": "dense"}),
    ],
    ids=str,
)
def test_groups_and_options(path, size, criterion, options):
    layer = make(path, 2 * size, 2, criterion=criterion, **options)
    exact = oracle.of(layer)
    for seed, training in enumerate((True, True, False)):
        assert_within(errors(layer.train(training), features((3, 2 * size, 9), seed=seed), exact=exact), 1e-5)


@each_solver
@pytest.mark.parametrize("dtype", [torch.bfloat16, dear(torch.float16)], ids=str)
def test_half_precision(path, size, dtype):
    assert_rounds_well(make(path, size), features((2, size, 8, 8)).to(dtype))


@pytest.mark.parametrize(("criterion", "alpha"), [("kl", 0.1), ("fro", 0.01)])
def test_a_large_alpha_whitens_fixed_data(criterion, alpha):
    layer = whiten.SWBN(8, criterion=criterion, alpha=alpha)
    x = torch.randn(400, 8) @ (torch.eye(8) + 0.3)
    for step in range(700):
        layer.alpha = alpha * min(1, 0.98 ** (step - 400))  # the Frobenius step never shrinks by itself
        y = layer(x)
    assert oracle.error(y.T @ y / 400, torch.eye(8)) < 1e-3


def test_two_calls_before_one_backward(path):
    layer = make(path, 16, alpha=0.1)
    exact = oracle.of(layer)
    views = [features((40, 16), seed=seed).to(path.device).requires_grad_() for seed in (0, 1)]
    sum((layer(x) * noise(x)).sum() for x in views).backward()
    expected = [exact.step(x, noise(x)) for x in views]
    assert all(oracle.error(x.grad, each["dx"]) < 1e-5 for x, each in zip(views, expected, strict=True))
    assert oracle.error(layer.weight.grad, expected[0]["dweight"] + expected[1]["dweight"]) < 1e-5


@pytest.mark.parametrize("size", [4, dear(72)])
def test_white_input_takes_no_frobenius_step(path, size):
    hadamard = torch.ones(1, 1)
    while len(hadamard) <= size:
        hadamard = torch.kron(hadamard, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    x = hadamard[:, 1 : size + 1].to(path.device)
    layer = path.layer(whiten.SWBN, size, criterion="fro", alpha=0.1, eps=1e-12)
    assert torch.equal(layer(x), x)
    assert torch.equal(layer.whitening[0].cpu(), torch.eye(size))


@pytest.mark.parametrize("size", [24, dear(66)])
def test_alpha_may_change_and_be_a_tensor(path, size):
    layer = make(path, size)
    exact = oracle.of(layer)
    for alpha in (torch.tensor(0.03, device=path.device), 0):
        layer.alpha, exact.alpha = alpha, float(alpha)
        assert_within(errors(layer, features((30, size)), exact=exact), 1e-5)


def test_evaluation_by_batch_statistics_leaves_the_matrix(path):
    layer, x = make(path, 24, track_running_stats=False), features((30, 24))
    exact = oracle.of(layer)
    assert_within(errors(layer, x, exact=exact), 1e-5)
    exact.alpha = 0.0
    assert_within(errors(layer.eval(), x, exact=exact), 1e-5)
    assert list(dict(layer.named_buffers())) == ["whitening"]


@pytest.mark.not_interpreted
def test_starts_as_batch_norm(path):
    x = features((4, 12, 5, 5)).to(path.device)
    expected = torch.nn.functional.batch_norm(x, None, None, training=True, eps=1e-5)
    assert oracle.error(path.layer(whiten.SWBN, 12, alpha=0.0, eps=1e-5)(x), expected) < 1e-6


@pytest.mark.parametrize("weight_shape", [(6,), (2, 3, 3)])
def test_gradcheck(float64_path, weight_shape):
    whitening = torch.randn(2, 3, 3, dtype=torch.float64)
    inputs = [
        torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((7, 6), weight_shape, 6)
    ]

    def function(x, weight, bias):
        return whiten.functional.swbn(
            x, None, None, whitening, weight, bias, fused=float64_path.name != "reference"
        )

    assert torch.autograd.gradcheck(function, inputs)
