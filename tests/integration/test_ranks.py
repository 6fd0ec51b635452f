"""`recalibrate`, `convert_sync`, DDP and FSDP on two gloo processes that talk over loopback."""

import copy

import gloo
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import whiten


def network(norm=nn.BatchNorm1d):
    norms = whiten.IterNorm(4), norm(4), whiten.SWBN(4, alpha=0.01), whiten.ZCANorm(4)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), norm, nn.Tanh()) for norm in norms)).double()


def data():
    return torch.randn(24, 4).cumsum(1).double() + torch.linspace(-2, 3, 24)[:, None]


def solved_buffers(model):
    """But for the checksums, which differ with the last bit."""
    training = model.training
    model.eval().train(training)
    return [buffer for name, buffer in model.named_buffers() if not name.endswith("checksum")]


def assert_same_buffers(found, expected):
    torch.testing.assert_close(solved_buffers(found), solved_buffers(expected), rtol=1e-8, atol=1e-8)


def recalibrate_covers_all_ranks_whatever_their_batch_counts(rank):
    for shares in ([17, 7], [0, 24]):
        model, x = network(), data()
        expected = whiten.recalibrate(copy.deepcopy(model), [x], sync=False)
        parallel = DistributedDataParallel(whiten.convert_sync(model))
        whiten.recalibrate(parallel, [part for part in x.split(shares)[rank].split(3) if len(part)])
        assert_same_buffers(model, expected)
    parallel(x.chunk(2)[rank]).square().sum().backward()  # it is DDP again
    gradients = [None, None]
    dist.all_gather_object(gradients, model[0][0].weight.grad)
    assert torch.equal(*gradients)


def recalibrate_reaches_a_layer_that_one_rank_alone_runs(rank):
    model, x = network(), data()
    expected = copy.deepcopy(model)
    whiten.recalibrate(expected, [0, 1], forward=lambda start: expected[start:](x), sync=False)
    whiten.recalibrate(model, [1 - rank], forward=lambda start: model[start:](x))
    assert_same_buffers(model, expected)


def recalibrate_keeps_to_its_group(rank):
    groups, model, x = [dist.new_group([0]), dist.new_group([1])], network(), data().chunk(2)[rank]
    expected = whiten.recalibrate(copy.deepcopy(model), [x], sync=False)
    assert_same_buffers(whiten.recalibrate(model, [x], process_group=groups[rank]), expected)


def a_failure_on_one_rank_is_undone_on_both(rank):
    model, x = network(), data()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="NaN"):
        whiten.recalibrate(model, [x * torch.nan if rank else x])

    readings = iter([x, x, x, x[:, :3] if rank else x])
    with pytest.raises(RuntimeError, match="shapes" if rank else "failed on rank 1: .*shapes"):
        whiten.recalibrate(model, [None], forward=lambda _: model(next(readings)))
    assert_same_buffers(model, before)


def convert_sync_trains_as_one_process(rank):
    single, x = network(nn.Identity), data()
    parallel = DistributedDataParallel(whiten.convert_sync(copy.deepcopy(single)))
    torch.testing.assert_close(parallel(x.split([17, 7])[rank]), single(x).split([17, 7])[rank])
    assert_same_buffers(parallel, single)


def timms_distribute_bn_needs_convert_sync(rank):
    from timm.utils import distribute_bn

    for sync in (False, True):
        layer = whiten.convert_sync(whiten.IterNorm(4)) if sync else whiten.IterNorm(4)
        layer(data().float().chunk(2)[rank])
        distribute_bn(layer, 2, reduce=True)
        matrices = [None, None]
        dist.all_gather_object(matrices, layer.running_wm)
        assert torch.equal(*matrices) == sync


def fsdp_trains_and_recalibrates_as_one_process(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    def first_version(model):
        policy = ModuleWrapPolicy([nn.Sequential])
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))

    def second_version(model):
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        return model

    def step(model, x):
        model.zero_grad()
        model(x)[:, 0].exp().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    mesh = init_device_mesh("cpu", (2,))
    for shard in (first_version, second_version):
        single, x = network(nn.Identity), data()
        sharded, own = shard(whiten.convert_sync(copy.deepcopy(single))), x.chunk(2)[rank]
        for _ in range(2):
            step(single, x)
            step(sharded, own)
            assert_same_buffers(sharded, single)
            whiten.recalibrate(single, [x], sync=False)
            whiten.recalibrate(sharded, own.split(5))
            assert_same_buffers(sharded, single)


def with_its_rank(check):
    check(dist.get_rank())


@pytest.mark.parametrize(
    "check",
    [
        recalibrate_covers_all_ranks_whatever_their_batch_counts,
        recalibrate_reaches_a_layer_that_one_rank_alone_runs,
        recalibrate_keeps_to_its_group,
        a_failure_on_one_rank_is_undone_on_both,
        convert_sync_trains_as_one_process,
        pytest.param(timms_distribute_bn_needs_convert_sync, marks=pytest.mark.slow),
        pytest.param(fsdp_trains_and_recalibrates_as_one_process, marks=pytest.mark.slow),
    ],
)
def test_on_two_ranks(check, tmp_path):
    gloo.run(with_its_rank, 2, tmp_path, check)
