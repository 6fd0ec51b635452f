import itertools

import pytest
import torch
from scipy.stats import ks_2samp
from ssl_experiment import augment
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2 import functional as tv

from experiment_kit import imaging

ADJUSTMENTS = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue)


@pytest.fixture
def batch():
    torch.manual_seed(0)
    images = torch.rand(24, 3, 32, 32)
    images[0], images[1], images[2] = 0, 1, images[2, :1]  # black, white and grey have no hue
    return images


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, torch.stack(list(theirs)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("size", [13, 32, 48])
@pytest.mark.parametrize("mode", [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
def test_resized_crop_and_flip_equal_torchvision(batch, size, mode):
    boxes = imaging.crop_boxes(torch.rand(len(batch), 22), 32, (0.08, 1.0))
    flips = torch.rand(len(batch)) < 0.5
    crops = [
        tv.resized_crop(x, *box, [size, size], mode)
        for x, box in zip(batch, boxes.int().tolist(), strict=True)
    ]
    assert_same(
        imaging.resized_crop(batch, boxes, flips, size, bicubic=mode is InterpolationMode.BICUBIC),
        ((tv.hflip(x) if flip else x).clamp(0, 1) for x, flip in zip(crops, flips, strict=True)),
    )


def test_colour_jitter_equals_torchvision_in_all_24_orders(batch):
    orders = torch.tensor(list(itertools.permutations(range(4))))
    amounts = torch.tensor([1, 1, 1, 0]) + torch.tensor([0.8, 0.8, 0.8, 0.5]) * (2 * torch.rand(24, 4) - 1)
    expected = []
    for image, amount, order in zip(batch, amounts.tolist(), orders.tolist(), strict=True):
        for operation in order:
            image = ADJUSTMENTS[operation](image, amount[operation])
        expected.append(image)
    assert_same(imaging.colour_jitter(batch, amounts, orders), expected)


def test_blur_greyscale_and_solarisation_equal_torchvision(batch):
    sigmas = torch.linspace(0.1, 2, len(batch))
    blurred = (
        tv.gaussian_blur(x, [13, 13], [sigma]) for x, sigma in zip(batch, sigmas.tolist(), strict=True)
    )
    assert_same(imaging.gaussian_blur(batch, sigmas), blurred)
    assert_same(imaging.greyscale(batch), map(tv.rgb_to_grayscale, batch))
    levels = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
    assert_same(imaging.solarise(levels / 255), tv.solarize(levels, 128) / 255)


def test_plain_input_is_normalised_as_for_imagenet():
    pixels = torch.arange(96, dtype=torch.uint8).view(2, 3, 4, 4)
    expected = tv.normalize(pixels / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert_same(augment.Augment([]).plain(pixels), expected)


@pytest.mark.parametrize("area", [(0.08, 1.0), (0.97, 1.0)], ids=["usual", "often no attempt fits"])
def test_crops_are_distributed_as_torchvisions(area):
    torch.manual_seed(0)
    image = torch.empty(3, 32, 32)
    theirs = torch.tensor([RandomResizedCrop.get_params(image, area, (3 / 4, 4 / 3)) for _ in range(2000)])
    ours = imaging.crop_boxes(torch.rand(20_000, 22), 32, area)
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= 32).all()
    assert all(ks_2samp(a, b).pvalue > 0.01 for a, b in zip(ours.T, theirs.T, strict=True))


@pytest.mark.parametrize("solarise_first", [False, True])
def test_a_whole_view_equals_torchvisions_pipeline(batch, solarise_first):
    view = augment.View(
        32, jitter=(0.4, 0.3, 0.2, 0.1), blur=0.5, solarise=0.3, solarise_first=solarise_first
    )
    noise = torch.rand(len(batch), augment.NOISE_PER_VIEW)
    boxes = imaging.crop_boxes(noise[:, :22], 32, view.area).int().tolist()
    expected = []
    for x, box, u in zip(batch, boxes, noise[:, 22:].tolist(), strict=True):
        sigma, flip, jitter, grey, blur, solarise = u[8:]
        x = tv.resized_crop(x, *box, [32, 32]).clamp(0, 1)
        x = tv.hflip(x) if flip < 0.5 else x
        for i in sorted(range(4), key=u[4:8].__getitem__) if jitter < 0.8 else ():
            x = ADJUSTMENTS[i](x, (i < 3) + view.jitter[i] * (2 * u[i] - 1))
        x = tv.rgb_to_grayscale(x, 3) if grey < 0.2 else x
        x = tv.solarize(x, 128 / 255) if solarise < 0.3 and solarise_first else x
        x = tv.gaussian_blur(x, [13, 13], [0.1 + 1.9 * sigma]) if blur < 0.5 else x
        expected.append(tv.solarize(x, 128 / 255) if solarise < 0.3 and not solarise_first else x)
    assert_same(augment.make_view(batch, view, noise), expected)


@pytest.mark.parametrize(
    ("method", "size", "sizes", "blur", "solarise"),
    [
        ("supervised", 32, [32], [0], [0]),
        ("byol", 32, [32, 32], [1, 0.1], [0, 0.2]),
        ("barlow", 64, [64, 64], [1, 0.1], [0, 0.2]),
        ("simclr", 96, [96, 96], [0.5, 0.5], [0, 0]),
        ("vicreg", 32, [32, 32], [0.5, 0.5], [0.1, 0.1]),
        ("dino", 32, [32, 32], [0, 0], [0, 0.2]),
        ("dino", 64, [64] * 2 + [32] * 6, [0] * 8, [0, 0.2] + [0] * 6),
        ("dino", 96, [96] * 2 + [48] * 6, [1, 0.1] + [0.5] * 6, [0, 0.2] + [0] * 6),
        ("swav", 64, [64, 64], [0, 0], [0, 0]),
        ("swav", 96, [96] * 2 + [48] * 6, [0.5] * 8, [0] * 8),
    ],
)
def test_views_follow_the_paper(method, size, sizes, blur, solarise):
    views = augment.recipe(method, size)
    assert ([view.blur for view in views], [view.solarise for view in views]) == (blur, solarise)
    pixels = torch.zeros(2, 3, size, size, dtype=torch.uint8)
    outputs = augment.Augment(views)(pixels, torch.rand(2, len(views), augment.NOISE_PER_VIEW))
    assert [output.shape for output in outputs] == [(2, 3, side, side) for side in sizes]
