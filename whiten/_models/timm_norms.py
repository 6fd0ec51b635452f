"""Whitening in place of timm's norms that end with an activation: by `convert`, or as `norm_layer=`."""

from collections import OrderedDict
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from .._layers.base import Whitening
from .._layers.cholesky import CholeskyNorm
from .._layers.iter_norm import IterNorm
from .._layers.swbn import SWBN
from .._layers.zca import ZCANorm
from .fusing import activation_name
from .importing import when_imported
from .surgery import has_own_forward, is_plain

# These compute act(drop(batch_norm(x))).
NORMS = ("timm.layers.norm_act.BatchNormAct2d", "timm.layers.norm_act.SyncBatchNormAct")
_ACTIVATION_ARGUMENTS = ("apply_act", "act_layer", "act_kwargs", "inplace", "drop_layer")


def with_activation(layer: Whitening, norm: nn.Module, fuse: bool) -> nn.Module:
    """`layer`, and then the `drop` and `act` of timm's `norm`: inside the layer if it can do their work."""
    drop, act = (getattr(norm, name, nn.Identity()) for name in ("drop", "act"))
    if is_plain(drop, nn.Identity):
        if is_plain(act, nn.Identity):
            return layer
        if fuse and activation_name(act) and not has_own_forward(layer):
            layer.activation = activation_name(act)
            return layer
    sequence = nn.Sequential(OrderedDict(norm=layer, drop=drop, act=act))
    sequence.training = layer.training
    sequence.register_load_state_dict_pre_hook(accept_fused_keys)
    return sequence


def accept_fused_keys(sequence: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Takes `bn1.weight` for `bn1.norm.weight`. Stored models name this function."""
    for key in list(state_dict):
        if key.startswith(prefix) and "." not in (name := key.removeprefix(prefix)):
            state_dict[f"{prefix}norm.{name}"] = state_dict.pop(key)


def norm_act(num_features: int, *, layer: type[Whitening], **arguments: Any) -> nn.Module:
    """Takes the arguments of timm's `BatchNormAct2d`, and those of `layer`."""
    from timm.layers import BatchNormAct2d

    for_timm = {name: arguments.pop(name) for name in _ACTIVATION_ARGUMENTS if name in arguments}
    ending = BatchNormAct2d(1, **for_timm).to(arguments.get("device"), arguments.get("dtype"))
    return with_activation(layer(num_features, **arguments), ending, fuse="activation" not in arguments)


def _register(factory: ModuleType) -> None:
    """timm looks a `norm_layer` up by its name, in tables to which it has no public way to add.

    Where it has no such tables it refuses the layers itself, and importing it must still work.
    """
    by_name = getattr(factory, "_NORM_TO_NORM_ACT_MAP", None)
    given_act_layer = getattr(factory, "_NORM_ACT_REQUIRES_ARG", None)
    if by_name is None or given_act_layer is None:
        return
    makers = {
        layer.__name__.lower(): partial(norm_act, layer=layer)
        for layer in (IterNorm, SWBN, ZCANorm, CholeskyNorm)
    }
    by_name.update(makers)
    given_act_layer.update([norm_act, *makers.values()])


when_imported("timm.layers.create_norm_act", _register)
