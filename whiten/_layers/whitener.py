import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .._core import checks, compat, direct
from .._core.precision import working_dtype
from .._solvers import spectrum
from .._statistics.population import Population
from .._statistics.ranks import group_name
from . import reading, symbolic

_Settings = tuple[int, int, float]  # the method's number, n_components or 0, and eps
_STATE = (
    "count",  # (), int64
    "resolution",  # (): the machine epsilon of the coarsest samples
    "mean",  # (C,)
    "moments",  # (C, C): the covariance with divisor m
    # The solution is stored too: another LAPACK may choose other axes where eigenvalues are close.
    "solved_for",  # (3,): its `_Settings`, or empty while there is none
    "solved_matrix",
    "solved_inverse",
    "solved_eigenvalues",
)
_ARGUMENTS = ("method", "n_components", "eps", "channel_axis", "sync", "process_group")


class Whitener(nn.Module):
    """Whitening that is fitted once to a data set, and then held still: for embeddings, or images.

    Inputs are tensors or NumPy arrays of rank 2 to 5, in which every axis but `channel_axis` counts as
    samples. The covariance has divisor m − 1. A direction whose variance is only rounding is dropped: the
    output is zero along it. The state is float64 whatever the module is cast to.

    Args:
        num_features: the channel count C. If None, each `fit`, or the first batch or state dict, sets it.
        method: "zca" stays closest to the input, "pca" sorts the directions by variance, and "cholesky"
            makes each output channel depend only on the input channels up to it.
        n_components: how many directions "pca" keeps; by default, all.
        eps: added to the variance of each direction that is kept.
        channel_axis: the axis of the features; -1 for tokens.
        sync: whether `fit` and `partial_fit` take the data of all ranks of `process_group` (by default, the
            world). Each rank must then make each call.
        device: where the state is kept; by default, with the first batch.
    """

    _version = 1  # of the state dict

    count: Tensor
    resolution: Tensor
    mean: Tensor
    moments: Tensor
    solved_for: Tensor
    solved_matrix: Tensor
    solved_inverse: Tensor
    solved_eigenvalues: Tensor

    def __init__(
        self,
        num_features: int | None = None,
        *,
        method: str = "zca",
        n_components: int | None = None,
        eps: float = 0.0,
        channel_axis: int = 1,
        sync: bool = False,
        process_group: Any = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self._given_features = (
            None if num_features is None else checks.integer("num_features", num_features, 1)
        )
        self.method, self.n_components, self.eps = method, n_components, eps
        self.channel_axis = checks.integer("channel_axis", channel_axis, -5, 4)
        self.sync, self.process_group = checks.flag("sync", sync), process_group
        self._settings(self._given_features)
        self._solved_for: _Settings | None = None  # as the buffer, which only the device can read quickly
        for name in _STATE:
            self.register_buffer(name, torch.empty(0, dtype=torch.float64, device="cpu"))
        self._store(count=torch.tensor(0, device="cpu"))
        self._device = device
        if device is not None:
            self.to(device)

    # Fitting

    def fit(self, x: Any, y: Any = None) -> "Whitener":
        """Fits anew to a tensor, an array, or an iterable of batches or (batch, target) pairs.

        If it fails, the earlier fit stays. `y` is ignored; scikit-learn passes it.
        """
        self._settings(self._given_features)
        reader = self._read(reading.batches_of(x), None, self._given_features)
        self._check_count(0 if reader.population is None else reader.population.count)
        assert reader.population is not None
        state = _as_state(reader.population, reader.resolution)
        self._store(**state, **self._solution(reader.population, reader.resolution))
        return self

    def partial_fit(self, x: Any, mask: Any = None) -> "Whitener":
        """Adds one batch to the data, or nothing if it fails. The matrix is worked out at its next use.

        Args:
            x: a tensor or an array.
            mask: bool, with the shape of x less its channel axis. Positions where it is False do not count.
        """
        reader = self._read([x], mask, self.num_features)
        self._settings(reader.width)
        if reader.population is None or not reader.population.count:
            return self
        population, resolution = reader.population, reader.resolution
        if self.mean.numel():
            population, resolution = self._population() + population, max(resolution, float(self.resolution))
        self._store(**_as_state(population, resolution), solved_for=population.mean.new_empty(0))
        return self

    def fit_transform(self, x: Any, y: Any = None) -> Any:
        """`fit(x).transform(x)`, for one tensor or array."""
        if not reading.is_array(x):
            raise TypeError(f"fit_transform takes one tensor or array, got {type(x).__name__}")
        return self.fit(x).transform(x)

    def _read(self, batches: Iterable[Any], mask: Any, width: int | None) -> reading.Reader:
        placed = self.mean.numel() or self._device is not None or not self.mean.is_cpu
        reader = reading.Reader(self.channel_axis, width, self.mean.device if placed else None)
        if group_name(self.sync, self.process_group):
            reader.read_on_all_ranks(batches, mask, self.process_group)
        else:
            reader.read(batches, mask)
        return reader

    def _settings(self, width: int | None) -> _Settings:
        """Checks the arguments that the solution depends on, which may have been assigned to."""
        if self.method not in spectrum.METHODS:
            raise ValueError(f'method must be "zca", "pca" or "cholesky", got {self.method!r}')
        components = 0
        if self.n_components is not None:
            components = checks.integer("n_components", self.n_components, 1, width or math.inf)
            if self.method != "pca":
                raise ValueError(f'n_components needs method="pca": "{self.method}" keeps every channel')
        return spectrum.METHODS.index(self.method), components, checks.not_negative("eps", self.eps)

    def _check_count(self, count: int) -> None:
        if count < (least := (self.n_components or 1) + 1):
            reason = f" for n_components={self.n_components}" if self.n_components else ""
            raise ValueError(f"a Whitener needs at least {least} samples{reason}, but got {count}")

    def _population(self) -> Population:
        self._check_precision()
        return Population(int(self.count), self.mean[None], self.moments[None])

    def _solution(self, population: Population, resolution: float) -> dict[str, Tensor]:
        count, mean = population.count, population.mean[0]
        settings = self._settings(len(mean))
        self._check_count(count)
        cov = population.cov[0] * (count / (count - 1))
        rounding = spectrum.rounding_variance(count, mean, cov, resolution)
        fitted = spectrum.solve(cov, rounding, self.method, self.n_components, settings[2])
        parts = {f"solved_{name}": part for name, part in fitted._asdict().items()}
        return parts | {"solved_for": mean.new_tensor(settings)}

    def _solve(self) -> None:
        """Brings the solution up to date with the data and the arguments."""
        if self._solved_for != self._settings(self.num_features):
            self._solve_anew()
        self._check_precision()

    @torch.compiler.disable(
        reason="a Whitener solves at its first use after partial_fit; read its rank first"
    )
    def _solve_anew(self) -> None:
        if not self.mean.numel():
            raise RuntimeError("this Whitener is not fitted; call fit or partial_fit, or load a state dict")
        with compat.outside_function_transforms():
            self._store(**self._solution(self._population(), float(self.resolution)))

    def _check_precision(self) -> None:
        if self.mean.dtype != torch.float64:
            raise RuntimeError(
                f"this Whitener's float64 state was cast to {self.mean.dtype} from outside, as by FSDP's "
                "buffer_dtype; leave its buffers out of the cast, or use whiten.fold"
            )

    def _store(self, **tensors: Tensor) -> None:
        """New tensors take the old ones' place, so a graph or a state dict that holds those stays valid."""
        with torch.inference_mode(False):  # so that a fit in inference mode can be differentiated through
            copies = {
                name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
            }
        self._buffers.update(copies)
        if "solved_for" in copies:
            stored = copies["solved_for"].tolist()
            self._solved_for = (int(stored[0]), int(stored[1]), stored[2]) if stored else None

    # What was fitted

    @property
    def num_features(self) -> int | None:
        return self.mean.numel() or self._given_features

    @property
    def eigenvalues(self) -> Tensor:
        """The variances along the principal directions, (C,), descending. A dropped direction's is zero."""
        self._solve()
        return self.solved_eigenvalues

    @property
    def matrix(self) -> Tensor:
        """(k, C), which acts on a column: y = matrix (x − mean)."""
        self._solve()
        return self.solved_matrix

    @property
    def rank(self) -> int:
        """How many directions of the data hold more than rounding."""
        kept = self.matrix.diagonal() if self.method == "cholesky" else self.eigenvalues
        return int(kept.count_nonzero())

    def extra_repr(self) -> str:
        shown = [str(self.num_features), *(f"{name}={getattr(self, name)!r}" for name in _ARGUMENTS[:-1])]
        return ", ".join([*shown, f"count={int(self.count)}" if self.mean.numel() else "not fitted"])

    # Using it

    def forward(self, x: Any) -> Any:
        """Whitens x. An array gives an array, and a tensor keeps its device and floating-point dtype.

        It keeps its memory format too, unless `n_components` changes its shape; then it is contiguous.
        """
        if isinstance(x, fx.Proxy):
            return symbolic.record_call(self, Whitener.forward, x, None)
        return self._forward(x)

    def _forward(self, x: Any, mask: None = None) -> Any:
        return self._map(x, self.matrix, self.mean, None)

    def transform(self, x: Any) -> Any:
        """The same as calling the module."""
        return self(x)

    def inverse_transform(self, y: Any) -> Any:
        """The input that gives `y`, less what it held along directions that were dropped or not kept."""
        self._solve()
        return self._map(y, self.solved_inverse, None, self.mean)

    def _map(self, given: Any, matrix: Tensor, before: Tensor | None, after: Tensor | None) -> Any:
        """matrix (x − before) + after, along the channels."""
        x = reading.as_tensor(given)
        axis = checks.input_axis(x, self.channel_axis)
        reading.check_width(x, axis, self.channel_axis, matrix.shape[1])
        dtype = torch.promote_types(x.dtype, torch.float32)
        shift, bias = _split_mean(matrix, before, after, dtype)
        shift, matrix, bias = (part.to(dtype).to(x.device) for part in (shift, matrix, bias))
        if matrix.shape[0] == matrix.shape[1]:
            y = direct.apply(x, shift, matrix[None], axis, bias)
        else:
            dtype, rows = working_dtype(x, dtype), x.movedim(axis, -1)
            y = (
                F.linear(rows.to(dtype) - shift, matrix.to(dtype), bias.to(dtype))
                .to(x.dtype)
                .movedim(-1, axis)
            )
            y = y.contiguous()
        return y if isinstance(given, Tensor) else y.numpy()

    def _evaluation_map(self) -> tuple[Tensor, Tensor, Tensor]:
        """For `fold`: the mean (1, C), K (1, C, k) and bias (1, k) of (x − mean) K + bias."""
        matrix = self.matrix
        dtype = torch.float64 if self.resolution < torch.finfo(torch.float32).eps else torch.float32
        shift, bias = _split_mean(matrix, self.mean, None, dtype)
        return shift[None], matrix.T[None].to(dtype), bias[None]

    @property
    def _group_size(self) -> int:
        return len(self.mean)

    # Copies, casts and checkpoints

    def __deepcopy__(self, memo: dict[int, Any]) -> "Whitener":
        memo |= {id(self.process_group): self.process_group, id(self): object.__new__(type(self))}
        memo[id(self)].__setstate__(copy.deepcopy(self.__getstate__(), memo))  # but for the process group
        return memo[id(self)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Whitener":
        """Follows a move, but no cast. MPS has no float64, so the state stays behind."""
        device = fn(torch.empty(0, dtype=torch.float32, device=self.mean.device)).device
        if device.type != "mps":
            self._buffers.update({name: getattr(self, name).to(device) for name in _STATE})
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.count > (self.n_components or 1):
            self._solve()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        """Takes all of the stored tensors with their shapes, or none."""
        _, missing, unexpected, errors = others
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        stored = {name: state_dict[prefix + name] for name in names if name in _STATE}
        missing += [prefix + name for name in _STATE if name not in stored]
        unexpected += [prefix + name for name in names if name not in stored]
        if (version := metadata.get("version") or 1) > self._version:
            errors.append(f"{prefix}* was saved in format {version}; upgrade whiten to load it")
        elif stored and (fault := _fault_in(stored, self._given_features)):
            errors.append(prefix + fault)
        elif stored:
            self._store(**{name: tensor.to(self.mean.device) for name, tensor in stored.items()})

    # For scikit-learn, which need not be installed

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments of the constructor."""
        given = {"num_features": self._given_features, "device": self._device}
        return given | {name: getattr(self, name) for name in _ARGUMENTS}

    def set_params(self, **params: Any) -> "Whitener":
        """Changes arguments of the constructor, all or none. The moments of the data so far are kept."""
        checked = Whitener(**self.get_params() | params)
        for name in ("_given_features", "_device", *_ARGUMENTS):
            setattr(self, name, getattr(checked, name))
        return self if params.get("device") is None else self.to(params["device"])

    def __sklearn_is_fitted__(self) -> bool:
        return self.mean.numel() > 0

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        return Tags(None, TargetTags(required=False), TransformerTags(["float64", "float32"]))


def _as_state(population: Population, resolution: float) -> dict[str, Tensor]:
    mean = population.mean[0]
    count = torch.tensor(population.count, device=mean.device)
    return {
        "count": count,
        "resolution": mean.new_tensor(resolution),
        "mean": mean,
        "moments": population.cov[0],
    }


def _split_mean(
    matrix: Tensor, before: Tensor | None, after: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A shift that `dtype` holds, and a bias that makes up for what it misses of a large mean."""
    if before is None:
        assert after is not None
        return matrix.new_zeros(matrix.shape[1]), after
    shift = before.to(dtype)
    return shift, matrix @ (shift - before)


def _fault_in(stored: dict[str, Tensor], width: int | None) -> str:
    """Why these tensors are not the state of a Whitener of this width, if they are not."""
    if absent := [name for name in _STATE if name not in stored]:
        return f"{absent[0]} is missing, and a Whitener loads all of its state or none"
    if cast := [name for name in _STATE[1:] if stored[name].dtype != torch.float64]:
        return f"{cast[0]} is {stored[cast[0]].dtype}, but a Whitener's state must stay in float64"
    found = stored["mean"].numel()
    if found and width not in (None, found):
        return f"mean was saved with {found} features, but num_features is {width}"
    return ""
