"""Moves an activation into the whitening layer before it, where the model is certain to compute the same."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from .._fold import ACTIVATIONS
from .._layers.base import Whitening
from .dataflow import direct_calls
from .surgery import defined_by, full_name, has_hooks, has_own_forward, is_plain

# For each class, the children that its forward calls in a row: a norm, what lies between, and the activation.
_Runs = dict[str, list[tuple[str, ...]]]
_TIMM_BLOCKS: _Runs = {
    "timm.models.resnet.BasicBlock": [("bn1", "drop_block", "act1")],
    "timm.models.resnet.Bottleneck": [("bn1", "act1"), ("bn2", "drop_block", "act2")],
}
_TORCHVISION_BLOCKS: _Runs = {
    "torchvision.models.resnet.BasicBlock": [("bn1", "relu")],
    "torchvision.models.resnet.Bottleneck": [("bn1", "relu"), ("bn2", "relu")],
}
_BLOCKS: _Runs = {
    **_TIMM_BLOCKS,
    **_TORCHVISION_BLOCKS,
    "whiten._models.residual_blocks.Bottleneck": [("bn1", "act1"), ("bn2", "act2")],  # converted in part
}
_RUNS: _Runs = {
    **_BLOCKS,
    "timm.models.resnet.ResNet": [("bn1", "act1")],
    "torchvision.models.resnet.ResNet": [("bn1", "relu")],
}
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)


class _Site(NamedTuple):
    parent: nn.Module
    norm: nn.Module
    activation: nn.Module
    keys: tuple[str, ...]  # in the parent, from the norm's to the activation's


def activation_name(module: nn.Module) -> str | None:
    """The `activation` of a layer that does the work of this module, if there is one."""
    return next((name for name, kind in ACTIVATIONS.items() if is_plain(module, kind)), None)


def take_activations(model: nn.Module, layers: Mapping[nn.Module, Whitening]) -> None:
    """Gives the layer that will replace each norm its activation, and leaves an `nn.Identity` for that."""
    places = Counter(child for parent in model.modules() for child in parent._modules.values())
    sites = [
        site
        for parent in model.modules()
        for site in _sites(parent)
        if site.norm in layers and places[site.norm] == 1 and not has_own_forward(layers[site.norm])
    ]
    parents = {site.parent for site in sites}
    bypassed = {inner for outer in model.modules() for inner in _called_past_their_parent(outer, parents)}
    for parent, norm, activation, keys in sites:
        if norm in bypassed or activation in bypassed:
            continue
        key = keys[-1]
        if key == "relu" and full_name(type(parent)) in _BLOCKS:
            from .residual_blocks import separate_activations  # which imports torchvision

            separate_activations(parent)
            key = keys[0].replace("bn", "act")
        layers[norm].activation = activation_name(activation)
        setattr(parent, key, nn.Identity().train(activation.training))


def _sites(parent: nn.Module) -> Iterator[_Site]:
    children = parent._modules
    if _is_sequential(parent):
        runs: list[tuple[str, ...]] = list(itertools.pairwise(children))
    else:  # exact classes only, since a subclass may use the children in another way
        runs = [] if "forward" in vars(parent) else _RUNS.get(full_name(type(parent)), [])
    for keys in runs:
        modules = [module for key in keys if (module := children.get(key)) is not None]
        if len(modules) < len(keys):
            continue
        norm, *between, activation = modules
        # A norm with children is one of timm's, which ends with an activation of its own.
        alone = not (has_hooks(norm) or norm._modules) and all(is_plain(m, nn.Identity) for m in between)
        if alone and activation_name(activation):
            yield _Site(parent, norm, activation, keys)


def _is_sequential(module: nn.Module) -> bool:
    return defined_by(module, "forward") == full_name(nn.Sequential)


def _called_past_their_parent(outer: nn.Module, parents: set[nn.Module]) -> set[nn.Module]:
    """The deeper modules that `outer` calls itself, as a loop over an `nn.Sequential` that taps it does."""
    known = _is_sequential(outer) or type(outer) in _NEVER_CALLED or full_name(type(outer)) in _RUNS
    if known or parents.isdisjoint(itertools.islice(outer.modules(), 1, None)):
        return set()
    try:
        return direct_calls(outer) - set(outer.children())
    except Exception:  # tracing runs the user's code on proxies, and that can raise anything
        return set(_within_reach(outer))


def _within_reach(outer: nn.Module) -> Iterator[nn.Module]:
    """The parts of its children, through containers of any depth, but not those of residual blocks."""
    for child in outer.children():
        if full_name(type(child)) not in _BLOCKS:
            yield from child.children()
        if isinstance(child, (nn.Sequential, *_NEVER_CALLED)):
            yield from _within_reach(child)
