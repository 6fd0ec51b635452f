"""Write the files that pin the installed release of whiten. See README.md beside this script."""

import argparse
import inspect
import json
import lzma
import shutil
import tempfile
from pathlib import Path

import torch
import usage
from torch import nn

import whiten
from whiten import SWBN, CholeskyNorm, InstanceWhitening, IterNorm, Whitener, ZCANorm

ROWS, FEW_ROWS, MAPS, TOKENS = (24, 8), (6, 8), (4, 8, 3, 3), (4, 6, 8)
DOUBLE = {"dtype": torch.float64}  # for the 11 steps of exact ZCA, which amplify rounding to the tolerance
# The layer, its arguments, the shape of its input, and the training steps before it is saved.
LAYERS = {
    "iternorm": ("IterNorm", {"num_features": 8}, ROWS, 3),
    "iternorm-few-samples": ("IterNorm", {"num_features": 8, "T": 3, "affine": False}, FEW_ROWS, 3),
    "swbn": ("SWBN", {"num_features": 8, "alpha": 0.02}, ROWS, 3),
    "swbn-fro": ("SWBN", {"num_features": 8, "alpha": 0.02, "criterion": "fro", "max_trace": 7.5}, ROWS, 3),
    "swbn-dense": ("SWBN", {"num_features": 8, "num_groups": 2, "alpha": 0.02, "affine": "dense"}, MAPS, 3),
    "zcanorm": ("ZCANorm", {"num_features": 8}, ROWS, 3),
    "zcanorm-newton-schulz": ("ZCANorm", {"num_features": 8, "solver": "newton_schulz"} | DOUBLE, ROWS, 3),
    "choleskynorm": ("CholeskyNorm", {"num_features": 8}, ROWS, 3),
    "choleskynorm-shrunk": ("CholeskyNorm", {"num_features": 8, "shrinkage": 0.2, "bias": False}, ROWS, 3),
    "iternorm-dense": ("IterNorm", {"num_features": 8, "num_groups": 2, "affine": "dense"}, MAPS, 3),
    "instancewhitening": ("InstanceWhitening", {"num_features": 8, "num_groups": 2}, MAPS, 3),
    "instancewhitening-lazy": ("InstanceWhitening", {"num_channels": 2, "T": None} | DOUBLE, MAPS, 3),
} | {
    f"{kind.lower()}-{name}": (kind, arguments, shape, steps)
    for kind in ("IterNorm", "SWBN", "ZCANorm", "CholeskyNorm")
    for name, arguments, shape, steps in [
        ("groups", {"num_features": 8, "num_groups": 2, "momentum": 0.3}, MAPS, 3),
        ("cumulative", {"num_features": 8, "momentum": None}, ROWS, 3),
        ("untracked", {"num_features": 8, "track_running_stats": False}, ROWS, 3),
        ("lazy", {"num_channels": 4, "channel_axis": -1}, TOKENS, 3),
        ("unsized", {}, ROWS, 0),
    ]
}
# The arguments, the shape of a batch, and how many batches are fitted.
WHITENERS = {
    "zca": ({}, ROWS, 100),
    "pca": ({"method": "pca", "n_components": 3, "eps": 0.1}, ROWS, 100),
    "cholesky": ({"num_features": 8, "method": "cholesky", "channel_axis": -1}, TOKENS, 100),
    "few-samples": ({}, FEW_ROWS, 1),
}

EVERY_RUN = "--steps 4 --eval-every 1 --workers 0 --accelerator cpu --no-progress"
SSL = f"--encoder {usage.BACKBONE} --batch-size 8 --probe-epochs 2"
CLASSIFICATION = f"--model {usage.BACKBONE} --batch-size 8 --calibration-images 16"
FEW_SHOT = (
    "--image-size 16 --norm-group-size 4 --ways 3 --shots 2 --queries 4 --test-queries 2 "
    "--test-episodes 4 --curve-episodes 2 --calibration-images 16 --lr 1e-4"
)
RUNS = {
    "ssl": {
        "supervised": f"--method supervised --whiten iternorm --norm swbn --norm-group-size 4 {SSL}",
        "byol": f"--method byol --whiten cholesky --whiten-group-size 2 --norm iternorm {SSL}",
    },
    "classification": {
        "iternorm": f"--norm iternorm {CLASSIFICATION}",
        "swbn": f"--norm swbn {CLASSIFICATION}",
        "zca": f"--norm zca --norm-group-size 4 {CLASSIFICATION}",
    },
    "few_shot": {
        # Not protonet: parts of its last bias have no gradient, and Adam turns their rounding into steps.
        "matching": f"--method matching --norm swbn {FEW_SHOT}",
        "can": f"--method can --backbone conv4 --episodes-per-step 1 --norm iternorm {FEW_SHOT}",
    },
}
PERIOD = 61  # a prime, so that neighbouring rows of a head differ


def batch(shape):
    """Correlated along every axis, off centre, and well conditioned, so that rounding stays small."""
    x = torch.randn(shape)
    return x + 0.25 * x.roll(1, 1) + 0.25 * x.roll(1, -1) + 1


