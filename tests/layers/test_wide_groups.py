"""A layer allocates only what it keeps, and refuses in one line what cannot be held."""

import pytest
import torch
from cases import assert_same
from torch.utils._python_dispatch import TorchDispatchMode

import whiten

each_layer = pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm])
TOO_WIDE = 2_000_000  # 16 TB of matrix


class FailingAbove(TorchDispatchMode):
    """An allocator that has no more than this many elements for any one tensor."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta and result.numel() > self.limit:
            raise torch.OutOfMemoryError("out of memory")
        return result


@each_layer
def test_the_meta_device_takes_no_memory(kind):
    with FailingAbove(0):
        layer = kind(TOO_WIDE, affine="dense", device="meta")
    assert layer.weight.shape == (1, TOO_WIDE, TOO_WIDE)


def test_an_untracked_iter_norm_needs_no_matrix():
    with FailingAbove(100_000):
        layer = whiten.IterNorm(100_000, track_running_stats=False)
    x = torch.randn(4, 100_000, requires_grad=True)
    y = layer(x)
    y[0].sum().backward()
    # Four centred samples span three directions, and each is whitened to a variance of 1.
    assert y.square().sum().item() / 4 == pytest.approx(3, rel=1e-3) and x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (whiten.IterNorm, {}),
        (whiten.IterNorm, {"track_running_stats": False, "affine": "dense"}),
        (whiten.SWBN, {"track_running_stats": False}),
        (whiten.ZCANorm, {"track_running_stats": False}),
    ],
)
def test_a_group_too_wide_to_hold(kind, options):
    lazy = kind(**options)
    for attempt in (lambda: kind(TOO_WIDE, **options), lambda: lazy(torch.zeros(1).expand(2, TOO_WIDE))):
        with pytest.raises(torch.OutOfMemoryError, match=r"^.*2000000.*GB.*num_channels.*$"):
            attempt()
    assert lazy.num_features is None


@each_layer
def test_a_failed_allocation_leaves_a_lazy_layer_as_it_was(kind):
    lazy, x = kind(momentum=None), torch.randn(2, 64)
    with FailingAbove(1000), pytest.raises(torch.OutOfMemoryError, match="groups of 64"):
        lazy(x)
    sized, x = kind(8, momentum=None), torch.randn(30, 8)
    assert torch.equal(lazy(x), sized(x))
    assert_same(lazy.state_dict(), sized.state_dict())
