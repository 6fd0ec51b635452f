import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from few_shot_experiment import models
from few_shot_experiment.settings import Settings
from few_shot_experiment.training import draw_episodes
from PIL import Image

import whiten

from .support import assert_same_model, at_each_step, call, error_line, record_in

SMALL = (
    "--ways 3 --shots 2 --queries 3 --test-queries 4 --test-episodes 40 --curve-episodes 40 "
    "--calibration-images 48 --workers 0 --accelerator cpu --no-progress"
)


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    """Classes differ in a faint tint, under strong grey noise that an untrained network attends to."""
    root, rng = tmp_path_factory.mktemp("data") / "tints", np.random.default_rng(0)
    for label in range(12):
        folder = root / ("test" if label % 3 == 0 else "train") / str(label)
        folder.mkdir(parents=True)
        tint = 25 * np.cos(2 * np.pi * (label / 12 + np.arange(3) / 3))
        for index in range(12):
            pixels = rng.uniform(25, 230, (4, 4, 1)).repeat(4, axis=0).repeat(4, axis=1) + tint
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    return root


def train(data, out, flags):
    return call("train.py", "--data", data, "--out", out, *SMALL.split(), *flags.split(), example="few_shot")


@pytest.mark.parametrize(
    "flags",
    [
        "--method protonet --norm swbn",
        "--method matching",
        pytest.param(
            "--method can --backbone conv4 --image-size 32 --episodes-per-step 1 --lr 0.02",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_method_learns_to_tell_unseen_classes_apart(tints, tmp_path, flags):
    assert train(tints, tmp_path, f"{flags} --steps 30") == 0
    record = record_in(tmp_path)
    untrained, trained = record["curve"][0]["running"], record["final"]["recalibrated"]
    errors_before, errors_after = 100 - untrained["top1"], 100 - trained["top1"] + trained["top1_margin"]
    assert errors_after < errors_before / 3


def test_a_stopped_run_ends_as_an_unbroken_one_and_is_reported(tints, tmp_path):
    flags = (
        "--method can --backbone conv4 --norm iternorm --train-ways 4 --epoch-size 8 --steps 3 --eval-every 0"
    )
    assert train(tints, tmp_path / "unbroken", flags) == 0
    for streaming in ("", "--max-resident 0", ""):
        assert train(tints, tmp_path / "broken", f"{flags} --time-limit 1e-9 {streaming}") == 0
    assert_same_model(tmp_path / "broken", tmp_path / "unbroken")

    assert call("report.py", tmp_path / "broken", "--out", tmp_path, example="few_shot") == 0
    text, result = (
        (tmp_path / "report.md").read_text("utf-8"),
        record_in(tmp_path / "broken")["final"]["running"],
    )
    assert f"| CAN, conv4 | IterNorm | 1 | {result['top1']:.2f} ± {result['top1_margin']:.2f} |" in text
    assert re.search("3-way.*2-shot.* 40 ", text) and re.search(r"Chance\D+33\.3", text)

    backbone, head = models.load_learner(tmp_path / "broken/model.pt")
    paths = [path for folder in sorted((tints / "test").iterdir()) for path in sorted(folder.iterdir())]
    episodes = draw_episodes(torch.arange(48) // 12, 40, 3, 6, torch.Generator().manual_seed(0))
    support, queries, answers = models.split_episodes(backbone.on_files(paths)[episodes], shots=2)
    accuracies = 100 * (head(support, queries).argmax(dim=2) == answers).double().mean(dim=1)
    assert accuracies.mean().item() == pytest.approx(result["top1"], abs=1e-3)
    # Student's t for 39 degrees of freedom is 2.0227.
    assert 2.0227 * accuracies.std().item() / 40**0.5 == pytest.approx(result["top1_margin"], abs=1e-3)


def test_episodes_have_distinct_classes_and_images_and_reach_them_all():
    labels = torch.tensor([70, 64, 66, 90] * 5 + [64] * 3)
    episodes = draw_episodes(labels, 100, 3, 4, torch.Generator().manual_seed(0))
    assert (labels[episodes] == labels[episodes[:, :, :1]]).all()
    assert all(len(e.unique()) == 12 and len(labels[e].unique()) == 3 for e in episodes)
    assert len(episodes.unique()) == len(labels)


@pytest.fixture
def episode():
    """Support (e, w, s, c, n) and queries (e, q, c, n)."""
    return torch.randn(2, 3, 2, 8, 4, dtype=torch.float64), torch.randn(2, 5, 8, 4, dtype=torch.float64)


def test_prototypical_and_matching_scores_follow_their_definitions(episode):
    support, query = episode[0][1].flatten(2), episode[1][1, 4].flatten()
    distances = (support.mean(dim=1) - query).norm(dim=1)
    torch.testing.assert_close(models.Prototypical()(*episode)[1, 4], -(distances**2))
    attention = F.cosine_similarity(support.flatten(0, 1), query[None]).softmax(dim=0)
    torch.testing.assert_close(models.Matching()(*episode)[1, 4].exp(), attention.view(3, 2).sum(dim=1))


def test_cross_attention_follows_its_definition_pair_by_pair(episode):
    head = models.CrossAttention(8, 4, classes=6).double().eval()
    answers, classes = torch.randint(3, (2, 5)), torch.randint(6, (2, 5))

    def attended(own, other):
        cosines = F.cosine_similarity(own[:, :, None], other[:, None, :], dim=0)
        weights = head.kernel(cosines.mean(dim=0, keepdim=True))[0]
        return own * ((cosines @ weights / 4 / 0.025).softmax(dim=0) + 1)

    scores, losses = torch.zeros(2, 5, 3, dtype=torch.float64), []
    for e, q in np.ndindex(2, 5):
        query, by_position, maps = episode[1][e, q], [], []
        for way, prototype in enumerate(episode[0][e].mean(dim=1)):
            pooled = attended(prototype, query).mean(dim=1)
            maps.append(attended(query, prototype))
            scores[e, q, way] = 7 * F.cosine_similarity(pooled, maps[-1].mean(dim=1), dim=0)
            by_position.append(7 * F.cosine_similarity(pooled[:, None], maps[-1], dim=0))
        within = F.cross_entropy(torch.stack(by_position, dim=1), answers[e, q].expand(4))
        overall = F.cross_entropy(head.classifier(maps[answers[e, q]]).T, classes[e, q].expand(4))
        losses.append(within / 2 + overall)
    torch.testing.assert_close(head(*episode), scores)
    torch.testing.assert_close(head.loss(*episode, answers, classes), torch.stack(losses).mean())


def test_cans_backbone_has_36_positions_and_dense_scales():
    with torch.device("meta"):
        learner = models.Learner(Settings(method="can", norm="swbn"), 64, 84)
    assert learner.head.classifier.in_channels == 512 and learner.head.kernel[0].in_features == 36
    scales = [layer.weight for layer in learner.modules() if isinstance(layer, whiten.SWBN)]
    assert len(scales) == 17 and all(scale.dim() == 3 for scale in scales)


@pytest.mark.parametrize(
    ("method", "steps", "rates"),
    [
        ("protonet", 30_000, [1e-3 / 2**halvings for halvings in range(10)]),
        ("can", 27_000, [0.1] * 6 + [0.006, 0.0012, 0.00024]),
    ],
)
def test_the_defaults_are_the_papers_schedules(tints, tmp_path, method, steps, rates):
    flags, seen = f"--method {method} --backbone conv4 --eval-every 0 --calibration-images 0", []
    assert train(tints, tmp_path / "full", f"{flags} --time-limit 1e-9") == 0
    assert record_in(tmp_path / "full")["total_steps"] == steps
    with at_each_step(lambda step, optimizer: seen.append(optimizer.param_groups[0]["lr"])):
        assert train(tints, tmp_path / "short", f"{flags} --steps {len(rates)} --episodes-per-step 1") == 0
    assert seen == pytest.approx(rates)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ways 5", "test.* 4 class.*--ways 5"),
        ("--train-ways 9", "train.* 8 class.*--train-ways 9"),
        ("--test-queries 30", r"32 images.*test.*0 \(12\), 3 \(12\)"),
        ("--images-per-class 4", "--shots.*--queries"),
        ("--devices 2", "--episodes-per-step"),
    ],
)
def test_episodes_that_cannot_be_drawn_are_named_in_one_line(tints, tmp_path, capsys, flags, message):
    assert train(tints, tmp_path, flags) == 1
    assert re.search(message, error_line(capsys))
