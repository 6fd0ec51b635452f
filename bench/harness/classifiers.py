"""The small image classifiers of the evaluation study, each with its loss and its schedule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import whiten

CLASSES = 10

# A whitening class and its options. None stands for BatchNorm.
Layer = tuple[type[Any], dict[str, Any]] | None

LAYERS: dict[str, Layer] = {
    "BatchNorm": None,
    "IterNorm": (whiten.IterNorm, {}),  # with the steps that it chooses
    "IterNorm, T=5": (whiten.IterNorm, {"T": 5}),
    "IterNorm, T=10": (whiten.IterNorm, {"T": 10}),
    "ZCANorm": (whiten.ZCANorm, {}),
    "CholeskyNorm": (whiten.CholeskyNorm, {}),
    "SWBN": (whiten.SWBN, {}),
}


class Classifier(nn.Sequential):
    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(images), labels)


class Contrastive(nn.Module):
    """An encoder of halved images that learns by SimCLR's loss, and a linear probe that only reads it."""

    TEMPERATURE = 0.5

    def __init__(self, encoder: nn.Module, width: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.projection = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 64))
        self.probe = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.probe(self.encoder(F.avg_pool2d(images, 2)))

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        images = F.avg_pool2d(images, 2)
        features = torch.cat([self.encoder(_view(images)) for _ in range(2)])
        embeddings = F.normalize(self.projection(features))
        similarity = (embeddings @ embeddings.T / self.TEMPERATURE).fill_diagonal_(-torch.inf)
        other_view = torch.arange(len(features), device=images.device).roll(len(images))
        probed = self.probe(features.detach())
        return F.cross_entropy(similarity, other_view) + F.cross_entropy(probed, labels.repeat(2))


def _view(images: Tensor) -> Tensor:
    """A random crop and flip of each image, with a random contrast and brightness."""
    side, flip, left, top, contrast, brightness = torch.rand(6, len(images)).to(images.device) * 2 - 1
    side, zero = 0.8 + 0.2 * side, torch.zeros_like(side)
    affine = torch.stack([side * flip.sign(), zero, left * (1 - side), zero, side, top * (1 - side)], 1)
    grid = F.affine_grid(affine.view(-1, 2, 3), list(images.shape), align_corners=False)
    crops = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    crops = crops.contiguous(memory_format=torch.channels_last)
    return crops * (1 + 0.4 * contrast.view(-1, 1, 1, 1)) + 0.4 * brightness.view(-1, 1, 1, 1)


def _norm(layer: Layer, width: int, batch_norm: type[nn.Module]) -> nn.Module:
    return batch_norm(width) if layer is None else layer[0](width, **layer[1])


def nine_convolutions(layer: Layer) -> Classifier:
    modules: list[nn.Module] = []
    before = 3
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        convolution = nn.Conv2d(before, width, 3, 2 if width == 2 * before else 1, padding=1, bias=False)
        modules += [convolution, _norm(layer, width, nn.BatchNorm2d), nn.ReLU()]
        before = width
    return Classifier(*modules, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, CLASSES))


def mlp(layer: Layer) -> Classifier:
    modules: list[nn.Module] = []
    for before in (3 * 32 * 32, 128, 128):
        modules += [nn.Linear(before, 128, bias=False), _norm(layer, 128, nn.BatchNorm1d), nn.ReLU()]
    return Classifier(nn.Flatten(), *modules, nn.Linear(128, CLASSES))


def ssl_head(layer: Layer) -> Contrastive:
    """Only the layer on the 512 pooled features varies."""
    modules: list[nn.Module] = []
    for before, width, patch in ((3, 32, 2), (32, 64, 2), (64, 512, 2)):
        modules += [nn.Conv2d(before, width, patch, patch, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), _norm(layer, 512, nn.BatchNorm1d)
    return Contrastive(nn.Sequential(*modules, *pooled), 512)


def resnet(layer: Layer) -> Classifier:
    import timm

    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=CLASSES)
    if layer is not None:
        whiten.convert(pretrained, layer[0], **layer[1])
    return Classifier(nn.Upsample(64, mode="bilinear"), pretrained)


class Model(NamedTuple):
    title: str
    build: Callable[[Layer], Classifier | Contrastive]
    batch: int
    rate: float  # the high one
    high: range  # the steps after which it is tested at that rate
    low: range  # and at the low rate, which follows
    test_images: int  # at each of those steps
    layers: tuple[str, ...]


_AT_T5 = ("BatchNorm", "IterNorm, T=5", "ZCANorm", "CholeskyNorm")
_AND_T10 = (*_AT_T5, "IterNorm, T=10")
_DEFAULTS = ("BatchNorm", "IterNorm", "ZCANorm", "CholeskyNorm", "SWBN")

MODELS = {
    "convolutions": Model(
        "9 convolutions", nine_convolutions, 32, 0.05, range(330, 401, 10), range(425, 451, 5), 256, _AND_T10
    ),
    "mlp": Model("MLP", mlp, 64, 0.05, range(340, 401, 20), range(430, 451, 10), 1024, _AND_T10),
    "ssl": Model("SSL head", ssl_head, 256, 0.05, range(40, 51, 5), range(60, 66, 5), 1024, _AT_T5),
    "resnet": Model(
        "Pretrained ResNet-18", resnet, 32, 0.01, range(56, 61, 2), range(68, 71, 2), 320, _DEFAULTS
    ),
}
