"""Makes a checked program out of one call, on whichever rung is asked for."""

from __future__ import annotations

import contextlib
import time

import torch

from sdgraph.host.disk_cache import DiskCache
from sdgraph.runtime.core.call import Call
from sdgraph.runtime.core.device import graph_mode
from sdgraph.runtime.core.program import Backend
from sdgraph.runtime.core.stage import NotCachedError, Stage
from sdgraph.runtime.core.verify import MismatchError, TooCoarseError
from sdgraph.runtime.graph.edits import SideEffectError
from sdgraph.runtime.graph.structure import Tensors
from sdgraph.runtime.graph.tracing import TraceError

from .capture import Capture
from .check import Check
from .eager_call import EagerCall, WatchedCall
from .verdict import Verdict


class Attempt:
    def __init__(self, call: Call, disk: DiskCache, may_trace: bool) -> None:
        call.source.watch.poll(thorough=True)
        call.forget_numbers()
        self._call: Call | None = call
        if reason := call.source.watch.scan.unwatchable:
            raise SideEffectError(reason)
        self.stage, self._may_trace = Stage(call, disk, may_trace), may_trace
        self.eager: EagerCall = WatchedCall(self.stage, call)
        self._check = Check(self.stage, self.eager)

    def watch(self) -> None:
        """Run the call, unless it is stock code. Whatever it does must show before a clone repeats it."""
        if self.stage.identity is None:
            if not self._may_trace:
                raise NotCachedError
            with self.stage.source.phases.doing("check"):
                self.eager.expected()
            self._refuse_noise()

    def lends_trace(self, other: Capture) -> bool:
        with graph_mode():
            return self.stage.lend_trace(other.stage, self.eager.inputs)

    def build(self, backend: Backend, trusts_cache: bool) -> tuple[Capture, Tensors]:
        """Build a program on other values and check it. Return it, and its answer to the call."""
        started = time.perf_counter()
        verdict = Verdict(self.stage, backend.name, self._check, trusts_cache)
        if not verdict.is_known:
            if not self._may_trace:
                raise NotCachedError
            with self.stage.source.phases.doing("check"):
                self.stage.device.synchronize()
                self._check.expected()  # before the build, so that the two don't need their memory at once
                self._refuse_noise()
            if self.eager.has_set_up:
                self._let_go()
                verdict = Verdict(self.stage, backend.name, self._check, trusts_cache)
        stage, inputs = self.stage, self.eager.inputs
        stage.arithmetic = None
        with stage.source.phases.doing("check"), contextlib.ExitStack() as on_failure:
            on_failure.callback(setattr, stage, "lowered", None)
            stage.device.synchronize()
            with stage.source.phases.doing("pack"), graph_mode():
                capture = Capture(stage, backend.build(stage, stage.perturbed(inputs)))
            on_failure.callback(capture.close)
            stage.device.synchronize()
            built = time.perf_counter()
            with stage.source.phases.doing(""):  # this run is the call's own
                outputs = capture.run_and_wait(inputs)
            capture.account.seconds_a_run = time.perf_counter() - built
            assert stage.result is not None
            capture.result = stage.result
            if stage.lowered is None:
                stage.assume_no_trace()
            narrow = stage.arithmetic
            capture.arithmetic = narrow.name if narrow else self._check.types
            try:
                verdict.reach(capture, inputs, outputs)
            except MismatchError as error:
                if narrow:
                    raise TooCoarseError(narrow.name, error) from error
                raise
            on_failure.pop_all()
        stage.release()
        capture.account.seconds = time.perf_counter() - started
        return capture, outputs

    def detach(self) -> bool:
        """Answer the call eagerly, and let go of the caller's objects. Return False if there is no memory for that."""
        if self.eager.expected() is None:
            return False
        self._refuse_noise()
        self._let_go()
        self.stage.freeze()
        return True

    def _let_go(self) -> None:
        """Go on from the source as the call has left it, and with copies of the call's tensors."""
        call, self._call = self._call, None
        if call and self.eager.has_set_up:
            call.forget_numbers()
            is_exact, self.stage = self.stage.is_exact, Stage(call, self.stage.cache, self._may_trace)
            self.stage.is_exact = is_exact
        with graph_mode():
            self.eager = self.eager.copy(self.stage)
        self._check = Check(self.stage, self.eager)

    def build_aside(self, backend: Backend, trusts_cache: bool) -> Capture:
        device = self.stage.device
        if device.has_addresses:
            return self.build(backend, trusts_cache)[0]
        # A lazy device joins every thread's work into one graph, so only the trace can be made aside.
        with contextlib.suppress(TraceError), graph_mode():
            self.stage.trace(self.eager.inputs)
        return device.in_turn(lambda: self.build(backend, trusts_cache)[0])

    def _refuse_noise(self) -> None:
        """A trace tells this call's random numbers from another thread's."""
        if not self.eager.moved_generator:
            return
        state = torch.get_rng_state()
        try:
            with graph_mode():
                self.stage.trace(self.eager.inputs)
        except (TraceError, SideEffectError) as error:
            torch.set_rng_state(state)  # the code may have seeded it again
            raise SideEffectError("draws random numbers") from error
