"""torchvision's residual blocks with an activation module for each place, so that some can be fused.

The originals call one `relu` everywhere. Stored models name these classes by this path.
"""

import copy

from torch import Tensor, nn
from torchvision.models import resnet


class BasicBlock(resnet.BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        out = self.act1(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class Bottleneck(resnet.Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        out = self.act1(self.bn1(self.conv1(x)))
        out = self.act2(self.bn2(self.conv2(out)))
        out = self.bn3(self.conv3(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


_SEPARATED: dict[type, tuple[type[nn.Module], list[str]]] = {
    resnet.BasicBlock: (BasicBlock, ["act1"]),
    resnet.Bottleneck: (Bottleneck, ["act1", "act2"]),
}


def separate_activations(block: nn.Module) -> None:
    """In place, so that the block keeps its hooks and every reference to it."""
    if type(block) in _SEPARATED:
        block.__class__, names = _SEPARATED[type(block)]
        for name in names:
            block.add_module(name, copy.deepcopy(block.get_submodule("relu")))
