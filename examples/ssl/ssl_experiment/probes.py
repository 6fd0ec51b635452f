"""Linear and k-NN classifiers on frozen features."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .settings import NEIGHBOURS

KNN_TEMPERATURE = 0.1
PROBE_RATE, PROBE_BATCH = 1e-3, 256
_SIMILARITIES_AT_ONCE = 2**25


def knn_scores(train: Tensor, labels: Tensor, test: Tensor, classes: int) -> Tensor:
    """Votes (test, classes) of each test feature's nearest training features by cosine."""
    train, test = F.normalize(train, dim=1), F.normalize(test, dim=1)
    scores = []
    for queries in test.split(max(1, _SIMILARITIES_AT_ONCE // len(train))):
        similarity, neighbours = (queries @ train.T).topk(min(NEIGHBOURS, len(train)), dim=1)
        votes = (similarity / KNN_TEMPERATURE).exp()
        scores.append(votes.new_zeros(len(queries), classes).scatter_add_(1, labels[neighbours], votes))
    return torch.cat(scores)


class LinearProbes:
    """Independent linear classifiers, one per stack of features, that share their kernel launches."""

    def __init__(self, stacks: int, width: int, classes: int, device: torch.device) -> None:
        self.weight = torch.zeros(stacks, width, classes, device=device, requires_grad=True)
        self.bias = torch.zeros(stacks, 1, classes, device=device, requires_grad=True)
        self.optimizer = torch.optim.Adam([self.weight, self.bias], lr=PROBE_RATE, fused=True)

    def scores(self, features: Tensor) -> Tensor:
        """(stacks, n, width) to (stacks, n, classes)."""
        return torch.baddbmm(self.bias, features, self.weight)

    @torch.no_grad()
    def fit(self, features: Tensor, labels: Tensor, epochs: int, generator: torch.Generator) -> None:
        # The gradient of the cross-entropy is written out: autograd would dominate steps this small.
        classes = torch.arange(self.weight.shape[2], device=labels.device)
        for _ in range(epochs):
            order = torch.randperm(len(labels), generator=generator).to(labels.device)
            for batch in order.split(PROBE_BATCH):
                x = features.index_select(1, batch)
                error = (self.scores(x).softmax(dim=2) - (labels[batch, None] == classes).float()) / len(
                    batch
                )
                self.weight.grad, self.bias.grad = x.mT @ error, error.sum(dim=1, keepdim=True)
                self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"weight": self.weight.data, "bias": self.bias.data, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weight.data.copy_(state["weight"])
        self.bias.data.copy_(state["bias"])
        self.optimizer.load_state_dict(state["optimizer"])