def batch_for(model, shape):
    return batch(shape).to(next(model.parameters(), torch.empty(0)).dtype)


def trained(model, shape, steps=3):
    optimiser = torch.optim.SGD(model.parameters(), 0.2) if list(model.parameters()) else None
    for _ in range(steps):
        y = model(batch_for(model, shape))
        if optimiser:
            (y - torch.randn_like(y)).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
    return model


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def pin_state_dicts(out):
    cases = {}
    for name, (kind, arguments, shape, steps) in LAYERS.items():
        layer = trained(getattr(whiten, kind)(**arguments), shape, steps)
        torch.save(layer.state_dict(), out / f"{name}.pt")
        x = batch_for(layer, shape)
        cases[name] = {"layer": kind, "arguments": arguments, "x": x}
        cases[name]["seen"] = usage.evaluate_and_train(layer, x)
    torch.save(cases, out / "expected.pt")


def pin_whiteners(out):
    cases = {}
    for name, (arguments, shape, batches) in WHITENERS.items():
        whitener = Whitener(**arguments)
        for _ in range(batches):
            whitener.partial_fit(batch(shape))
        torch.save(whitener, out / f"{name}-unsolved.pt")
        torch.save(whitener.state_dict(), out / f"{name}-state.pt")  # which solves it
        torch.save(whitener, out / f"{name}.pt")
        x = batch(shape)
        cases[name] = {"arguments": arguments, "x": x, "seen": usage.transform_and_fit(whitener, x)}
    torch.save(cases, out / "expected.pt")
    torch.save(Whitener(method="pca", n_components=3), out / "unfitted.pt")
    torch.save(Whitener(method="pca", n_components=3).state_dict(), out / "unfitted-state.pt")


def convolutions(*norms):
    blocks = [(nn.Conv2d(8, 8, 1, bias=False), norm, nn.Tanh()) for norm in norms]
    return nn.Sequential(*(module for block in blocks for module in block))


def every_layer():
    """`fold` merges the first three, and makes a ChannelLinear of the last."""
    model = convolutions(IterNorm(8, 2), SWBN(8, alpha=0.02, affine="dense"), ZCANorm(8, num_channels=4))
    return trained(model.append(IterNorm(8, T=3, affine=False)), MAPS)


def head():
    """`fold` makes a MergedLinear."""
    return trained(nn.Sequential(nn.Linear(8, 8, bias=False), IterNorm(8)), ROWS)


def projection():
    """`fold` makes a ChannelProjection."""
    return nn.Sequential(nn.Tanh(), Whitener(method="pca", n_components=3).fit(batch(ROWS)))


def pin_models(out):
    def lazy():
        return convolutions(IterNorm(), SWBN(num_channels=4), ZCANorm(num_groups=2))

    def converted(layer, **arguments):
        model = trained(convolutions(nn.BatchNorm2d(8), nn.BatchNorm2d(8)), MAPS)
        return trained(whiten.convert(model, layer, **arguments), MAPS)

    options = nn.Sequential(
        SWBN(8, criterion="fro", alpha=torch.tensor(0.02), max_trace=7.5, channel_axis=-1),
        nn.Tanh(),
        IterNorm(8, T=4, eps=1e-3, momentum=0.5, channel_axis=-1, fused=False),
    )
    untracked = convolutions(*(kind(8, track_running_stats=False) for kind in (IterNorm, SWBN, ZCANorm)))
    exact = convolutions(CholeskyNorm(8, 2, momentum=None), ZCANorm(8, 2, solver="newton_schulz", bias=False))
    frozen = whiten.freeze(trained(convolutions(IterNorm(8), SWBN(8, alpha=0.02)), MAPS))
    models = {
        "exact": (trained(exact.double(), MAPS), MAPS),
        "instance": (trained(convolutions(InstanceWhitening(8, 2)), MAPS), MAPS),
        "frozen": (frozen, MAPS),
        "every-layer": (every_layer(), MAPS),
        "head": (head(), ROWS),
        "options": (trained(options, TOKENS), TOKENS),
        "untracked": (trained(untracked, MAPS), MAPS),
        "lazy": (trained(lazy(), MAPS), MAPS),
        "unsized": (lazy(), MAPS),
        "converted-iternorm": (converted(IterNorm, num_channels=4), MAPS),
        "converted-swbn": (converted(SWBN), MAPS),
    }
    cases = {}
    for name, (model, shape) in models.items():
        torch.save(model, out / f"{name}.pt")
        x = batch_for(model, shape)
        cases[name] = {"x": x, "repr": repr(model), "folds": name not in ("untracked", "instance")}
        cases[name]["seen"] = usage.evaluate_and_train(model, x)
    torch.save(cases, out / "expected.pt")
    torch.save(projection(), out / "projection.pt")  # for its folded state dict


