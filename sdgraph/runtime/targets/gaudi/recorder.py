"""HPU graph capture, in Gaudi's lazy mode."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sdgraph.runtime.backends.device_graph import collector_paused
from sdgraph.runtime.signature import Tensors


class HpuRecording:
    def __init__(self, graph: Any, outputs: Tensors) -> None:
        self._graph, self.outputs = graph, outputs

    def replay(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        self.outputs = ()
        self._graph.reset()


class HpuRecorder:
    """An HPU graph needs no warm-up and no side stream. `dry_run` isn't used, since `reset` can't undo it."""

    def __init__(self, new_graph: Callable[[], Any], synchronize: Callable[[], None]) -> None:
        self._new_graph, self._synchronize = new_graph, synchronize

    def wait_for_last_replay(self) -> None:
        """All replays run on one stream."""

    def record(self, work: Callable[[], Tensors]) -> HpuRecording:
        self._synchronize()
        with collector_paused():
            graph = self._new_graph()
            try:
                graph.capture_begin()
                # A replay refreshes the tensors that the graph computed, and a mere view isn't one.
                outputs = [output.clone() for output in work()]
                graph.capture_end()
            except BaseException:
                # A failed `capture_end` leaves the whole device marked as capturing, until the reset.
                for step in (graph.capture_end, graph.reset, self._synchronize):
                    with suppress(Exception):
                        step()
                raise
        return HpuRecording(graph, outputs)
