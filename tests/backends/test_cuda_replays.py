"""When the extension turns a series of launches into a graph, against the emulated runtime."""

import cuda_on_cpu
import pytest
import torch
from cases import features, noise
from cuda_on_cpu import layers
from planning import call_on

from whiten._backends import blas
from whiten._backends.cuda import backward
from whiten._core import plan
from whiten._core.operands import Buffers, Hyperparameters
from whiten._core.stages import Stage
from whiten._solvers.newton_schulz import NewtonSchulz

pytestmark = cuda_on_cpu.needs_source

STREAM, CALLS_BEFORE_GRAPH, REMEMBERED = 0x7000, 8, 64


class Backward:
    """A backward whose tensors stay where they are."""

    def __init__(self, extension):
        self.runtime = cuda_on_cpu.Runtime(extension)
        self.x = features((3, 65))
        self.dy, self.dx = noise(self.x), torch.zeros(3, 65)
        problem, geometry = call_on(self.x, NewtonSchulz(2), affine=False)
        portable = plan.Plan(problem, (blas,))
        self.state = portable.forward(
            geometry, self.x, None, None, Buffers(), Hyperparameters(1e-5, 0.1)
        ).state
        fields = backward.specification(problem, geometry, (True, False, False), geometry.strides)
        self.plan, self.launches = extension.Plan(**fields), len(extension.rehearse(**fields))
        self.scratch = torch.zeros(self.plan.scratch_size())

    def __call__(self, unused_address=0):
        dy, x, state, scratch, dx = (
            t.data_ptr() for t in (self.dy, self.x, self.state, self.scratch, self.dx)
        )
        self.plan.run(dy, x, 0, 0, state, scratch, dx, unused_address, 0, 0, STREAM, sum(Stage))

    def replays(self, *arguments):
        before = self.runtime.graph_launches
        self(*arguments)
        return self.runtime.graph_launches > before


@pytest.fixture
def call(monkeypatch):
    monkeypatch.setenv("WHITEN_LAUNCH", "overlap,replay")
    with layers.cuda_backward(cuda_on_cpu.load(), can_overlap=True):
        yield Backward(cuda_on_cpu.load())


def test_the_eighth_call_is_a_replay_on_the_callers_stream_and_reads_the_new_values(call):
    assert not any([call.replays() for _ in range(CALLS_BEFORE_GRAPH - 1)])
    expected = 2 * call.dx
    call.dy *= 2
    with call.runtime.observe() as launched:
        assert call.replays()
    assert torch.equal(call.dx, expected)
    assert [launch.stream for launch in launched] == [STREAM] * call.launches


def test_a_new_address_is_never_served_by_an_old_graph(call):
    for _ in range(CALLS_BEFORE_GRAPH):
        call()
    old, call.dx = call.dx, torch.zeros_like(call.dx)
    assert not call.replays()
    assert torch.equal(call.dx, old)


def test_under_the_callers_own_capture_the_kernels_go_into_that_graph(call):
    for _ in range(CALLS_BEFORE_GRAPH):
        call()
    assert call.runtime.capture(STREAM, call) == call.launches


def test_graphs_that_have_gone_out_of_use_are_destroyed(call):
    before = call.runtime.live_graphs
    for _ in range(CALLS_BEFORE_GRAPH):
        call()
    for address in range(1, REMEMBERED + 1):
        assert call.runtime.live_graphs == before + 1
        call(16 * address)
    assert call.runtime.live_graphs == before


def test_nothing_is_replayed_unless_the_switch_says_so(monkeypatch):
    monkeypatch.setenv("WHITEN_LAUNCH", "plain")
    with layers.cuda_backward(cuda_on_cpu.load()):
        call = Backward(cuda_on_cpu.load())
    assert not any([call.replays() for _ in range(CALLS_BEFORE_GRAPH)])
