"""Whitening layers for PyTorch, at the price of BatchNorm."""

from . import functional, metrics
from ._layers.cholesky import CholeskyNorm
from ._layers.instance import InstanceWhitening
from ._layers.iter_norm import IterNorm
from ._layers.swbn import SWBN
from ._layers.whitener import Whitener
from ._layers.zca import ZCANorm
from ._models.convert import convert
from ._models.fold import fold
from ._models.freeze import freeze, unfreeze
from ._models.recalibrate import recalibrate
from ._models.sync import convert_sync

__version__ = "0.2.0"
__all__ = [
    "SWBN",
    "CholeskyNorm",
    "InstanceWhitening",
    "IterNorm",
    "Whitener",
    "ZCANorm",
    "convert",
    "convert_sync",
    "fold",
    "freeze",
    "functional",
    "metrics",
    "recalibrate",
    "unfreeze",
]
