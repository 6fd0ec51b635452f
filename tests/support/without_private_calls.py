"""Imports the package once for each private part of PyTorch, as if that were gone, and prints what works.

PyTorch needs these parts itself, so each is hidden only while compat.py looks for it.
"""

import ast
import contextlib
import copy
import functools
import importlib.util
import json
import multiprocessing
import sys
import warnings
from pathlib import Path

import oracle
import torch
import torch._dynamo
from cases import assert_same, assert_within, errors, features, noise, randomised, step
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

COMPAT = Path(importlib.util.find_spec("whiten").origin).parent / "_core" / "compat.py"


def private_parts():
    calls = [node for node in ast.walk(ast.parse(COMPAT.read_text())) if isinstance(node, ast.Call)]
    return [call.args[0].value for call in calls if getattr(call.func, "id", "") == "_private"]


def import_without(paths):
    spec = importlib.util.spec_from_file_location("whiten._core.compat", COMPAT)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    with contextlib.ExitStack() as stack:
        for *owners, name in (path.split(".") for path in paths):
            owner = functools.reduce(getattr, owners, torch)
            if hasattr(owner, name):  # a build without CUDA lacks some already
                stack.callback(setattr, owner, name, getattr(owner, name))
                delattr(owner, name)
        spec.loader.exec_module(module)
    return importlib.import_module("whiten")


def layers(whiten):
    for kind in (whiten.IterNorm, functools.partial(whiten.SWBN, alpha=0.05), whiten.ZCANorm):
        for fused in (True, False):
            yield randomised(kind(6, 2, eps=0.01, fused=fused))


def training_and_evaluation(whiten):
    for layer in layers(whiten):
        exact = oracle.of(layer)
        for seed, training in enumerate([True, True, False]):
            x = features((20, 6), seed=seed)
            with torch.autocast("cpu", enabled=seed == 1):
                assert_within(errors(layer.train(training), x, exact=exact), 1e-5)
        layer.load_state_dict(copy.deepcopy(layer).state_dict())


def converting_and_folding(whiten):
    model, x = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6)), features((20, 6))
    model = whiten.convert(model, whiten.IterNorm).append(whiten.SWBN())
    assert isinstance(model[1], whiten.IterNorm)
    model(x)
    assert oracle.error(whiten.fold(model.eval())(x), model(x)) < 1e-5


def checkpointing(whiten, reentrant=False):
    x = features((20, 6))
    for layer in layers(whiten):
        expected, given = step(copy.deepcopy(layer), x, noise(x)), x.clone().requires_grad_()
        checkpoint(layer, given, use_reentrant=reentrant).backward(noise(x))
        assert_same({"dx": given.grad}, {"dx": expected["dx"]}, 1e-5)


def function_transforms(whiten):
    x = features((20, 6))
    for layer in layers(whiten):
        expected = step(copy.deepcopy(layer), x, noise(x))
        assert oracle.error(torch.func.vjp(layer, x)[1](noise(x))[0], expected["dx"]) < 1e-5


USES = {
    "training and evaluation": training_and_evaluation,
    "converting and folding": converting_and_folding,
    "checkpointing": checkpointing,
    "reentrant checkpointing": functools.partial(checkpointing, reentrant=True),
    "function transforms": function_transforms,
}


def outcomes(paths):
    """For each use "right", or what went wrong; and under "warnings", what the package said."""
    found = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        whiten = import_without(paths)
        if len(paths) > 1:  # this one is looked up at each call
            del forward_ad._current_level
        for name, use in USES.items():
            try:
                found[name] = use(whiten) or "right"
            except Exception as error:
                found[name] = f"{type(error).__name__}: {error}"
    return found | {"warnings": [str(each.message) for each in caught if "whiten" in str(each.message)]}


if __name__ == "__main__":
    trials = {path: [path] for path in private_parts()} | {"all": private_parts()}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        json.dump(dict(zip(trials, pool.map(outcomes, trials.values(), 1), strict=True)), sys.stdout)
