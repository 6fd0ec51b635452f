"""The CIFAR networks, and the choice of the BatchNorm layers that whitening replaces."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from experiment_kit import networks, trained
from experiment_kit.errors import UserError

from .settings import RECIPES, Settings

VGG_WIDTHS = (64, 128, 256, 512, 512)
VGG_STAGES = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
RESNET_WIDTHS = (16, 32, 64)


def build(settings: Settings, classes: int, image_size: int, *, download: bool = True) -> nn.Module:
    """Without `download`, a model for fine-tuning has random weights too, for a state dict to replace."""
    name, pretrained = settings.model, RECIPES[settings.recipe].pretrained
    if not name.startswith("cifar-"):
        model = networks.timm_model(name, classes, image_size, pretrained=pretrained and download)
    elif pretrained:
        raise UserError(f"{name} has no pretrained weights: give --model a timm model, such as resnet18")
    elif (match := re.fullmatch(r"cifar-vgg(\d+)", name)) and int(match[1]) in VGG_STAGES:
        model = vgg(int(match[1]), classes)
    elif (match := re.fullmatch(r"cifar-resnet(\d+)", name)) and int(match[1]) in range(8, 1203, 6):
        model = resnet(int(match[1]), classes)
    else:
        raise UserError(f"there is no {name}: cifar-vgg has 11, 13, 16 or 19 layers, and cifar-resnet 6n + 2")
    networks.output_shape(model, name, image_size)  # raises if the images are too small
    layers = settings.norm_layers or ("first-and-last" if "resnext" in name else "all")
    where = _first_and_last(model, name) if layers != "all" and settings.norm != "batchnorm" else None
    networks.replace_batch_norms(model, name, settings, where, one_group=not pretrained)
    return model


def load_model(path: Path | str, *, statistics: str = "running") -> trained.Trained:
    """The classifier in a model.pt, from uint8 images or image files to the scores of its `classes`."""
    content, settings = trained.read_model(Path(path), Settings)
    classes, crop = len(content["classes"]), content["preprocessing"]["crop"]
    model = build(replace(settings, devices=1), classes, crop, download=False)
    return trained.Trained(model, content, "model", statistics)


def vgg(depth: int, classes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    channels = 3
    for width, convolutions in zip(VGG_WIDTHS, VGG_STAGES[depth], strict=True):
        for _ in range(convolutions):
            layers += [networks.convolution(channels, width), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            channels = width
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return nn.Sequential(*layers, *_head(channels, classes))


def resnet(depth: int, classes: int) -> nn.Sequential:
    """With pre-activation (He et al., 2016): three stages of (depth − 2) / 6 blocks."""
    channels = RESNET_WIDTHS[0]
    layers: list[nn.Module] = [networks.convolution(3, channels)]
    for width in RESNET_WIDTHS:
        for _ in range((depth - 2) // 6):
            layers.append(PreActivationBlock(channels, width))
            channels = width
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(inplace=True), *_head(channels, classes))


class PreActivationBlock(nn.Module):
    """A block that widens also halves the map."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = 1 if width == channels else 2
        self.activation = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            networks.convolution(channels, width, stride=stride),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            networks.convolution(width, width),
        )
        self.projection = None if stride == 1 else networks.convolution(channels, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(x)
        return self.residual(activated) + (x if self.projection is None else self.projection(activated))


def _head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def _first_and_last(model: nn.Module, name: str) -> Callable[[str, nn.Module], bool]:
    """The paper's rule for ResNeXt: whitening next to the grouped convolutions lowered its accuracy."""
    last_of_each_block = [block.bn3 for block in model.modules() if hasattr(block, "bn3")]
    if not last_of_each_block:
        raise UserError(
            f"cannot find the last BatchNorm (bn3) of each block of {name}: give --norm-layers all"
        )
    first = next(layer for layer in model.modules() if isinstance(layer, networks.BATCH_NORMS))
    return lambda _, layer: layer is first or layer in last_of_each_block
