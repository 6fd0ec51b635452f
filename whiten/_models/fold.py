"""Turn the whitening layers of a trained model into plain linear operations, merged where that is safe."""

import copy
import warnings
from typing import TypeVar, get_args

import torch
from torch import Tensor, nn

from .._fold import ACTIVATIONS, ChannelLinear, ChannelProjection, MergedLinear, transparent_identity
from .._layers.instance import InstanceWhitening
from .._layers.whitener import Whitener
from .dataflow import exclusive_sources
from .surgery import Foldable, check_model, copy_model, describe, has_own_forward

_Convolution = (
    nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
)
_Source = TypeVar("_Source", bound=nn.Linear | _Convolution)


def fold(model: nn.Module) -> nn.Module:
    """Return a copy of `model` for inference, with plain operations in place of its whitening layers.

    In evaluation a whitening layer is a fixed linear map, and its activation if it has one. The map is merged
    into the convolution or linear layer before it where a trace of `model.forward` shows that nothing else
    sees the change, and is otherwise one plain linear operation. A layer that is no fixed map, such as
    `InstanceWhitening`, stays. The copy is in evaluation mode and keeps the class and module names of
    `model`, which is left as it was.
    """
    check_model(model)
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, Foldable) and _is_fixed_map(name, module):
            layers[name] = module

    sources = _find_sources(model) if layers and not isinstance(model, Foldable) else {}
    replacements: dict[nn.Module, nn.Module] = {}
    # Leaving inference mode keeps the copy usable under autograd. It turns gradients on, hence the order.
    with torch.inference_mode(False), torch.no_grad():
        for name, layer in layers.items():
            activation = getattr(layer, "activation", None) or ""
            source = model.get_submodule(sources[name]) if name in sources else None
            if source is not None and (merged := _merge(source, layer)) is not None:
                rest = ACTIVATIONS[activation]() if activation else transparent_identity()
                replacements |= {source: merged, layer: rest}
            else:
                replacements[layer] = _channel_linear(layer, activation)
        return copy_model(model, replacements).eval()


def _is_fixed_map(name: str, layer: Foldable) -> bool:
    """Warns where the layer's class would lead one to expect that it is, and raises if it is not yet."""
    if isinstance(layer, InstanceWhitening):
        return False
    if has_own_forward(layer):
        reason = "it has a forward of its own"
    elif not isinstance(layer, Whitener) and layer.running_mean is None:
        reason = "with track_running_stats=False it whitens each batch by its own statistics"
    else:
        _check_ready(name, layer)
        return True
    warnings.warn(f"fold left {describe(name, layer)} in place: {reason}", stacklevel=3)
    return False


def _check_ready(name: str, layer: Foldable) -> None:
    if isinstance(layer, Whitener) and not layer.mean.numel():
        raise ValueError(f"cannot fold {describe(name, layer)}: it is not fitted")
    if layer.num_features is None:
        raise ValueError(
            f"cannot fold {describe(name, layer)}: its width is not known yet; run a batch through the model "
            "or load a checkpoint first"
        )


def _find_sources(model: nn.Module) -> dict[str, str]:
    try:
        return exclusive_sources(model)
    except Exception as error:  # tracing runs the user's code on proxies, and that can raise anything
        warnings.warn(
            f"fold could not trace {type(model).__name__} ({type(error).__name__}: {error}), so each "
            "whitening layer stays a linear operation of its own. To merge them, fold the parts that can be "
            "traced, as in `model.backbone = whiten.fold(model.backbone)`.",
            stacklevel=3,
        )
        return {}


def _linear_map(layer: Foldable) -> tuple[Tensor, Tensor]:
    """A (G, k, c) and b (G, k, 1) with y = A x + b, in float64 and so on the CPU, which always has it."""
    mean, K, bias = (tensor.cpu().double() for tensor in layer._evaluation_map())
    return K.mT, bias.unsqueeze(-1) - K.mT @ mean.unsqueeze(-1)


def _channel_linear(layer: Foldable, activation: str = "") -> ChannelLinear:
    A, b = _linear_map(layer)
    _, K, _ = layer._evaluation_map()
    kind = ChannelLinear if A.shape[1] == A.shape[2] else ChannelProjection
    return kind(A.flatten(0, 1).to(K).contiguous(), b.flatten().to(K), layer.channel_axis, activation)


def _merge(source: nn.Module, layer: Foldable) -> nn.Module | None:
    """One module that computes `layer(source(x))` up to the activation, or None if none of its kind does."""
    # Exact types only: a subclass, a parametrization or a quantised weight computes something else.
    if type(source) not in (nn.Linear, *get_args(_Convolution)) or "forward" in vars(source):
        return None
    assert isinstance(source, nn.Linear | _Convolution)
    if type(source.weight) is not nn.Parameter:
        return None

    if isinstance(source, nn.Linear):
        if layer.channel_axis < -1 or source.out_features != layer.num_features:
            return None
        merged = _with_map_applied(source, layer, groups=1, transposed=False)
        if merged is None or layer.channel_axis == -1:
            return merged
        return MergedLinear(merged, copy.deepcopy(source), _channel_linear(layer))

    on_channels = layer.channel_axis in (1, -1 - len(source.kernel_size))
    # A whitening group that spans two of the convolution's groups would need inputs that neither reads.
    nested = source.out_channels // source.groups % layer._group_size == 0
    if not (on_channels and nested and source.out_channels == layer.num_features):
        return None
    return _with_map_applied(source, layer, source.groups, source.transposed)


def _with_map_applied(source: _Source, layer: Foldable, groups: int, transposed: bool) -> _Source | None:
    """A copy of `source` whose weight and bias include the layer's map, or None if they would overflow."""
    A, b = _linear_map(layer)
    weight = source.weight.cpu().double().unflatten(0, (groups, -1))  # (groups, out, in, ...)
    if transposed:
        weight = weight.transpose(1, 2)
    weight = (A @ weight.reshape(len(A), A.shape[2], -1)).view(groups, -1, *weight.shape[2:])
    if transposed:
        weight = weight.transpose(1, 2)
    bias = b if source.bias is None else A @ source.bias.cpu().double().view(len(A), -1, 1) + b

    merged = copy.deepcopy(source)
    if A.shape[1] < A.shape[2]:  # a Whitener that keeps fewer components than it has channels
        setattr(merged, "out_features" if isinstance(merged, nn.Linear) else "out_channels", A.shape[1])
        merged.weight.data = merged.weight.new_empty(weight.shape[1:])
    merged.weight.copy_(weight.flatten(0, 1))
    merged.bias = nn.Parameter(bias.flatten().to(merged.weight), merged.weight.requires_grad)
    return merged if merged.weight.isfinite().all() and merged.bias.isfinite().all() else None