def pin_folded(out):
    cases = {}
    for name, model, shapes in [
        ("every-layer", every_layer(), [MAPS]),
        ("head", head(), [ROWS, (2, 8, 8)]),
        ("projection", projection(), [ROWS]),
    ]:
        folded = whiten.fold(model)
        torch.save(folded, out / f"{name}.pt")
        torch.save(folded.state_dict(), out / f"{name}-state.pt")
        calls = [(x, usage.evaluate(folded, x)) for x in map(batch, shapes)]
        cases[name] = {"calls": calls, "classes": [type(module).__name__ for module in folded.modules()]}
    torch.save(cases, out / "expected.pt")


def pin_exported(out):
    model = every_layer().eval()
    program = torch.export.export(model, (batch(MAPS),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # names the paths of this installation
    torch.export.save(program, out / "every-layer.pt2")
    x = batch((3, *MAPS[1:]))
    torch.save({"every-layer": {"x": x, "y": usage.evaluate(model, x)}}, out / "expected.pt")


def make_compressible(file):
    """Heads and backbones have up to four million weights. Each large tensor repeats its first values."""
    content = torch.load(file, weights_only=True)
    for tensors in (content["model"], *content.get("optimizer", {}).values()):
        for tensor in tensors.values():
            if tensor.numel() >= usage.LARGE:
                values = torch.as_strided(tensor, (tensor.numel(),), (1,))  # in the order of its memory
                values.copy_(values[:PERIOD].repeat(len(values) // PERIOD + 1)[: len(values)])
    torch.save(content, file)


def pack(run, out):
    out.mkdir(parents=True)
    shutil.copy(run / "record.json", out)
    for file in run.glob("*.pt"):
        (out / f"{file.name}.xz").write_bytes(lzma.compress(file.read_bytes()))


def pin_runs(out, source, scratch):
    experiment = out.name
    images = usage.write_images(scratch, experiment)
    flags = {name: f"{own} {EVERY_RUN}" for name, own in RUNS[experiment].items()}
    outputs = {}
    for name in flags:
        run = scratch / name
        usage.train(experiment, images, run, f"{flags[name]} --time-limit 1e-9", source)  # one step
        make_compressible(run / "checkpoint.pt")
        pack(run, out / "stopped" / name)
        usage.train(experiment, images, run, flags[name], source)
        if experiment == "few_shot":
            make_compressible(run / "model.pt")
        pack(run, out / "finished" / name)
        outputs[name] = {
            statistics: usage.outputs(experiment, run, images, statistics, source)
            for statistics in ("running", "recalibrated")
        }
    write_json(out / "flags.json", flags)
    torch.save(outputs, out / "outputs.pt")
    report = usage.report(experiment, out / "finished", scratch / "report", checkout=source)
    (out / "report.txt").write_text(report, "utf-8")


def signatures():
    names = []
    for name in whiten.__all__:
        member = getattr(whiten, name)
        names += [f"{name}.{inner}" for inner in member.__all__] if inspect.ismodule(member) else [name]
        if inspect.isclass(member):
            methods = inspect.getmembers(member, inspect.isfunction)
            names += [f"{name}.{k}" for k, v in methods if k[0] != "_" and v.__module__.startswith("whiten")]
    return {
        name: {
            key: {"kind": value.kind.name}
            | ({} if value.default is value.empty else {"default": value.default})
            for key, value in usage.parameters_of(name).items()
        }
        for name in names
    }


def commands(source):
    def describe(flag, action):
        choices = None if action.choices is None else list(action.choices)
        described = {"nargs": action.nargs, "required": action.required, "choices": choices}
        in_checkout = str(source) in str(action.default)
        follows_machine = in_checkout or flag == "--jobs" or action.default in ("cpu", "cuda")
        means_all = choices is not None and action.default == choices
        if not (follows_machine or means_all or action.default == argparse.SUPPRESS):
            described["default"] = str(action.default)
        return described

    scripts = [source / "bench" / "overhead.py", *sorted(source.glob("examples/*/*.py"))]
    return {
        command: {
            flag: describe(flag, action) for flag, action in usage.arguments_of(command, source).items()
        }
        for command in ["whiten", *(script.relative_to(source).as_posix() for script in scripts)]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the release's source, for its bench/ and examples/")
    parser.add_argument("commit", help="the release's commit")
    arguments = parser.parse_args()
    source = arguments.source.resolve()
    out = Path(__file__).with_name(f"{whiten.__version__}-{arguments.commit}")
    if Path(whiten.__file__).parents[1] == usage.CHECKOUT:
        parser.error("this checkout's whiten was imported: install the release, and unset PYTHONPATH")
    if out.exists():
        parser.error(f"{out} exists, and a release is pinned only once")

    def folder(name):
        torch.manual_seed(0)
        (out / name).mkdir(parents=True)
        return out / name

    pin_state_dicts(folder("state_dicts"))
    pin_whiteners(folder("whiteners"))
    pin_models(folder("models"))
    pin_folded(folder("folded"))
    pin_exported(folder("exported"))
    write_json(out / "signatures.json", signatures())
    write_json(out / "commands.json", commands(source))
    for experiment in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            pin_runs(folder(experiment), source, Path(scratch))
    write_json(out / "release.json", {"commit": arguments.commit, "torch": torch.__version__.split("+")[0]})


if __name__ == "__main__":
    main()
