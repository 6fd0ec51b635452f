"""Swap a model's BatchNorm layers for whitening layers that start where BatchNorm left off."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from .._core import checks
from .._core.compat import BatchNorm, hook_state
from .._layers.base import Whitening
from .._layers.cholesky import CholeskyNorm
from .._layers.decorrelation import Decorrelation
from .._layers.zca import ZCANorm
from .._statistics import colouring, inherited
from . import fusing, timm_norms
from .surgery import check_model, defined_by, describe, full_name, has_hooks

_TORCH_NORMS = ("torch.nn.modules.batchnorm._BatchNorm", "torch.nn.modules.batchnorm.SyncBatchNorm")
_TRANSFORMERS_MODEL = "transformers.modeling_utils.PreTrainedModel"
_DEFAULT_MOMENTUM = 0.1  # BatchNorm's
_GROUP_SIZE = 16  # costs about what BatchNorm does, and a batch of 32 vectors has the samples for it
# Exact whitening passes on all of a batch's sampling noise, which grows with the group, and a Cholesky factor
# also rotates the features by it. Wide layers come late in a network, where samples are few. So the groups
# shrink from the first size to the second as the width grows past `_NARROW`.
_EXACT_GROUP_SIZES = {ZCANorm: (16, 4), CholeskyNorm: (4, 2)}
_NARROW = 128
_LARGEST_GROUP = 256


def convert(
    model: nn.Module,
    layer: type[Whitening],
    *,
    where: Callable[[str, nn.Module], bool] | None = None,
    keep_correlations: bool | None = None,
    **layer_kwargs: Any,
) -> nn.Module:
    """Replace the BatchNorm layers of `model` with whitening layers, in place.

    Each new layer takes over the options, parameters, running statistics, device, dtype, mode and hooks of
    the one it replaces, so the model's output in evaluation is unchanged. If any layer cannot be converted,
    none is. A ReLU or SiLU that is certain to follow a layer is fused into it.

    Args:
        model: Any module, or one BatchNorm layer.
        layer: `whiten.IterNorm`, `whiten.SWBN`, `whiten.ZCANorm` or `whiten.CholeskyNorm`.
        where: Called with the name and module of each BatchNorm layer, to pick those to replace.
        keep_correlations: Whether a fixed matrix after the whitening gives the output the correlations that
            it had under BatchNorm, which trained layers expect. By default, where the BatchNorm is trained.
            SWBN starts as BatchNorm, and needs none.
        **layer_kwargs: Passed to `layer`. They win over the settings taken from BatchNorm. Without a
            grouping, groups are small. With `activation`, even None, nothing is fused.

    Returns:
        `model`, or the new layer if `model` is itself a BatchNorm layer.
    """
    check_model(model)
    if not (isinstance(layer, type) and issubclass(layer, Whitening)):
        raise TypeError(
            f"layer must be a whitening class such as whiten.SWBN, with options as keywords; got {layer!r}"
        )
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of (name, module), got {where!r}")
    if keep_correlations is not None:
        checks.flag("keep_correlations", keep_correlations)

    # A shared layer has several names. It is converted once, and stays shared.
    norms = {n: m for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, BatchNorm)}
    layers: dict[nn.Module, Whitening] = {}
    for name, norm in norms.items():
        if norm not in layers and (where is None or where(name, norm)):
            with _naming(describe(name, norm)):
                layers[norm] = _whitening(norm, layer, _factory_kwargs(norm, model) | layer_kwargs)
                if _is_trained(norm) if keep_correlations is None else keep_correlations:
                    _colour(layers[norm])
    if not layers:
        reason = f"`where` picked none of its {len(norms)}" if norms else "it has no"
        warnings.warn(f"convert left the model as it was: {reason} BatchNorm layers", stacklevel=2)
    _await_pretrained(model, layers)

    fuse = "activation" not in layer_kwargs
    if fuse:
        fusing.take_activations(model, layers)
    replacements = {norm: _replacement(norm, whitening, fuse) for norm, whitening in layers.items()}
    if model in replacements:
        return replacements[model]
    for name, norm in norms.items():
        if norm in replacements:
            model.set_submodule(name, replacements[norm])
    return model


@contextlib.contextmanager
def _naming(layer: str) -> Iterator[None]:
    """Puts the layer's name into errors and warnings, and points the warnings at the caller of `convert`."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot convert {layer}: {error}") from error
    for warning in caught:
        warnings.warn(f"{warning.message}, in converting {layer}", warning.category, stacklevel=4)


