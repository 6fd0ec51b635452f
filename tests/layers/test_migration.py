"""Each step that docs/converting.md gives, from a layer with the published shapes and arithmetic."""

import re
from pathlib import Path

import pytest
import torch
from cases import assert_same, features, noise
from torch import nn

import whiten


class Published(nn.Module):
    def __init__(self, channels, size, dim):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, channels, *[1] * (dim - 2)))
        self.bias = nn.Parameter(torch.zeros_like(self.weight))
        self.register_buffer("running_mean", torch.zeros(channels // size, size, 1))
        self.register_buffer("running_wm", torch.eye(size).repeat(channels // size, 1, 1))

    def forward(self, x):
        columns = x.transpose(0, 1).reshape(*self.running_wm.shape[:2], -1)  # (G, c, m)
        mean, matrix = self.running_mean, self.running_wm
        if self.training:
            mean, P = columns.mean(2, keepdim=True), torch.eye(columns.shape[1])
            sigma = (columns - mean) @ (columns - mean).mT / columns.shape[2] + 1e-5 * P
            trace = sigma.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
            for _ in range(5):
                P = 1.5 * P - 0.5 * P @ P @ P @ sigma / trace
            matrix = P / trace.sqrt()
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_wm.lerp_(matrix.detach(), 0.1)
        white = (matrix @ (columns - mean)).view(x.transpose(0, 1).shape).transpose(0, 1)
        return white * self.weight + self.bias


def from_the_guide(name):
    guide = (Path(__file__).parents[2] / "docs" / "converting.md").read_text()
    namespace = {"torch": torch}
    exec(re.search(rf"^def {name}\(.*\n(?: .*\n)+", guide, re.MULTILINE)[0], namespace)
    return namespace[name]


def train(model, optimiser, batches):
    for x in batches:
        optimiser.zero_grad()
        model(x).backward(noise(x))
        optimiser.step()


@pytest.mark.parametrize("shape", [(40, 8), (5, 8, 3, 3)])
@pytest.mark.parametrize(
    "make_optimiser",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
        lambda parameters: torch.optim.AdamW(parameters, 0.01),
        lambda parameters: torch.optim.Adam(parameters, 0.01, amsgrad=True, foreach=True),
    ],
    ids=["SGD", "AdamW", "Adam"],
)
def test_a_run_resumes_as_if_it_had_not_moved(tmp_path, shape, make_optimiser):
    batches = [features(shape, rank=8, seed=seed) for seed in range(4)]
    old, new = Published(8, 4, len(shape)), whiten.IterNorm(8, 2, dim=len(shape), momentum=0.1)
    old_optimiser, optimiser = (make_optimiser(model.parameters()) for model in (old, new))
    train(old, old_optimiser, batches[:2])
    torch.save({"model": old.state_dict(), "optimiser": old_optimiser.state_dict()}, tmp_path / "run.pt")

    checkpoint = torch.load(tmp_path / "run.pt", weights_only=True)
    new.load_state_dict(checkpoint["model"], strict=True)
    optimiser.load_state_dict(checkpoint["optimiser"])
    from_the_guide("reshape_state")(optimiser)
    torch.testing.assert_close(new.eval()(batches[0]), old.eval()(batches[0]))
    train(new.train(), optimiser, batches[2:])
    train(old.train(), old_optimiser, batches[2:])
    assert_same(dict(new.named_parameters()), dict(old.named_parameters()), 1e-5)
    torch.testing.assert_close(new.running_mean, old.running_mean)


@pytest.mark.parametrize(
    ("channels", "groups", "size"), [(96, 64, 2), (32, 64, 1), (100, 8, 1), (80, 3, 1), (72, 5, 3)]
)
@pytest.mark.filterwarnings("error")
def test_uneven_groups_name_the_published_size(channels, groups, size):
    with pytest.raises(ValueError, match=rf"num_groups={groups}\b.*num_channels={size}\b"):
        whiten.IterNorm(channels, num_groups=groups)
    assert whiten.IterNorm(channels, num_channels=size).num_channels == size


@pytest.mark.parametrize("width", [512, None])
@pytest.mark.parametrize("strict", [True, False])
def test_a_checkpoint_with_other_groups_names_them_and_changes_nothing(width, strict):
    state = nn.Sequential(Published(512, 8, 2)).state_dict()
    state["0.bias"].fill_(1)
    model = nn.Sequential(whiten.IterNorm(width))
    with pytest.raises(RuntimeError, match=r"0\.running_wm.*num_groups=64"):
        model.load_state_dict(state, strict=strict)
    assert model[0].num_features == width and (width is None or not model[0].bias.any())
