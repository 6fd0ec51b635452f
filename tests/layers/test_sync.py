"""`sync=True` and FSDP's mixed precision, on real processes."""

import copy
import os
from functools import partial
from pathlib import Path
from unittest import mock

import cuda_on_cpu
import gloo
import oracle
import pytest
import torch
import torch.distributed as dist
from cases import assert_same, assert_within, errors_in, features, noise, randomised, statistics, step
from paths import HAS_GPU, entered
from torch import nn

import whiten

LAYERS = [partial(whiten.IterNorm, T=3), partial(whiten.SWBN, alpha=0.01), whiten.ZCANorm]
UNEVEN = [9, 4]  # samples on each of two ranks


def share(tensor, counts):
    return tensor.split(counts)[dist.get_rank()]


def equals_one_process(path, kind, counts, channels=12, groups=2, mean=0.0, compiled=False):
    layer = randomised(path.layer(kind, channels, groups, sync=True))
    x = features((sum(counts), channels, 2), rank=channels) + mean
    expected = oracle.of(layer).step(x, noise(x))
    if compiled:
        torch.compiler.reset()
        layer.compile(fullgraph=True, backend="aot_eager")
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as forward,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as backward,
    ):
        found = step(layer, share(x, counts), share(noise(x), counts))
    assert (forward.call_count, backward.call_count) == (1, 1)
    for name in ("y", "dx"):
        expected[name] = share(torch.tensor(expected[name]), counts)
    for name in ("dweight", "dbias"):  # these stay local, for DDP to reduce
        dist.all_reduce(found[name])
    assert_within(errors_in(found, expected), 1e-5)


def trains_inside_ddp(path, kind, counts):
    single = nn.Sequential(
        nn.Linear(6, 6, bias=False, device=path.device), path.layer(kind, 6, sync=True), nn.Tanh()
    )
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(single))
    single[1].sync = False
    for seed in range(2):
        x = features((sum(counts), 6), rank=6, seed=seed).to(path.device)
        for model, part, scale in (
            (single, lambda t: t, 1),
            (parallel, partial(share, counts=counts), len(counts)),
        ):
            views = model(part(x)) + model(part(x.square()))
            (scale * views * part(noise(x))).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()
    found, expected = (
        dict(each.named_parameters()) | statistics(each[1]) for each in (parallel.module, single)
    )
    assert_same(found, expected, 1e-5)


def has_second_order_gradients(path, kind, counts):
    def penalty_gradient(layer, x, target):
        (dx,) = torch.autograd.grad((layer(x.requires_grad_()) - target).pow(4).sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)[0]

    x = features((sum(counts), 4), rank=4).double()
    expected = penalty_gradient(kind(4).double(), x.clone(), noise(x))
    found = penalty_gradient(
        path.layer(kind, 4, sync=True).double(), share(x, counts).clone(), share(noise(x), counts)
    )
    assert oracle.error(found, share(expected, counts)) < 1e-9


def copes_with_too_few_samples(path, kind):
    layer, rank = path.layer(kind, 4, sync=True), dist.get_rank()
    empty = torch.ones(0, 4, device=path.device)
    found = step(layer, empty, empty)
    assert found["y"].shape == found["dx"].shape == (0, 4)
    assert not found["dweight"].any() and not found["dbias"].any()
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(torch.ones(int(rank == 1), 4, device=path.device))
    layer(torch.full((3, 4), torch.nan if rank == 1 else 1.0, device=path.device))
    assert_same(layer.state_dict(), kind(4).state_dict())
    if rank == 0:  # evaluation talks to nobody
        assert layer.eval()(torch.ones(1, 4, device=path.device)).isfinite().all()


def ranks_may_take_different_paths(counts, cache):
    """As when one of them falls back. Rank 0 checks its kernels first, which must involve no other rank."""
    from kernels_on_cpu import kernels_on_cpu  # after `paths`, which must precede Triton

    first = dist.get_rank() == 0
    with entered("native" if first else "portable") as path:
        for kind in LAYERS:
            equals_one_process(path, kind, counts)
    if HAS_GPU:
        return
    with entered("kernels" if first else "portable") as path:
        for kind in LAYERS[:2]:
            equals_one_process(path, kind, counts)
        equals_one_process(path, LAYERS[0], counts, channels=66, groups=1)  # only rank 0 pads its state
    switches = {"WHITEN_CACHE_DIR": cache, "WHITEN_BACKEND": "kernels" if first else "portable"}
    with mock.patch.dict(os.environ, switches), kernels_on_cpu(checked=True):
        equals_one_process(path, LAYERS[0], counts)
    assert not first or [file.read_text() for file in Path(cache).glob("*/*")] == ["ok"]


def keeps_to_its_group(kind):
    pair, x = dist.new_group([0, 2]), features((12, 4), rank=4)
    if dist.get_rank() != 1:
        layer = copy.deepcopy(kind(4, sync=True, process_group=pair))
        assert oracle.error(layer(share(x, [5, 0, 7])), share(kind(4)(x), [5, 0, 7])) < 1e-5


