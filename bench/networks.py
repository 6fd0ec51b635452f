"""A training step of a network with every BatchNorm converted, beside that of its BatchNorm twin.

Prints each step's time over the twin's with a 95% interval, and its peak memory. The models take turns, and
each goes on until the interval decides its target or the time is up.
"""

import argparse
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from harness import cli, encoders, internals, profiling, targets, timing, training
from harness.rows import Row
from torch import Tensor, nn
from torch.nn import functional as F

import whiten

LAYERS = {"swbn": whiten.SWBN, "iternorm": whiten.IterNorm}
INPUTS = {"resnet18": (128, 32), "resnet50": (16, 64)}  # batch size and pixels
OTHER_INPUT, QUICK_INPUT = (16, 64), (4, 32)
CLASSES, BATCHES, PROFILED_STEPS = 10, 4, 3
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

Variant = tuple[str, str]  # the norm, and the channels in a group
TWIN = ("BatchNorm", "")


class Setting(NamedTuple):
    model: str
    batch_size: int
    image_size: int
    layout: str
    autocast: bool

    @property
    def title(self) -> str:
        options = ", contiguous" * (self.layout == "contiguous") + ", autocast" * self.autocast
        return training.title(self.model, self.batch_size, self.image_size) + options


def settings(args: argparse.Namespace) -> Iterator[Setting]:
    for model in dict.fromkeys(args.model or (["resnet18"] if args.quick else INPUTS)):
        count, size = QUICK_INPUT if args.quick else INPUTS.get(model, OTHER_INPUT)
        yield Setting(model, args.batch_size or count, args.image_size or size, args.layout, args.autocast)


def classifier(setting: Setting) -> nn.Module:
    encoder = encoders.create(setting.model, size := setting.image_size)
    if not any(isinstance(module, BATCH_NORMS) for module in encoder.modules()):
        raise ValueError(f"--model {setting.model} has no BatchNorm layer to convert")
    width = encoders.encode(encoder, torch.randn(2, 3, size, size)).shape[1]
    return nn.Sequential(encoder, nn.Linear(width, CLASSES))


def twins(model: nn.Module, layers: Sequence[str], group_sizes: Sequence[int]) -> dict[Variant, nn.Module]:
    """The model itself, and converted copies that start from its weights."""
    models = {TWIN: model}
    for size in group_sizes:
        for layer in map(LAYERS.__getitem__, layers):
            models[layer.__name__, str(size)] = whiten.convert(copy.deepcopy(model), layer, num_channels=size)
    return models


def training_steps(
    models: dict[Variant, nn.Module], setting: Setting, device: torch.device
) -> dict[Variant, training.Step]:
    count, size = setting.batch_size, setting.image_size
    layout = torch.channels_last if setting.layout == "channels-last" else torch.contiguous_format
    images = torch.randn(BATCHES * count, 3, size, size, device=device).contiguous(memory_format=layout)
    batches, labels = images.unflatten(0, (BATCHES, count)), torch.randint(CLASSES, (count,), device=device)

    def objective(model: nn.Module, batch: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=setting.autocast):
            return F.cross_entropy(model(batch), labels)

    steps = {}
    for variant, model in models.items():
        model.to(device, memory_format=layout)  # type: ignore[call-overload]
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)
        steps[variant] = training.Step(model, optimiser, batches, objective)
    return steps


def undecided(title: str, device_type: str, samples: dict[Variant, list[float]]) -> list[Variant]:
    """The models that need more rounds, and their twin if there are any."""
    going_on = []
    for variant, times in samples.items():
        ratio = timing.ratio(times, samples[TWIN], timing.CONFIDENCE_OF_A_LOOK)
        if variant != TWIN and not targets.is_decided(device_type, ("networks", title, *variant), ratio):
            going_on.append(variant)
    return [TWIN, *going_on] if going_on else []


def measure(
    title: str,
    steps: dict[Variant, training.Step],
    device: torch.device,
    seconds: float,
    show: Callable[[str], None],
) -> Iterator[Row]:
    samples, figures = training.compare(steps, device, seconds, show, partial(undecided, title, device.type))
    for (norm, size), own in figures.items():
        if (norm, size) != TWIN:
            own["/ BatchNorm"] = timing.ratio(samples[norm, size], samples[TWIN])
        yield Row("networks", {"Network": title, "Norm": norm, "Groups of": size}, own)


def parser() -> argparse.ArgumentParser:
    result = cli.parser(__doc__)
    add, size = result.add_argument, cli.at_least(2)
    add("--model", nargs="+", metavar="NAME", help=f"any of timm's (default: {' '.join(INPUTS)})")
    add("--batch-size", type=size, metavar="N", help="default: 128 for resnet18, else 16")
    add("--image-size", type=size, metavar="PX", help="default: 32 for resnet18, else 64")
    add("--layers", nargs="+", choices=LAYERS, default=list(LAYERS), help="default: both")
    add("--num-channels", nargs="+", type=size, default=[16, 64], metavar="N", help="in a group (16 64)")
    add("--layout", choices=("channels-last", "contiguous"), default="channels-last")
    add("--autocast", action="store_true", help="run the forward under bfloat16 autocast")
    add("--profile", action="store_true", help="add the time of each stage and operator, or of each kernel")
    add("--seconds", type=cli.seconds, help="the most for each network (default: 120 on a CPU, else 8)")
    return result


def main(argv: Sequence[str]) -> None:
    args = parser().parse_args(argv)
    device, seconds = args.device, cli.seconds_to_measure(args, on_a_cpu=120, elsewhere=8)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    try:  # All of them now, so that a bad name costs no minutes of measuring.
        planned = {each: twins(classifier(each), args.layers, args.num_channels) for each in settings(args)}
    except (TypeError, ValueError) as error:
        sys.exit(f"error: {error}")

    run = cli.Run("networks", argv, args, internals.describe(device))
    with internals.on_the_described_path(device):
        for setting in list(planned):
            steps = training_steps(planned.pop(setting), setting, device)
            run.add(measure(setting.title, steps, device, seconds, partial(run.progress, setting.model)))
            for variant, step in steps.items() if args.profile else ():
                name = f"{setting.title}, {' '.join(variant).strip()}"
                run.add(profiling.parts(name, step, device, PROFILED_STEPS))
    run.conclude()


if __name__ == "__main__":
    main(sys.argv[1:])
