"""From T=0 to 20, on data of any rank, every path is about as accurate as the reference."""

import random

import oracle
import pytest
import torch
from cases import dear, noise, randomised, step

import whiten

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
DEPEND_ON_T = ("y", "dx", "dweight")
ROUNDING = 2 * torch.finfo(F32).eps  # an error below this is luck
SELDOM = [pytest.mark.slow, pytest.mark.not_interpreted]


def batch(samples, size, rank, dtype):
    generator = torch.Generator().manual_seed(samples * size)
    x = torch.randn(samples, rank or size, generator=generator)
    return (x @ torch.randn(rank, size, generator=generator) if rank else x).to(dtype)


def assert_as_good_as_the_reference(path, samples, size, rank, T, dtype):
    """On a tiny matrix an error is one rounding, which may be lucky. So there the reference's is the
    largest over four scales, which change its roundings and not its condition."""
    x = batch(samples, size, rank, dtype)

    def errors(x, eps=1e-5, **options):
        layer = randomised(whiten.IterNorm(size, T=T, eps=eps, **options))
        exact, results = oracle.of(layer).step(x, noise(x)), step(layer, x, noise(x))
        return {name: oracle.error(results[name], exact[name]) for name in DEPEND_ON_T}

    found, references = errors(x, device=path.device), [errors(x, fused=False)]
    for name, error in found.items():
        if error > 5 * max(ROUNDING, references[0][name]) and size <= 8:
            references += [errors(x * scale, 1e-5 * scale**2, fused=False) for scale in (0.7, 1.1, 1.3)]
        allowed = 5 * max(ROUNDING, *(reference[name] for reference in references))
        assert error <= allowed, (name, samples, size, rank, T, dtype)


@pytest.mark.parametrize(
    "case",
    [
        (24, 64, None, 20, F16),
        (24, 64, None, 20, F32),
        (24, 64, 2, 20, BF16),
        dear((67, 66, 5, 15, F32)),
    ],
    ids=str,
)
def test_singular_batches(fused_path, case):
    assert_as_good_as_the_reference(fused_path, *case)


@pytest.mark.slow
@pytest.mark.parametrize("torch_path", ["portable", "native"], indirect=True)
@pytest.mark.parametrize(
    "case", [(390, 130, 5, 15, F32), (601, 520, 5, 17, F32), (515, 600, 3, 15, F32)], ids=str
)
def test_large_singular_batches(torch_path, case):
    assert_as_good_as_the_reference(torch_path, *case)


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize("T", [T if T % 2 else pytest.param(T, marks=SELDOM) for T in range(21)])
def test_any_batch(fused_path, T):
    draw, interpreted = random.Random(T).choice, fused_path.name == "kernels"
    sizes = [2, 5, 16, 33, 64] + [70, 130] * (not interpreted)
    for _ in range(1 if interpreted else 4):
        samples, rank = draw([3, 7, 25, 61] + [131, 391] * (not interpreted)), draw([None, None, 1, 2, 5])
        assert_as_good_as_the_reference(
            fused_path, samples, draw(sizes), rank, T, draw([F32, F32, F16, BF16])
        )
