import math

import numpy as np
import pytest
import torch

from whiten import metrics

ALL = [getattr(metrics, name) for name in metrics.__all__ if name != "frechet_distance"]


def with_numpy(h):
    samples, features = h.shape
    sigma = np.linalg.svd(h, compute_uv=False)
    share = sigma / sigma.sum()
    variances = np.linalg.eigvalsh(np.cov(h.T, bias=True))[::-1][: min(samples - 1, features)]
    return {
        "mean_abs_correlation": np.abs(np.corrcoef(h.T))[~np.eye(features, dtype=bool)].mean(),
        "mean_std": h.std(axis=0, ddof=1).mean(),
        "anisotropy": sigma[0] ** 2 / (sigma**2).sum(),
        "rank": (sigma > 0.1).sum(),
        "effective_rank": np.exp(-(share * np.log(share)).sum()),
        "whiteness": (np.abs(variances - 1) <= 0.1).mean(),
    }


def with_variances(samples, variances):
    """Centred features whose principal variances are exactly `variances`."""
    noise = np.random.default_rng(0).normal(size=(samples, len(variances)))
    basis = np.linalg.qr(noise - noise.mean(axis=0))[0]
    return basis * np.sqrt(samples * np.array(variances))


@pytest.mark.parametrize("shape", [(300, 24), (16, 40), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_agrees_with_numpy_in_float64(shape, dtype):
    noise = np.random.default_rng(1).normal(size=shape)
    h = torch.tensor(noise * np.geomspace(1e-3, 1.5, shape[1]) + np.linspace(0, 1, shape[1])).to(dtype)
    for name, expected in with_numpy(h.double().numpy()).items():
        assert getattr(metrics, name)(h) == pytest.approx(expected, rel=1e-10), name


@pytest.mark.parametrize(
    "h",
    [
        torch.zeros(20, 8),
        torch.full((20, 8), 0.1, dtype=torch.float64),
        torch.arange(20.0)[:, None].expand(20, 8),
        torch.arange(20.0)[:, None],
        torch.eye(20, 8, dtype=torch.float64) * 1e-300,
        torch.eye(20, 8, dtype=torch.float64) * 1e300,
        torch.eye(20, 8, dtype=torch.float16) * 6e4,
    ],
    ids=["zero", "constant", "duplicates", "one feature", "tiny", "huge", "float16 limit"],
)
def test_collapsed_features_give_finite_numbers(h):
    assert all(math.isfinite(metric(h)) for metric in ALL)


def test_values_at_collapse():
    constant = torch.full((30, 4), 0.1, dtype=torch.float64)
    assert metrics.mean_abs_correlation(constant) == metrics.mean_std(constant) == 0
    line = torch.arange(30.0)[:, None] * torch.tensor([1.0, -2.0, 4.0])
    for metric in (metrics.mean_abs_correlation, metrics.anisotropy, metrics.rank, metrics.effective_rank):
        assert metric(line) == pytest.approx(1)
    zero = torch.zeros(5, 3)
    assert (metrics.anisotropy(zero), metrics.rank(zero), metrics.effective_rank(zero)) == (1, 0, 0)


def test_whiteness_counts_directions_within_the_tolerance():
    h = with_variances(50, [1.0, 1.09, 0.91, 1.11, 0.89, 4.0, 0.0, 0.0]) + 7
    assert metrics.whiteness(h) == 3 / 8
    assert metrics.whiteness(h, tolerance=0.2) == 5 / 8


def test_whiteness_ignores_directions_that_a_small_batch_cannot_span():
    assert metrics.whiteness(np.pad(with_variances(6, [1.0] * 5), ((0, 0), (0, 27)))) == 1


def test_rank_takes_a_threshold():
    h = torch.diag(torch.tensor([3.0, 0.11, 0.09]))
    assert (metrics.rank(h), metrics.rank(h, threshold=1)) == (2, 1)


@pytest.mark.parametrize("metric", ALL)
def test_takes_arrays_lists_and_tensors_in_autograd_and_changes_none(metric):
    h = torch.randn(12, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    before, expected = h.clone(), metric(h)
    assert type(expected) is (int if metric is metrics.rank else float)
    for same in (h.numpy()[::-1], h.tolist(), h.clone().requires_grad_()):
        assert metric(same) == pytest.approx(expected, rel=1e-12)
    with torch.autocast("cpu", torch.bfloat16):
        assert metric(h) == expected
    assert torch.equal(h, before)


@pytest.mark.parametrize("metric", [*ALL, lambda h: metrics.frechet_distance(np.eye(2), h)])
@pytest.mark.parametrize(
    ("h", "message"),
    [
        (torch.ones(4, 3, 2, 2), r"\(4, 3, 2, 2\)"),
        (torch.ones(0, 3), "at least"),
        (torch.ones(3, 0), "at least"),
        (torch.tensor([[1.0, math.nan], [0.0, 1.0]]), "NaN or infinity"),
        (np.ma.masked_equal([[1.0, -9999], [0.0, 1.0]], -9999), "masked values"),
    ],
)
def test_bad_input_is_named(metric, h, message):
    with pytest.raises(ValueError, match=message):
        metric(h)


def test_the_frechet_distance_is_scipys():
    sqrtm, random = pytest.importorskip("scipy.linalg").sqrtm, np.random.default_rng(0)
    x, y = (random.normal(size=(n, 20)) @ random.normal(size=(20, 20)) + n / 100 for n in (300, 200))
    first, second = np.cov(x.T), np.cov(y.T)
    expected = np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(
        first + second - 2 * sqrtm(first @ second).real
    )
    assert metrics.frechet_distance(x, torch.tensor(y)) == pytest.approx(expected, rel=1e-9)
    with pytest.raises(ValueError, match=r"20 features.*19"):
        metrics.frechet_distance(x, y[:, 1:])


@pytest.mark.parametrize(("samples", "rank"), [(500, 60), (500, 9), (20, 60), (20, 0)])
def test_the_frechet_distance_is_exact_on_singular_covariances_too(samples, rank):
    x = torch.randn(samples, rank, dtype=torch.float64) @ torch.randn(rank, 60, dtype=torch.float64) + 3
    assert metrics.frechet_distance(x, x) == 0
    expected = x.mean(0).square().sum() + x.var(0).sum()
    assert metrics.frechet_distance(x, 2 * x) == pytest.approx(expected.item(), rel=1e-12)
