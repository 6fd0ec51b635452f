"""`convert` and `fold` on timm's pretrained ResNet-18, and crops of a photograph that matplotlib ships."""

import copy

import oracle
import pytest
import torch
import torch.nn.functional as F

import whiten

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.slow

MODEL = "resnet18.a1_in1k"
STEPS, BATCH, SIZE = 2, 4, 96


@pytest.fixture(scope="module")
def pretrained():
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return timm.create_model(MODEL, pretrained=True).eval()
    except LocalEntryNotFoundError:
        pytest.skip(f"offline: {MODEL} is not cached and Hugging Face cannot be reached")


@pytest.fixture(scope="module")
def batches():
    """(STEPS + 1, BATCH, 3, SIZE, SIZE): one batch for each training step, and one that is held out."""
    from matplotlib.cbook import get_sample_data
    from torchvision import datasets, transforms

    torch.manual_seed(0)
    count = (STEPS + 1) * BATCH
    photos = [datasets.folder.pil_loader(get_sample_data("grace_hopper.jpg", asfileobj=False))] * count
    normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    prepare = transforms.Compose([transforms.RandomResizedCrop(SIZE), transforms.ToTensor(), normalise])
    return torch.stack([prepare(photo) for photo in photos]).unflatten(0, (-1, BATCH))


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize("layer", [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm, whiten.CholeskyNorm])
@torch.no_grad()
def test_convert_keeps_the_logits_in_evaluation_and_on_the_first_training_batch(pretrained, batches, layer):
    model, images = whiten.convert(copy.deepcopy(pretrained), layer), batches.flatten(0, 1)
    assert count(model, layer) == count(pretrained, torch.nn.BatchNorm2d) == 20
    assert (model(batches[-1]) - pretrained(batches[-1])).abs().max() <= 1e-4
    assert oracle.error(model.train()(images), copy.deepcopy(pretrained).train()(images)) < 1e-2


@pytest.mark.parametrize(("layer", "kwargs"), [(whiten.SWBN, {"alpha": 1e-3}), (whiten.IterNorm, {})])
def test_fold_keeps_the_logits_after_training(pretrained, batches, layer, kwargs):
    model = whiten.convert(copy.deepcopy(pretrained), layer, **kwargs).train()
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for images in batches[:STEPS]:
        optimiser.zero_grad()
        F.cross_entropy(model(images), torch.arange(BATCH)).backward()
        optimiser.step()

    with torch.no_grad():
        folded, logits = whiten.fold(model), model.eval()(batches[-1])
        assert (logits - pretrained(batches[-1])).abs().max() > 0.1
        assert oracle.error(folded(batches[-1]), logits) <= 1e-4
    assert not list(folded.buffers())  # every layer was merged
