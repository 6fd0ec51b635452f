"""Trace a model to find which modules call which, and which read another's output."""

import gc
import inspect
import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn

from .surgery import Foldable, copy_model, has_hooks

_MAX_OPTIONAL_ARGUMENTS = 4  # each one doubles the number of traces


def exclusive_sources(model: nn.Module) -> dict[str, str]:
    """Map the name of each whitening layer to the name of the module that feeds it and nothing else.

    A pair is listed only if, in evaluation, every call of the layer reads the source's output, nothing else
    reads that output or the source's parameters, and neither module has hooks or runs where the trace
    cannot see it. Raises whatever tracing raises.
    """
    sources: dict[str, set[str | None]] = defaultdict(set)
    readers: dict[str, set[str | None]] = defaultdict(set)
    exposed: set[str] = set()
    for omitted in _optional_argument_choices(model):
        tracer = _Tracer()
        # On a copy, because tracing runs the user's forward, which may write to the model.
        graph = tracer.trace(copy_model(model).eval(), concrete_args=dict.fromkeys(omitted))
        for node in graph.nodes:
            if name := _called_module(node):
                only_input = len(node.args) == 1 and not node.kwargs  # a mask needs a module that takes it
                sources[name].add(_called_module(node.args[0]) if only_input else None)
                readers[name].update(map(_called_module, node.users))
        exposed |= tracer.exposed_modules()

    return {
        layer: source
        for layer, (source, *others) in sources.items()
        if isinstance(model.get_submodule(layer), Foldable)
        and source is not None
        and not others
        and readers[source] == {layer}
        and exposed.isdisjoint((source, layer))
    }


def direct_calls(module: nn.Module) -> set[nn.Module]:
    """The modules that `module.forward` itself calls, in either mode. Raises whatever tracing raises."""
    called: set[nn.Module] = set()
    for training, omitted in itertools.product((True, False), _optional_argument_choices(module)):
        # The user's forward may write to the model or draw random numbers, but sees no real parameter.
        stand_in = copy_model(module, shared=module.parameters()).train(training)
        with torch.random.fork_rng(devices=[]):
            graph = _ShallowTracer().trace(stand_in, concrete_args=dict.fromkeys(omitted))
        called.update(module.get_submodule(name) for name in map(_called_module, graph.nodes) if name)
    return called


def _called_module(node: object) -> str | None:
    return str(node.target) if isinstance(node, fx.Node) and node.op == "call_module" else None


def _optional_argument_choices(model: nn.Module) -> Iterator[tuple[str, ...]]:
    """Every subset of forward's `=None` arguments: a trace takes one side of `if mask is None` unnoticed."""
    optional = [name for name, p in inspect.signature(model.forward).parameters.items() if p.default is None]
    if len(optional) > _MAX_OPTIONAL_ARGUMENTS:
        raise ValueError(f"forward has more than {_MAX_OPTIONAL_ARGUMENTS} arguments that default to None")
    for size in range(len(optional) + 1):
        yield from itertools.combinations(optional, size)


class _ShallowTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


class _Tracer(fx.Tracer):
    """Looks inside a module only where a pair may be, so control flow elsewhere does not stop the trace."""

    def __init__(self) -> None:
        super().__init__()
        self._outputs: list[tuple[nn.Module, weakref.ref[fx.Proxy]]] = []  # one for each call of a leaf

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if isinstance(m, Foldable) or has_hooks(m):  # the user's hooks must not run on proxies
            return True
        if type(m) in (nn.Sequential, nn.Identity):
            return False
        holds_a_layer = any(isinstance(inner, Foldable) for inner in m.modules())
        return not holds_a_layer or super().is_leaf_module(m, module_qualified_name)

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        output = super().call_module(m, forward, args, kwargs)
        if self.is_leaf_module(m, self.path_of_module(m)):
            self._outputs.append((m, weakref.ref(output)))
        return output

    def exposed_modules(self) -> set[str]:
        """The names of the modules that have uses which the graph's calls do not show."""
        exposed: set[nn.Module] = set()
        if any(output() is not None for _, output in self._outputs):
            gc.collect()
        for leaf, output in self._outputs:
            exposed.update(itertools.islice(leaf.modules(), 1, None))
            # An output that outlives the trace was stored, as in `self.features = self.conv(x)`.
            if has_hooks(leaf) or output() is not None:
                exposed.add(leaf)

        reads = (node.target for node in self.graph.nodes if node.op == "get_attr")
        read = {id(operator.attrgetter(target)(self.root)) for target in reads}
        return {
            name
            for name, module in self.root.named_modules()
            if module in exposed or not read.isdisjoint(map(id, module.parameters(recurse=False)))
        }
