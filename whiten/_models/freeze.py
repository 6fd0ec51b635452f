"""Hold the whitening layers of a model still, whatever mode it is in."""

import warnings
from typing import TypeVar

from torch import nn

from .._layers.base import Whitening
from .surgery import check_model

_Model = TypeVar("_Model", bound=nn.Module)


def freeze(model: _Model) -> _Model:
    """Make every whitening layer of `model` evaluate in any mode, with fixed buffers and parameters.

    Gradients still flow through the layers to their inputs. Other modules, BatchNorm included, are left
    alone. Copies and pickles of a frozen layer are frozen; a state dict does not record it.

    Args:
        model: Any module, or one whitening layer. It is changed in place, and returned.
    """
    layers = _layers(model)
    if not layers:
        warnings.warn("freeze left the model as it was: it has no whitening layers", stacklevel=2)
    for layer in layers:
        layer._refresh()  # a CUDA graph takes a frozen layer's matrix as it is
        layer._frozen = True
        for name, parameter in layer.named_parameters():
            if parameter.requires_grad:
                layer._held_parameters += (name,)
                parameter.requires_grad = False
            parameter.grad = None  # an optimiser decays any parameter that has a gradient, even of zeros
    return model


def unfreeze(model: _Model) -> _Model:
    """Undo `freeze`: the layers follow their mode again, and the parameters that learnt before learn again.

    Args:
        model: Any module, or one whitening layer. It is changed in place, and returned.
    """
    for layer in _layers(model):
        for name, parameter in layer.named_parameters():
            if name in layer._held_parameters:
                parameter.requires_grad = True
        layer._frozen, layer._held_parameters = False, ()
    return model


def _layers(model: nn.Module) -> list[Whitening]:
    check_model(model)
    return [module for module in model.modules() if isinstance(module, Whitening)]
