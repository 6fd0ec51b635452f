"""Runs independent parts of a captured step side by side: one small network leaves most of a GPU idle."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_streams: list[torch.cuda.Stream] | None = None


def run_on_streams(parts: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
    """The parts' results. Within `Branches.open` each has a stream of its own, for its backward too."""
    if _streams is None:
        return [part() for part in parts]
    trunk, streams = torch.cuda.current_stream(), _streams[: len(parts)]
    results = []
    for stream, part in zip(streams, parts, strict=True):
        stream.wait_stream(trunk)
        with torch.cuda.stream(stream), _without_autocast_cache():
            results.append(part())
    for stream, result in zip(streams, results, strict=True):
        trunk.wait_stream(stream)
        for reader in (trunk, *_streams):
            result.record_stream(reader)
    return results


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Or one branch would read the copy of a weight that another is still making."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


class Branches:
    """Views pass through each layer that keeps statistics in their usual order, so no result changes."""

    def __init__(self, model: nn.Module, most: int) -> None:
        self._stateful = [layer for layer in model.modules() if layer._buffers and layer is not model]
        self._streams = [torch.cuda.Stream() for _ in range(most)]
        # Shared weights get their gradients from several streams, by design.
        getattr(torch.autograd.graph, "set_warn_on_accumulate_grad_stream_mismatch", bool)(False)

    @contextmanager
    def open(self) -> Iterator[None]:
        global _streams
        last_call: dict[nn.Module, torch.cuda.Event] = {}

        def wait_for_turn(layer: nn.Module, *_: Any) -> None:
            if layer in last_call:
                torch.cuda.current_stream().wait_event(last_call[layer])

        def end_turn(layer: nn.Module, *_: Any) -> None:
            last_call[layer] = torch.cuda.current_stream().record_event()

        with ExitStack() as hooks:
            for layer in self._stateful:
                hooks.enter_context(layer.register_forward_pre_hook(wait_for_turn))
                hooks.enter_context(layer.register_forward_hook(end_turn))
            _streams = self._streams
            try:
                yield
            finally:
                _streams = None
