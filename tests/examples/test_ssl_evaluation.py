from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lightly.utils.benchmarking import knn_predict
from lightning.fabric import Fabric
from ssl_experiment import probes
from ssl_experiment.augment import Augment
from ssl_experiment.encoder import Encoder
from ssl_experiment.evaluation import Evaluator
from ssl_experiment.settings import Settings

from experiment_kit.data import Data, ResidentImages
from experiment_kit.networks import accuracy
from whiten import metrics

CPU = torch.device("cpu")


def clusters(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 7
    return F.one_hot(labels, 12) + torch.randn(count, 12, generator=generator), labels


@pytest.mark.parametrize(("known", "queries"), [(500, 60), (2**17, 260)], ids=["at once", "in two parts"])
def test_knn_ranks_classes_as_lightly_does(known, queries):
    (train, labels), (test, _) = clusters(known, 0), clusters(queries, 1)
    expected = knn_predict(F.normalize(test), F.normalize(train).T, labels, 7, knn_k=200, knn_t=0.1)
    assert torch.equal(probes.knn_scores(train, labels, test, 7).argsort(descending=True), expected)


def test_each_linear_probe_is_adam_on_the_cross_entropy():
    features, labels = clusters(600, 0)
    stacks = torch.stack([features, 3 * features.flip(1)])
    ours = probes.LinearProbes(2, 12, 7, CPU)
    ours.fit(stacks, labels, 3, torch.Generator().manual_seed(0))
    for x, scores in zip(stacks, ours.scores(stacks), strict=True):
        plain = torch.nn.Linear(12, 7)
        torch.nn.init.zeros_(plain.weight), torch.nn.init.zeros_(plain.bias)
        optimizer, generator = torch.optim.Adam(plain.parameters(), 1e-3), torch.Generator().manual_seed(0)
        for _ in range(3):
            for batch in torch.randperm(600, generator=generator).split(256):
                optimizer.zero_grad()
                F.cross_entropy(plain(x[batch]), labels[batch]).backward()
                optimizer.step()
        torch.testing.assert_close(scores, plain(x))


def test_top_one_and_top_five():
    scores, labels = torch.arange(8.0).expand(4, 8), torch.tensor([7, 3, 2, 0])
    assert (accuracy(scores, labels, 1), accuracy(scores, labels, 5)) == (25, 50)
    assert accuracy(torch.zeros(4, 4), torch.arange(4), 1) == 25


@pytest.fixture
def sorted_by_class():
    """Two classes that differ only in their mean, each filling whole batches."""
    labels = torch.arange(256) // 128
    noise = torch.randint(40, (256, 3, 16, 16), generator=torch.Generator().manual_seed(0))
    images = ResidentImages((noise + 200 * labels.view(-1, 1, 1, 1)).byte(), labels.tolist())
    settings = Settings(encoder="small-convnet", whiten="iternorm", T=2, batch_size=30, probe_epochs=5)
    torch.manual_seed(0)
    encoder, augment = Encoder(settings, 16), Augment([])
    evaluator = Evaluator(Fabric(accelerator="cpu"), encoder, augment, Data(images, 256, images, 2), settings)
    return SimpleNamespace(evaluator=evaluator, encoder=encoder, inputs=augment.plain(images.pixels))


def test_images_are_shuffled_before_whitening_by_batch(sorted_by_class):
    results = sorted_by_class.evaluator.final()
    assert results["batch"]["knn_top1"] == results["batch"]["linear_top1"] == 100
    assert results["batch"]["std"] != pytest.approx(results["running"]["std"], rel=0.1)


def test_evaluation_describes_the_encoder_and_leaves_it_as_it_was(sorted_by_class):
    encoder = sorted_by_class.encoder
    encoder(sorted_by_class.inputs)
    before = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    results = sorted_by_class.evaluator.for_curve()["running"]
    assert encoder.training and encoder.whitening.track_running_stats
    torch.testing.assert_close(dict(encoder.state_dict()), before, rtol=0, atol=0)
    features = encoder.eval()(sorted_by_class.inputs)
    for name in ("anisotropy", "rank", "effective_rank"):
        assert results[name] == pytest.approx(getattr(metrics, name)(features), rel=1e-4)


def test_the_control_whitens_by_the_training_features_alone():
    pixels, labels = torch.randint(256, (4000, 3, 2, 2), dtype=torch.uint8), [0, 1] * 2000
    settings = Settings(encoder="small-convnet", probe_epochs=1)
    encoder = Encoder(settings, 16)
    encoder.backbone, encoder.width = torch.nn.Flatten(), 12
    train, test = ResidentImages(pixels, labels), ResidentImages(pixels // 2 + 64, labels)  # half the spread
    data = Data(train, 4000, test, 2)
    results = Evaluator(Fabric(accelerator="cpu"), encoder, Augment([]), data, settings).final()
    assert results["whitener"]["std"] == pytest.approx(0.5, rel=0.01)
    assert results["whitener"]["correlation"] < 1e-3 < results["running"]["correlation"]
