"""Inspecting and replacing the modules of a model."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from .._core.compat import hook_state
from .._layers.base import Whitening
from .._layers.whitener import Whitener

Model = TypeVar("Model", bound=nn.Module)
Foldable = Whitening | Whitener


def has_hooks(module: nn.Module) -> bool:
    return any(isinstance(hooks, dict) and hooks for hooks in hook_state(module).values())


def defined_by(module: nn.Module, method: str) -> str:
    """The full name of the class that `module` takes `method` from; empty if it was set on the instance."""
    if method in vars(module):
        return ""
    return full_name(next(cls for cls in type(module).__mro__ if method in vars(cls)))


def full_name(cls: type) -> str:
    """Other libraries' classes are known by name, so that none of them need be installed."""
    return f"{cls.__module__}.{cls.__qualname__}"


def has_own_forward(layer: Foldable) -> bool:
    return "forward" in vars(layer) or type(layer).forward not in (Whitening.forward, Whitener.forward)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a call of `module` does what `kind` does, and nothing else."""
    return type(module) is kind and "forward" not in vars(module) and not has_hooks(module)


def describe(name: str, module: nn.Module) -> str:
    kind = type(module).__name__
    return f"{name!r} ({kind})" if name else kind


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def copy_model(
    model: nn.Module, replacements: Mapping[nn.Module, nn.Module] | None = None, shared: Iterable[object] = ()
) -> nn.Module:
    """A deep copy in which every reference to a key of `replacements` leads to its value, hooks included."""
    replacements = replacements or {}
    memo: dict[int, Any] = {id(old): new for old, new in replacements.items()}
    memo |= {id(each): each for each in shared}
    for module in model.modules():
        if (group := getattr(module, "process_group", None)) is not None:
            memo[id(group)] = group  # it cannot be copied
    for old, new in replacements.items():
        if has_hooks(old):
            vars(new).update(copy.deepcopy(hook_state(old), memo))
    return copy.deepcopy(model, memo)
