"""No fast path runs the reference's code, so comparing the two is a test."""

import inspect

import pytest
from cases import assert_same, features, noise, randomised, step, uninterpreted
from other_solvers import in_float64
from seams import ReferenceRan, without_the_reference

import whiten
from whiten._layers.base import Whitening

PUBLIC = [getattr(whiten, name) for name in whiten.__all__]
LAYERS = [kind for kind in PUBLIC if inspect.isclass(kind) and issubclass(kind, Whitening)]


def samples_for(kind, shape):
    """The rows of `shape`, which InstanceWhitening takes as the positions of one sample."""
    return features(shape).T[None] if kind is whiten.InstanceWhitening else features(shape)


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    ("shape", "affine"),
    [
        ((40, 6), True),
        uninterpreted((40, 6), "dense"),
        uninterpreted((9, 65), True),
        uninterpreted((140, 130), True),
    ],
    ids=str,
)
def test_a_fused_layer_needs_none_of_it(fused_path, kind, shape, affine):
    layer = randomised(fused_path.layer(kind, shape[1], eps=0.1, affine=affine, activation="silu"))
    x = samples_for(kind, shape)
    for training in (True, False):
        expected = in_float64(layer.train(training), x, noise(x))
        with without_the_reference():
            assert_same(step(layer, x, noise(x)), expected, 1e-5)


@pytest.mark.parametrize("kind", LAYERS)
def test_an_unfused_layer_does(kind):
    with without_the_reference(), pytest.raises(ReferenceRan):
        kind(6, fused=False)(samples_for(kind, (40, 6)))