def _factory_kwargs(norm: BatchNorm, model: nn.Module) -> dict[str, Any]:
    """The device and dtype of `norm`, or of `model` when `norm` holds no tensor."""
    tensors = itertools.chain(norm.parameters(), norm.buffers(), model.parameters())
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    return {} if like is None else {"device": like.device, "dtype": like.dtype}


def _whitening(norm: BatchNorm, layer: type[Whitening], overrides: dict[str, Any]) -> Whitening:
    _check_convertible(norm)
    whitening = layer(norm.num_features, **_settings(norm, layer, overrides)).train(norm.training)
    whitening._takes_stored_groups = not _names_groups(overrides)
    with torch.no_grad():
        _take_state(whitening, norm)
    if "track_running_stats" not in overrides:
        whitening.track_running_stats &= norm.track_running_stats
    return whitening


def _colour(layer: Whitening) -> None:
    if not isinstance(layer, Decorrelation) or layer._group_size == 1:
        return
    if layer.running_mean is None:
        message = "a layer without running statistics cannot keep the correlations that later layers expect"
        warnings.warn(message, stacklevel=1)
        return
    layer._keep_correlations()
    if not layer.running_mean.is_meta:
        colouring.start_from_variances(layer._running(), layer._solver(), layer.eps)


def _await_pretrained(model: nn.Module, layers: dict[nn.Module, Whitening]) -> None:
    """`from_pretrained` builds on the meta device, and loads only the buffers that it finds there.

    So each layer gets room for a colouring, which it gives up again if the checkpoint has none.
    """
    for owner in model.modules():
        if _TRANSFORMERS_MODEL in map(full_name, type(owner).__mro__):
            for layer in (layers[norm] for norm in owner.modules() if norm in layers):
                if layer.running_mean is not None and layer.running_mean.is_meta:
                    _colour(layer)
                    optional = getattr(owner, "_keys_to_ignore_on_load_missing", None) or ()
                    vars(owner)["_keys_to_ignore_on_load_missing"] = {*optional, r"\.colouring$"}


def _replacement(norm: nn.Module, whitening: Whitening, fuse: bool) -> nn.Module:
    replacement: nn.Module = whitening
    if defined_by(norm, "forward") in timm_norms.NORMS:
        replacement = timm_norms.with_activation(whitening, norm, fuse)
    if has_hooks(norm):
        # The same dictionaries, so that the user's handles still remove their hooks.
        vars(replacement).update(hook_state(norm))
    return replacement


def _check_convertible(norm: BatchNorm) -> None:
    """Refuse a layer that does more than BatchNorm, since its replacement would quietly do less."""
    if isinstance(norm, LazyModuleMixin):
        raise ValueError("its width is not known yet; run one batch through the model first")
    if defined_by(norm, "forward") not in _TORCH_NORMS + timm_norms.NORMS:
        raise TypeError("it has a forward of its own, which would be lost; leave it out with `where`")
    if defined_by(norm, "train") != "torch.nn.modules.module.Module":
        raise TypeError("it has a train method of its own, which would be lost; leave it out with `where`")
    if not all(p is None or isinstance(p, nn.Parameter) for p in (norm.weight, norm.bias)):
        raise TypeError(
            "its weight or bias is parametrized or pruned; undo that, or leave it out with `where`"
        )


