"""A backbone with whitening as its last layer."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from experiment_kit import networks
from whiten._published import PublishedIterNorm

from .settings import Settings

SMALL_CONVNET_WIDTHS = (16, 32, 64, 128)


class Encoder(nn.Module):
    def __init__(self, settings: Settings, image_size: int) -> None:
        super().__init__()
        self.backbone = _backbone(settings.encoder, image_size)
        self.width = networks.output_shape(self.backbone, settings.encoder, image_size)[0]
        networks.replace_batch_norms(self.backbone, settings.encoder, settings)
        self.whitening = last_layer(settings, self.width)

    def forward(self, images: Tensor) -> Tensor:
        return self.whitening(self.backbone(images))


class CentreTapConv2d(nn.Conv2d):
    """A padded 3×3 convolution that skips the eight taps that a 1×1 map never reaches.

    At 32 px, ResNet's last stage has such maps, and those zeros are a third of a step's time on a CPU.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != (1, 1) or x.device.type != "cpu":
            return super().forward(x)
        # Indexed in channels-last order, so that the gradient arrives in the weight's own layout.
        centre = self.weight.permute(0, 2, 3, 1).flatten(1, 2)[:, 4].contiguous()
        return F.linear(x.flatten(1), centre, self.bias)[:, :, None, None]


def small_convnet() -> nn.Sequential:
    """For runs on one CPU core: each convolution halves the map."""
    blocks = [
        nn.Sequential(
            networks.convolution(channels, width, stride=2), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        )
        for channels, width in pairwise((3, *SMALL_CONVNET_WIDTHS))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _backbone(name: str, image_size: int) -> nn.Module:
    if name == "small-convnet":
        return small_convnet()
    backbone = networks.timm_model(name, 0, image_size, "encoder")
    for layer in backbone.modules():
        if type(layer) is nn.Conv2d:
            geometry = layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.padding_mode
            if geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros"):
                layer.__class__ = CentreTapConv2d
    return backbone


def last_layer(settings: Settings, width: int) -> nn.Module:
    if settings.whiten == "none":
        return nn.Identity()
    if settings.whiten == "iternorm-published":
        return PublishedIterNorm(width, T=settings.T, affine=False)
    layer, arguments = networks.whitening_layer(settings.whiten, settings)
    return layer(width, num_channels=settings.whiten_group_size, affine=False, **arguments)
