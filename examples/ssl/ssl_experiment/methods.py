"""The seven ways to pretrain, with the head sizes of the paper's Table I."""

import copy
import math
import warnings
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from lightly import loss as losses
from lightly.models.modules import heads
from torch import Tensor, nn

from . import capturable
from .augment import GLOBAL_VIEWS
from .branches import run_on_streams
from .encoder import Encoder

Outputs = list[Tensor]


@dataclass(frozen=True)
class Context:
    classes: int
    distributed: bool = False
    captured: bool = False


class Method(nn.Module):
    """`forward` runs the networks, under autocast if asked; `loss` runs after it, in float32.

    Each view passes through the encoder on its own, and so is whitened on its own.
    """

    head: nn.Module
    criterion: nn.Module

    def __init__(self, encoder: Encoder, context: Context) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, views: list[Tensor]) -> Outputs:
        return run_on_streams([partial(self.student, view) for view in views])

    def student(self, view: Tensor) -> Tensor:
        return self.head(self.encoder(view))

    def loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.criterion(*outputs)

    def start_epoch(self, epoch: int, epochs: int) -> None:
        pass

    def before_step(self) -> None:
        pass

    def frozen(self) -> list[nn.Parameter]:
        """Parameters that the optimiser must leave alone in this epoch."""
        return []


class Supervised(Method):
    def __init__(self, encoder: Encoder, context: Context) -> None:
        super().__init__(encoder, context)
        self.head = nn.Linear(encoder.width, context.classes)

    def loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs[0], labels)


class SimCLR(Method):
    def __init__(self, encoder: Encoder, context: Context) -> None:
        super().__init__(encoder, context)
        self.head = heads.SimCLRProjectionHead(encoder.width, 2048, 128)
        loss = capturable.CapturableNTXentLoss if context.captured else losses.NTXentLoss
        self.criterion = loss(temperature=0.5, gather_distributed=context.distributed)


class VICReg(Method):
    def __init__(self, encoder: Encoder, context: Context) -> None:
        super().__init__(encoder, context)
        self.head = heads.VICRegProjectionHead(encoder.width, 2048, 2048, num_layers=2)
        loss = capturable.CapturableVICRegLoss if context.captured else losses.VICRegLoss
        self.criterion = loss(25.0, 25.0, 1.0, gather_distributed=context.distributed)


class BarlowTwins(Method):
    def __init__(self, encoder: Encoder, context: Context) -> None:
        super().__init__(encoder, context)
        # lightly's own Barlow Twins head always has three layers, and the paper's has two.
        self.head = heads.VICRegProjectionHead(encoder.width, 2048, 2048, num_layers=2)
        self.criterion = losses.BarlowTwinsLoss(0.005, gather_distributed=context.distributed)


class SwAV(Method):
    def __init__(self, encoder: Encoder, context: Context) -> None:
        super().__init__(encoder, context)
        self.head = heads.SwaVProjectionHead(encoder.width, 512, 128)
        self.prototypes = heads.SwaVPrototypes(128, 512)
        self.criterion = losses.SwaVLoss(0.1, 3, 0.05, sinkhorn_gather_distributed=context.distributed)

    def before_step(self) -> None:
        self.prototypes.normalize()

    def student(self, view: Tensor) -> Tensor:
        return self.prototypes(F.normalize(super().student(view), dim=1))

    def loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.criterion(outputs[:GLOBAL_VIEWS], outputs[GLOBAL_VIEWS:]).squeeze()


class Distillation(Method):
    """A student, and a teacher that averages its parameters but keeps its own batch statistics.

    The outputs are the teacher's for the global views, then the student's for all views.
    """

    teacher_momentum: Tensor

    def add_teacher(self, head: nn.Module) -> None:
        head.load_state_dict(self.head.state_dict())
        self.teacher = nn.Sequential(copy.deepcopy(self.encoder), head).requires_grad_(False)
        # A tensor, so that a captured step sees it change.
        self.register_buffer("teacher_momentum", torch.zeros(()), persistent=False)

    def start_epoch(self, epoch: int, epochs: int) -> None:
        self.teacher_momentum.fill_(1 - (1 - 0.996) * (1 + math.cos(math.pi * epoch / epochs)) / 2)

    @torch.no_grad()
    def before_step(self) -> None:
        student: list[Tensor] = [*self.encoder.parameters(), *self.head.parameters()]
        teacher: list[Tensor] = list(self.teacher.parameters())
        change = torch._foreach_sub(student, teacher)
        torch._foreach_mul_(change, 1 - self.teacher_momentum)
        torch._foreach_add_(teacher, change)

    def forward(self, views: list[Tensor]) -> Outputs:
        targets = [partial(self.target, view) for view in views[:GLOBAL_VIEWS]]
        return run_on_streams([*targets, *[partial(self.student, view) for view in views]])

    def target(self, view: Tensor) -> Tensor:
        with torch.no_grad():
            return self.teacher(view)


class BYOL(Distillation):
    def __init__(self, encoder: Encoder, context: Context) -> None:
        super().__init__(encoder, context)
        self.head = heads.BYOLProjectionHead(encoder.width, 1024, 256)
        self.predictor = heads.BYOLPredictionHead(256, 1024, 256)
        self.criterion = losses.NegativeCosineSimilarity()
        self.add_teacher(copy.deepcopy(self.head))

    def student(self, view: Tensor) -> Tensor:
        return self.predictor(super().student(view))

    def loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        target0, target1, prediction0, prediction1 = outputs
        return (self.criterion(prediction0, target1) + self.criterion(prediction1, target0)) / 2


class DINO(Distillation):
    head: heads.DINOProjectionHead

    def __init__(self, encoder: Encoder, context: Context) -> None:
        super().__init__(encoder, context)
        with warnings.catch_warnings():
            # lightly uses the deprecated weight_norm, which also rules out deepcopy.
            warnings.filterwarnings("ignore", ".*weight_norm", FutureWarning)
            self.head, twin = (heads.DINOProjectionHead(encoder.width, 512, 64, 2048) for _ in range(2))
        loss = capturable.CapturableDINOLoss if context.captured else losses.DINOLoss
        self.criterion = loss(2048, teacher_temp=0.04, student_temp=0.1, center_momentum=0.9)
        self.add_teacher(twin)
        self.epoch = 0

    def start_epoch(self, epoch: int, epochs: int) -> None:
        super().start_epoch(epoch, epochs)
        self.epoch = epoch

    def frozen(self) -> list[nn.Parameter]:
        return list(self.head.last_layer.parameters()) if self.epoch == 0 else []

    def loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.criterion(outputs[:GLOBAL_VIEWS], outputs[GLOBAL_VIEWS:])


BY_NAME: dict[str, type[Method]] = {
    "supervised": Supervised,
    "byol": BYOL,
    "vicreg": VICReg,
    "simclr": SimCLR,
    "barlow": BarlowTwins,
    "dino": DINO,
    "swav": SwAV,
}
