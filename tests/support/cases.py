"""Inputs, and the comparison of one call with the oracle."""

import contextlib
import itertools

import oracle
import pytest
import torch


def dear(*values, **keywords):
    """A parameter set that only the full run takes through Triton's interpreter."""
    return pytest.param(*values, marks=pytest.mark.slow_if_interpreted, **keywords)


def uninterpreted(*values, **keywords):
    """A parameter set for every path but the interpreter."""
    return pytest.param(*values, marks=pytest.mark.not_interpreted, **keywords)


def features(shape, rank=None, axis=1, seed=0):
    """Correlated, non-negative features, like those after a ReLU."""
    generator = torch.Generator().manual_seed(seed)
    shape = list(shape)
    channels = shape.pop(axis)
    rank = rank or max(channels // 8, 2)
    mixed = torch.randn(*shape, rank, generator=generator) @ torch.randn(rank, channels, generator=generator)
    return (mixed / rank**0.5 + 0.3).relu().movedim(-1, axis).contiguous()


def noise(like, seed=1):
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))
    return torch.empty_like(like).copy_(values)


def transposed(values):
    return values.mT.contiguous().mT


def channels_last(values):
    return values.contiguous(memory_format=torch.channels_last)


def with_gaps(values):
    return torch.stack([values, torch.full_like(values, torch.nan)], -1)[..., 0]


def off_boundary(values):
    """The same values, one element past a 16-byte boundary."""
    return torch.cat([values.new_zeros(1), values.flatten()])[1:].view(values.shape)


def randomised(layer):
    """The layer with affine parameters that a wrong index or a missing factor would show."""
    with torch.no_grad():
        for seed, parameter in enumerate(layer.parameters(), 2):
            parameter.add_(noise(parameter, seed), alpha=0.3 if parameter.dim() == 1 else 0.05)
    return layer


def step(layer, x, dy):
    """Everything that one forward and backward produce, under the oracle's names."""
    device = next(itertools.chain(layer.parameters(), layer.buffers()), x).device
    x, dy = x.detach().to(device).requires_grad_(), dy.to(device)
    y = layer(x)
    parameters = dict(layer.named_parameters())
    dx, *gradients = torch.autograd.grad(y, [x, *parameters.values()], dy)
    results = {"y": y.detach(), "dx": dx}
    results |= {f"d{name}": gradient for name, gradient in zip(parameters, gradients, strict=True)}
    return results | statistics(layer)


def statistics(layer):
    """Copies of the buffers that a training call moves. The others are solved from those when needed."""
    solved = "running_wm", "solved_checksum", "colouring"
    return {name: buffer.clone() for name, buffer in layer.named_buffers() if name not in solved}


def penalty_gradients(model, x):
    """Of a gradient penalty, so of second order: for x, and then for each parameter."""
    (dx,) = torch.autograd.grad((model(x) - noise(x)).pow(4).sum(), x, create_graph=True)
    return dict(enumerate(torch.autograd.grad(dx.square().sum(), [x, *model.parameters()])))


def saved_beside(layer, x):
    """The bytes that a call keeps for its backward, apart from x itself."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved if tensor.data_ptr() != x.data_ptr())


@contextlib.contextmanager
def operands_of(operator):
    """Yields a list, which on leaving holds the shape of the first operand in each call of this operator."""
    shapes = []
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield shapes
    events = profile.kineto_results.events()  # `function_events` takes long to build its tree
    shapes += [tuple(event.shapes()[0]) for event in events if event.name() == operator]


def errors(layer, x, dy=None, exact=None):
    """The relative error of each result of one call. Pass `exact` to follow a layer through several."""
    dy = noise(x) if dy is None else dy
    expected = (exact or oracle.of(layer)).step(x, dy, layer.training or layer.running_mean is None)
    return errors_in(step(layer, x, dy), expected)


def errors_in(found, expected):
    return {name: oracle.error(value, expected[name]) for name, value in found.items()}


def assert_follows_the_oracle(layer, x, tolerance=1e-5):
    """In a training call, and then in evaluation."""
    exact = oracle.of(layer)
    for training in (True, False):
        assert_within(errors(layer.train(training), x, exact=exact), tolerance)


def assert_rounds_well(layer, x, dy=None):
    dy = noise(x) if dy is None else dy
    expected = oracle.of(layer).step(x, dy, layer.training)
    assert_well_rounded(step(layer, x, dy), expected)


def assert_well_rounded(found, expected):
    """Half precision may cost twice the rounding of the exact result, and nothing in the float32 results."""
    for name, value in found.items():
        rounding = oracle.error(torch.tensor(expected[name]).to(value.dtype), expected[name])
        allowed = 1e-5 if value.dtype.itemsize >= 4 else 2 * rounding
        assert oracle.error(value, expected[name]) <= allowed, name


def assert_within(found, tolerance):
    assert all(error <= tolerance for error in found.values()), found


def assert_same(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    assert_within(errors_in(actual, expected), tolerance)
