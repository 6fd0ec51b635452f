"""What a user does with whiten. pin.py does it with a release, and the tests with today's code."""

import argparse
import contextlib
import functools
import importlib
import inspect
import json
import lzma
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import whiten

CHECKOUT = Path(__file__).parents[2]
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/release.json"))
BACKBONE = "released_tiny_net"
LARGE = 1024  # elements, from which pin.py may have replaced a run's tensor by one that compresses
# For each experiment: the file of its trained network, and the module and function that load it.
NETWORKS = {
    "ssl": ("encoder.pt", "ssl_experiment.trained", "load_encoder"),
    "classification": ("model.pt", "classification_experiment.models", "load_model"),
    "few_shot": ("model.pt", "few_shot_experiment.models", "load_learner"),
}


def each_case(listing):
    """(folder, name, case) for each entry of files such as "models/expected.pt", in every release."""
    read = read_json if listing.endswith(".json") else load_tensors
    return [
        pytest.param(file.parent, name, case, id=f"{release.name}-{name}")
        for release in RELEASES
        for file in sorted(release.glob(listing))
        for name, case in read(file).items()
    ]


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def load_tensors(path):
    with torch.serialization.safe_globals([nn.UninitializedParameter]):  # a layer with no width yet has them
        return torch.load(path, weights_only=True)


def evaluate(model, x):
    with torch.no_grad():
        return model.eval()(x)


def evaluate_and_train(model, x):
    """Everything that can be seen of an evaluation, a training step and another evaluation."""
    seen = {"evaluation": evaluate(model, x)}
    x = x.clone().requires_grad_()
    y = model.train()(x)
    y.backward(torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape))
    parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
    seen |= {"training": y.detach(), "gradient of the input": x.grad}
    seen |= {f"gradient of {name}": parameter.grad for name, parameter in parameters.items()}
    seen |= {f"state {name}": tensor.clone() for name, tensor in model.state_dict().items()}
    return seen | {"evaluation after the step": evaluate(model, x)}


def transform_and_fit(whitener, x):
    """What can be seen of a fitted Whitener, before and after it is given `x` too."""
    y = whitener.transform(x)
    seen = {"y": y, "inverse": whitener.inverse_transform(y), "rank": torch.tensor(whitener.rank)}
    seen |= {name: getattr(whitener, name).clone() for name in ("mean", "eigenvalues", "count")}
    y = whitener.partial_fit(x).transform(x).flatten(1)
    # Products of rows, since a new solution may give a principal direction either sign.
    return seen | {"products after more data": y @ y.T, "count after more data": whitener.count.clone()}


def assert_same(actual, expected, tolerance=1e-5):
    """Each expected tensor, to `tolerance` of its norm, or of 1 where the norm is smaller."""
    for name, wanted in expected.items():
        found = actual[name]
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
        error = (found.double() - wanted.double()).norm() / wanted.double().norm().clamp(min=1)
        assert error <= tolerance, f"{name} is off by {error:.1e}"


def parameters_of(name):
    """Of a function, class or method such as "SWBN.forward"."""
    return inspect.signature(functools.reduce(getattr, name.split("."), whiten)).parameters


def run(command, *arguments, checkout=CHECKOUT):
    """`whiten` or a script of the checkout, as from a shell. It runs in this process to save the imports."""
    script = checkout / command
    path = sys.path if command == "whiten" else [str(script.parent), *sys.path]
    threads = torch.get_num_threads()
    with (
        mock.patch.multiple(sys, argv=[str(script), *map(str, arguments)], path=path),
        mock.patch.dict(os.environ),
    ):
        try:
            if command == "whiten":
                runpy.run_module("whiten", run_name="__main__")
            else:
                runpy.run_path(str(script), run_name="__main__")
        except SystemExit as end:
            assert not end.code, f"{command} ended with {end.code!r}"
        finally:
            torch.set_num_threads(threads)


def arguments_of(command, checkout=CHECKOUT):
    """A command's argparse actions by flag or position. It is stopped as it starts to parse."""

    class Parsing(BaseException):
        pass

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse,
        contextlib.suppress(Parsing),
    ):
        parse.side_effect = Parsing
        run(command, checkout=checkout)
    actions = parse.call_args.args[0]._actions
    positional = [action for action in actions if not action.option_strings]
    by_flag = {flag: action for action in actions for flag in action.option_strings}
    return by_flag | {f"position {index}": action for index, action in enumerate(positional)}


def released_tiny_net(num_classes=0, **_):
    """A network for the examples. timm's own smallest makes a checkpoint of over a megabyte."""
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.Tanh()),
        *(nn.Conv2d(8, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.Tanh()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *([nn.Linear(8, num_classes)] if num_classes else []),
    )


def register_tiny_net():
    import timm

    if not timm.is_model(BACKBONE):
        timm.models.register_model(released_tiny_net)


def write_images(root, experiment):
    """Three classes of stripes a split. A run knows its data by the files' sizes, which PPM fixes."""
    noise = np.random.RandomState(0)  # whose stream NumPy has frozen
    for split, count in (("train", 8), ("test", 4)):
        first = 3 if (experiment, split) == ("few_shot", "test") else 0
        for label in range(first, first + 3):
            folder = root / "stripes" / split / str(label)
            folder.mkdir(parents=True)
            for index in range(count):
                pixels = noise.randint(0, 100, (32, 32, 3)).astype(np.uint8)
                pixels[:: label + 2, :, label % 3] += 150
                (folder / f"{index}.ppm").write_bytes(b"P6 32 32 255\n" + pixels.tobytes())
    return root / "stripes"


def unpack(stored, out):
    """Copy a run's folder, in which large files are compressed."""
    out.mkdir(exist_ok=True)
    for file in stored.iterdir():
        content = lzma.decompress(file.read_bytes()) if file.suffix == ".xz" else file.read_bytes()
        (out / file.name.removesuffix(".xz")).write_bytes(content)
    return out


def train(experiment, images, out, flags, checkout=CHECKOUT):
    register_tiny_net()
    run(f"examples/{experiment}/train.py", "--data", images, "--out", out, *flags.split(), checkout=checkout)


def report(experiment, runs, out, *flags, checkout=CHECKOUT):
    run(f"examples/{experiment}/report.py", runs, "--out", out, *flags, checkout=checkout)
    return (out / "report.md").read_text(encoding="utf-8")


def outputs(experiment, folder, images, statistics, checkout=CHECKOUT):
    """What the trained network in a run's folder makes of the test images."""
    register_tiny_net()
    file, module, function = NETWORKS[experiment]
    with mock.patch.object(sys, "path", [str(checkout / "examples" / experiment), *sys.path]):
        loaded = getattr(importlib.import_module(module), function)(folder / file, statistics=statistics)
    paths = sorted(images.glob("test/*/*"))
    if experiment != "few_shot":
        return loaded.on_files(paths)
    backbone, head = loaded
    maps = backbone.on_files(paths)
    return head(maps.unflatten(0, (3, 4))[None], maps[None]).detach()