def masks_equal_one_process():
    rank = dist.get_rank()
    x = features((2, 30, 8), rank=8, axis=-1)  # a slice for each rank
    dy = noise(x)
    for kind in [*LAYERS, whiten.CholeskyNorm]:
        for counts in [(20, 13), (0, 25), (25, 1)]:
            mask = torch.arange(30) < torch.tensor(counts)[:, None]
            expected = step(randomised(kind(8, 2, momentum=None)), x[mask], dy[mask])
            layer, own = randomised(kind(8, 2, momentum=None, sync=True)), mask[rank]
            padded = x[rank].masked_fill(~own[:, None], torch.nan).requires_grad_()
            y = layer(padded, mask=own)
            y.backward(dy[rank])

            found = statistics(layer)
            for name, values in (("y", y.detach()), ("dx", padded.grad)):
                assert not values[~own].any()
                everywhere = torch.zeros_like(x)
                everywhere[rank] = values
                dist.all_reduce(everywhere)
                found[name] = everywhere[mask]
            for name, parameter in layer.named_parameters():
                dist.all_reduce(parameter.grad)
                found[f"d{name}"] = parameter.grad
            assert_same(found, expected, 2e-5)


def no_rank_has_a_valid_position():
    for kind in [*LAYERS, whiten.CholeskyNorm]:
        layer = randomised(kind(8, momentum=None, sync=True))
        before = copy.deepcopy(layer.state_dict())
        y = layer(torch.randn(30, 8), mask=torch.zeros(30, dtype=torch.bool))
        y.sum().backward()
        assert not (y.any() or layer.weight.grad.any() or layer.bias.grad.any())
        assert_same(layer.state_dict(), before)


def fsdp_leaves_statistics_in_float32():
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    precision = MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    batches = (torch.randn(10, 30, 8) + 3).bfloat16()
    for kind in [*LAYERS, whiten.CholeskyNorm]:
        plain = nn.Sequential(kind(8, momentum=0.01))
        plain(batches[0])
        sharded = FullyShardedDataParallel(
            copy.deepcopy(plain), device_id=torch.device("cpu"), mixed_precision=precision
        )
        assert_same(sharded.state_dict(), plain.state_dict())  # this is where FSDP casts
        for x in batches:
            for model in (sharded, plain):
                model(x).sum().backward()
        assert_same(sharded.state_dict(), plain.state_dict())
        assert torch.equal(sharded.eval()(batches[0]), plain.bfloat16().eval()(batches[0]))


def equality_on(name):
    uneven, with_empty = (UNEVEN, [0, 12]) if dist.get_world_size() == 2 else ([1, 8, 5], [0, 9, 4])
    with entered(name) as path:
        for kind in LAYERS:
            equals_one_process(path, kind, uneven, mean=1e4)
            equals_one_process(path, partial(kind, activation="silu"), with_empty)
        equals_one_process(path, partial(whiten.IterNorm, T=1), with_empty, channels=66, groups=1)
        equals_one_process(
            path, partial(whiten.IterNorm, T=1, activation="silu"), uneven, channels=66, groups=1
        )


def training_on(name):
    with entered(name) as path:
        for kind in LAYERS[:1] if name == "kernels" else LAYERS:
            trains_inside_ddp(path, kind, UNEVEN)
            copes_with_too_few_samples(path, kind)


def compiled_and_differentiated_twice():
    for name in ("reference", "portable"):
        with entered(name, poison=False) as path:
            equals_one_process(path, partial(whiten.IterNorm, T=1, activation="silu"), UNEVEN, compiled=True)
            for kind in LAYERS[:2]:
                has_second_order_gradients(path, partial(kind, activation="silu"), UNEVEN)


def later_batches_count_the_samples_of_all_ranks():
    """Under `momentum="auto"` their number decides the share."""
    for fused in (True, False):
        layer, x = whiten.IterNorm(2, sync=True, fused=fused), features((40, 2))
        exact = oracle.of(layer)
        layer.num_batches_tracked[:] = exact.batches[:] = 50
        layer(share(x, [31, 9]))
        expected = exact.step(x, x)
        assert_within(errors_in(statistics(layer), expected), 1e-5)


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize("check", [equality_on, pytest.param(training_on, marks=pytest.mark.slow)])
def test_two_ranks_equal_one_process(path, check, tmp_path):
    gloo.run(check, 2, tmp_path, path.name)


@pytest.mark.slow
@pytest.mark.not_interpreted
def test_three_ranks_equal_one_process(path, tmp_path):
    gloo.run(equality_on, 3, tmp_path, path.name)


def test_a_layer_keeps_to_its_process_group(tmp_path):
    gloo.run(keeps_to_its_group, 3, tmp_path, LAYERS[0])


@pytest.mark.slow
def test_ranks_may_take_different_paths(tmp_path):
    if not HAS_GPU:
        cuda_on_cpu.load()  # built once, before the ranks start to wait for each other
    gloo.run(ranks_may_take_different_paths, 2, tmp_path, UNEVEN, str(tmp_path / "verdicts"))


@pytest.mark.parametrize(
    "check",
    [
        later_batches_count_the_samples_of_all_ranks,
        masks_equal_one_process,
        no_rank_has_a_valid_position,
        pytest.param(fsdp_leaves_statistics_in_float32, marks=pytest.mark.slow),
        pytest.param(compiled_and_differentiated_twice, marks=pytest.mark.slow),
    ],
)
def test_on_two_ranks(check, tmp_path):
    gloo.run(check, 2, tmp_path)


@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm])
def test_without_a_process_group_it_is_the_plain_layer(kind):
    x = features((20, 70))
    assert_same(step(kind(70, sync=True), x, noise(x)), step(kind(70), x, noise(x)))