def _is_trained(norm: BatchNorm) -> bool:
    """Judged by the statistics, since many checkpoints lack the count."""
    if norm.running_mean is None or norm.running_var is None or norm.running_mean.is_meta:
        return False
    dry_run = _batches(norm) == 1 and (norm.bias is None or not norm.bias.any())  # as to size lazy layers
    return not dry_run and bool(norm.running_mean.any() or (norm.running_var != 1).any())


def _batches(norm: BatchNorm) -> int:
    count = norm.num_batches_tracked
    return 0 if count is None or count.is_meta else int(count)


def _names_groups(overrides: dict[str, Any]) -> bool:
    return "num_groups" in overrides or overrides.get("num_channels") is not None


def _group_size(width: int, layer: type[Whitening]) -> int:
    """The divisor of `width` that is nearest to the usual size, by their ratio."""
    usual: float = _GROUP_SIZE
    for kind, (narrow, wide) in _EXACT_GROUP_SIZES.items():
        if issubclass(layer, kind):
            usual = max(narrow * _NARROW / max(width, _NARROW), wide)
    divisors = (size for size in range(2, _LARGEST_GROUP + 1) if width % size == 0)
    size = min(divisors, key=lambda size: abs(math.log(size / usual)), default=1)
    if size == 1 < width:
        message = (
            f"{width} features do not split into small groups, and are not whitened without num_groups=1"
        )
        warnings.warn(message, stacklevel=1)
    return size


def _settings(norm: BatchNorm, layer: type[Whitening], overrides: dict[str, Any]) -> dict[str, Any]:
    # BatchNorm evaluates with its buffers whenever it has them; the flag only says whether they advance.
    tracked = norm.running_mean is not None
    settings: dict[str, Any] = {"eps": norm.eps, "affine": norm.affine, "track_running_stats": tracked}
    automatic = norm.momentum == _DEFAULT_MOMENTUM and issubclass(layer, Decorrelation)
    settings["momentum"] = "auto" if automatic else norm.momentum
    if not _names_groups(overrides):
        settings["num_groups"] = norm.num_features // _group_size(norm.num_features, layer)
    if norm.affine and norm.bias is None:
        settings["bias"] = False
    if isinstance(norm, nn.SyncBatchNorm) and overrides.get("sync", True):
        settings |= {"sync": True, "process_group": norm.process_group}
    return settings | overrides


def _take_state(whitening: Whitening, norm: BatchNorm) -> None:
    if whitening.track_running_stats and norm.running_mean is not None and norm.running_var is not None:
        batches = _batches(norm)
        if _is_trained(norm) and not (norm.momentum is None and batches):  # a cumulative average goes on
            batches = max(batches, inherited.BATCHES)
        whitening._set_statistics(norm.running_mean, norm.running_var, batches)
    if whitening.weight is not None and norm.weight is not None:
        whitening.weight = _inherit(whitening.weight, norm.weight)
        if whitening.bias is None:
            whitening.register_load_state_dict_pre_hook(drop_zero_bias)
        elif norm.bias is not None:
            whitening.bias = _inherit(whitening.bias, norm.bias)


def drop_zero_bias(layer: Whitening, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Checkpoints of 0.1.0 hold zeros where BatchNorm had no bias. Stored models name this function."""
    bias = state_dict.get(f"{prefix}bias")
    if layer.bias is None and isinstance(bias, Tensor) and not bias.any():
        del state_dict[f"{prefix}bias"]


def _inherit(new: Tensor, old: Tensor) -> nn.Parameter:
    """`old` itself where it fits, which keeps weight ties and optimisers working; otherwise its values."""
    if isinstance(old, nn.Parameter) and (old.shape, old.dtype, old.device) == (
        new.shape,
        new.dtype,
        new.device,
    ):
        return old
    values = torch.diag_embed(old.view(new.shape[:2])) if new.dim() == 3 else old  # dense: (G, c, c)
    return nn.Parameter(values.to(new, copy=True), old.requires_grad)
