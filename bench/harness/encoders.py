"""The encoders of the training step: a ResNet-18 that needs only torch, or any model of timm's."""

import torch
from torch import Tensor, nn


def create(name: str, image_size: int) -> nn.Module:
    """An untrained encoder from images to pooled features."""
    if name == "resnet18":
        return resnet18()
    try:
        import timm
    except ImportError:
        raise ValueError(f"--model {name} needs timm: pip install timm") from None
    if not timm.is_model(name):
        raise ValueError(f"--model: timm has no model {name!r}")
    try:
        return timm.create_model(name, num_classes=0, img_size=image_size)
    except TypeError:  # Only models that are built for one size, such as transformers, accept it.
        return timm.create_model(name, num_classes=0)


def encode(encoder: nn.Module, images: Tensor) -> Tensor:
    try:
        with torch.no_grad():
            return encoder(images)
    except (AssertionError, RuntimeError) as error:
        size = images.shape[-1]
        raise ValueError(f"--model failed on {size} px images (see --image-size): {error}") from None


def resnet18() -> nn.Module:
    """The architecture and initialisation of timm's `resnet18`, without its classifier."""
    layers = [*_normalised_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for before, width in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [_Block(before, width), _Block(width, width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class _Block(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        stride = width // before
        last_conv, last_norm = _normalised_conv(width, width, 3, 1)
        nn.init.zeros_(last_norm.weight)
        self.residual = nn.Sequential(
            *_normalised_conv(before, width, 3, stride), nn.ReLU(inplace=True), last_conv, last_norm
        )
        self.shortcut = nn.Sequential(*(_normalised_conv(before, width, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x).add_(self.shortcut(x)).relu_()


def _normalised_conv(before: int, width: int, size: int, stride: int) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    conv = nn.Conv2d(before, width, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv, nn.BatchNorm2d(width)
