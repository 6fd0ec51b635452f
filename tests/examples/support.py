import json
import os
import runpy
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_pre_hook

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = EXAMPLES / "ssl"
CLASSES = ("blue", "green", "red")
SMALL = "--encoder small-convnet --batch-size 8 --probe-epochs 2 --workers 0 --accelerator cpu --no-progress"


def write_classes(folder, images, size=32):
    rng = np.random.default_rng(images)
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for index in range(images):
            pixels = rng.integers(0, 100, (size, size, 3), dtype=np.uint8)
            pixels[:: label + 2, :, 2 - label] += 150
            Image.fromarray(pixels).save(folder / name / f"{index}.png")


def call(script, *arguments, example="ssl"):
    """Run one of an example's scripts in this process, and return its exit code."""
    names = runpy.run_path(str(EXAMPLES / example / script))
    return names["exit_code"](lambda: names["main"]([str(argument) for argument in arguments]))


def train_arguments(data, out, flags):
    return ["--data", str(data), "--out", str(out), *SMALL.split(), *flags.split()]


def train(data, out, flags=""):
    return call("train.py", *train_arguments(data, out, flags))


def classify(data, out, flags=""):
    """The quickest of the three experiments."""
    return call("train.py", *classify_arguments(data, out, flags), example="classification")


def classify_arguments(data, out, flags):
    small = "--model cifar-resnet8 --batch-size 8 --image-size 16 --workers 0 --accelerator cpu --no-progress"
    return ["--data", str(data), "--out", str(out), *small.split(), *flags.split()]


def train_command(data, out, flags):
    return [sys.executable, str(EXAMPLE / "train.py"), *train_arguments(data, out, flags)]


def child_environment():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads()), "GLOO_SOCKET_IFNAME": loopback}


@contextmanager
def at_each_step(action):
    """Call `action(steps so far, optimiser)` as an optimiser is about to step."""
    steps = count()

    def hook(optimizer, *_):
        action(next(steps), optimizer)

    with register_optimizer_step_pre_hook(hook):
        yield


def record_in(out):
    return json.loads((out / "record.json").read_text())


def assert_same_model(first, second):
    models = [torch.load(out / "model.pt", weights_only=True) for out in (first, second)]
    for part in ("model", "recalibrated"):
        torch.testing.assert_close(models[0][part], models[1][part], rtol=0, atol=0)
    for part in ("losses", "curve", "final"):
        assert record_in(first)[part] == record_in(second)[part]


def weights_in(out):
    return torch.load(out / "encoder.pt", weights_only=True)["encoder"]


def error_line(capsys):
    lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("note:")]
    assert len(lines) == 1 and lines[0].startswith("error: "), lines
    return lines[0]
