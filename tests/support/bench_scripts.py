"""Imports the commands of bench/, which is a folder of scripts and no package, and their harness."""

import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[2]


def load(name):
    """A script under a name of its own, since the examples have a report.py too."""
    spec = importlib.util.spec_from_file_location(f"bench_{name}", ROOT / "bench" / f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def figures(record, topic):
    """The figures of each row of a topic, by its labels."""
    return {row.key[1:]: row.figures for row in record.rows if row.topic == topic}


def without_cuda_graphs():
    """For a pretended GPU: a replay does nothing."""
    return mock.patch("harness.timing.GraphReplay", lambda work: lambda: None)


def plan_suite(monkeypatch, phases, build, source):
    """The GPU suite has these stages, or without `phases` its own, on a source with this digest."""
    monkeypatch.setattr("harness.suite.source_digest", lambda: source)
    monkeypatch.setattr("harness.suite.Suite.build", lambda self: build)
    if phases:
        monkeypatch.setattr("harness.suite.Suite.phases", lambda self: phases)


with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "bench")
    importlib.import_module("harness")
    importlib.import_module("experiment_kit")
