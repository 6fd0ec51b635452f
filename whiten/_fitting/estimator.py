"""scikit-learn's conventions for a transformer. It is never imported unless it is the caller."""

import importlib
import inspect
import sys
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from . import containers

_Self = TypeVar("_Self", bound="Transformer")
_OUTPUTS = "default", "pandas", "polars"
NOT_FITTED = "this Whitener is not fitted; call fit or partial_fit, or load a state dict"


class Transformer:
    """The part of `Whitener` that only scikit-learn's users need."""

    method: str
    mean: Tensor
    _labels: containers.Labels
    _sklearn_output_config: dict[str, str]  # the name under which `clone` copies it

    @property
    def matrix(self) -> Tensor:
        raise NotImplementedError

    @property
    def training(self) -> bool:
        """A module's mode, kept under another name since only arguments may be public attributes."""
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = mode

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments of the constructor."""
        return {name: getattr(self, _attribute(name)) for name in inspect.signature(type(self)).parameters}

    def set_params(self: _Self, **params: Any) -> _Self:
        """Changes arguments of the constructor, which are checked at their next use. The data is kept."""
        if unknown := params.keys() - self.get_params().keys():
            raise ValueError(
                f"Invalid parameter {min(unknown)!r}; a Whitener has {', '.join(self.get_params())}"
            )
        for name, value in params.items():
            setattr(self, _attribute(name), value)
        return self

    def set_output(self: _Self, *, transform: str | None = None) -> _Self:
        """Has `transform` return a data frame of "pandas" or "polars", or by "default" an array."""
        if transform is not None:
            if transform not in _OUTPUTS:
                raise ValueError(f"transform must be one of {_OUTPUTS}, got {transform!r}")
            self._sklearn_output_config = {"transform": transform}
        return self

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """whitener0, whitener1 and so on for "pca". The other methods keep the names of their input."""
        self._check_is_fitted()
        known, width = getattr(self, "feature_names_in_", None), len(self.mean)
        names = known if input_features is None else np.asarray(input_features, object)
        if known is not None and not np.array_equal(known, names):  # type: ignore[arg-type]
            raise ValueError("input_features is not equal to feature_names_in_")
        if names is not None and len(names) != width:
            raise ValueError(f"input_features should have length equal to {width}, got {len(names)}")
        if names is None or self.method == "pca":
            names = np.array(
                [f"{'whitener' if self.method == 'pca' else 'x'}{i}" for i in range(width)], object
            )
        return names[: len(self.matrix)]

    @property
    def n_features_in_(self) -> int:
        if not self.__sklearn_is_fitted__():
            raise AttributeError(NOT_FITTED)
        return len(self.mean)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not containers.are_names(self._labels):
            raise AttributeError("this Whitener was not fitted on named columns")
        return np.array(self._labels, object)

    def _check_is_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            theirs = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", ValueError)
            pickled = {"__reduce__": lambda error: (theirs, error.args)}
            raise type("NotFittedError", (theirs, RuntimeError), pickled)(NOT_FITTED)

    def _framed(self, y: Any, x: Any) -> Any:
        """The output for x in the container that `set_output` or scikit-learn's `set_config` asks for."""
        everywhere = (
            sys.modules["sklearn"].get_config()["transform_output"] if "sklearn" in sys.modules else None
        )
        kind = getattr(self, "_sklearn_output_config", {}).get("transform", everywhere)
        if kind in (None, "default"):
            return y
        frame, names = importlib.import_module(kind).DataFrame, self.get_feature_names_out()
        if kind == "polars":
            return frame(y, schema=list(names), orient="row")
        return frame(y, index=x.index if hasattr(x, "iloc") else None, columns=names, copy=False)

    def __sklearn_is_fitted__(self) -> bool:
        return self.mean.numel() > 0

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        return Tags(None, TargetTags(required=False), TransformerTags(["float64", "float32"]))


def _attribute(argument: str) -> str:
    """Where an argument is kept. On a module, these two would say what it has, not what was asked for."""
    return {"num_features": "_given_features", "device": "_device"}.get(argument, argument)
