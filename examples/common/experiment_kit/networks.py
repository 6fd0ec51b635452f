"""Build networks, put whitening layers in them, and choose the statistics that they are evaluated on."""

import copy
import difflib
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn

import whiten

from .errors import Diverged, UserError, note
from .settings import RunSettings

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def timm_model(
    name: str, classes: int, image_size: int, role: str = "model", *, pretrained: bool = False
) -> nn.Module:
    """With no classes, it ends in its pooled features."""
    if not timm.is_model(name):
        similar = difflib.get_close_matches(name, timm.list_models(), n=3)
        hint = f"; did you mean {' or '.join(similar)}?" if similar else "; timm.list_models() has the names"
        raise UserError(f"timm has no {role} {name!r}{hint}")
    create = partial(timm.create_model, name, pretrained, num_classes=classes)
    try:
        config = timm.get_pretrained_cfg(name)
        if config is None or not config.fixed_input_size:
            return create()
        try:  # local crops are smaller, which only some transformers can follow
            return create(img_size=image_size, dynamic_img_size=True)
        except TypeError:
            return create(img_size=image_size)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"timm cannot build {name} for {image_size} px images ({error})") from None


def convolution(channels: int, width: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    """For use beside a norm and a ReLU."""
    layer = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def output_shape(network: nn.Module, name: str, image_size: int) -> torch.Size:
    """For one image. It is measured, because num_features is not the output's width in every timm model."""
    try:
        with torch.no_grad():
            return network.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1:]
    except (AssertionError, RuntimeError) as error:
        raise UserError(f"{name} cannot take {image_size} px images ({error}): change --image-size") from None
    finally:
        network.train()


def whitening_layer(kind: str, settings: RunSettings) -> tuple[Any, dict[str, Any]]:
    """The class and the arguments of a layer that `--norm` or `--whiten` names."""
    swbn = {"criterion": settings.swbn_criterion} | ({"alpha": a} if (a := settings.swbn_alpha) else {})
    steps: dict[str, Any] = {} if settings.T is None else {"T": settings.T}
    layers: dict[str, tuple[Any, dict[str, Any]]] = {
        "iternorm": (whiten.IterNorm, steps),
        "iternorm-reference": (whiten.IterNorm, steps | {"fused": False}),
        "swbn": (whiten.SWBN, swbn),
        "zca": (whiten.ZCANorm, {}),
        "zca-newton-schulz": (whiten.ZCANorm, {"solver": "newton_schulz"}),
        "cholesky": (whiten.CholeskyNorm, {}),
    }
    layer, arguments = layers[kind]
    return layer, arguments | {"sync": settings.devices > 1}


def replace_batch_norms(
    network: nn.Module,
    name: str,
    settings: RunSettings,
    where: Callable[[str, nn.Module], bool] | None = None,
    *,
    one_group: bool = True,
    **extra: Any,
) -> None:
    """As `--norm` asks. It draws no random numbers, so runs with one seed start from the same weights.

    Without `--norm-group-size`, a layer has `one_group`, as in the papers, or else what `convert` picks.
    """
    if settings.norm == "batchnorm":
        return
    if not any(isinstance(layer, BATCH_NORMS) for layer in network.modules()):
        raise UserError(f"--norm {settings.norm} replaces BatchNorm layers, and {name} has none")
    layer, arguments = whitening_layer(settings.norm, settings)
    if settings.norm_group_size:
        arguments["num_channels"] = settings.norm_group_size
    elif one_group:
        arguments["num_groups"] = 1
    try:
        whiten.convert(network, layer, where=where, **arguments, **extra)
    except (TypeError, ValueError) as error:
        raise UserError(f"--norm {settings.norm} does not fit {name}: {error}") from None


def for_evaluation(network: nn.Module) -> Any:
    """A copy in evaluation mode, in which no layer waits for another process."""
    evaluated: Any = copy.deepcopy(network).eval()
    for layer in evaluated.modules():
        if getattr(layer, "sync", False):
            layer.sync = False
    return evaluated


def recalibrated(network: nn.Module, batches: Iterable[Tensor]) -> Any:
    """A copy with the statistics of all the `batches` together."""
    try:
        with warnings.catch_warnings(record=True) as cautions:
            result = whiten.recalibrate(for_evaluation(network), batches, sync=False)
    except ValueError as error:  # of a layer whose input is not finite
        raise Diverged(str(error)) from None
    for caution in cautions:
        note(str(caution.message))
    return result


def accuracy(scores: Tensor, labels: Tensor, top: int) -> float:
    """In percent. Ties go to the lower class, so that a constant score is worth chance, and NaN nothing."""
    ranking = scores.argsort(dim=1, descending=True, stable=True)
    right = (ranking[:, :top] == labels[:, None]).any(dim=1) & ~scores.isnan().any(dim=1)
    return 100 * int(right.sum()) / len(labels)


def swbn_layers(network: nn.Module) -> list[whiten.SWBN]:
    return [layer for layer in network.modules() if isinstance(layer, whiten.SWBN)]


def swbn_movement(network: nn.Module) -> dict[str, float]:
    """‖W − I‖/‖I‖, as a mean over the SWBN layers. Near 0, the network has only been using BatchNorm."""
    distances = []
    for layer in swbn_layers(network):
        identity = torch.eye(layer.whitening.shape[-1]).expand_as(layer.whitening)
        distances.append(((layer.whitening.cpu() - identity).norm() / identity.norm()).item())
    return {"swbn_movement": sum(distances) / len(distances)} if distances else {}
