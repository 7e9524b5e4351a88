"""Bisects a graph to the smallest part that fails on a backend, and chooses a workaround for that part.

torch.fx's minimiser compares numbers within one process, and tries nodes one by one. This search needs about
log2(nodes) trials, and is deterministic, so that a new process can take it up after a trial has crashed.
"""

import bisect
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import fx

from sdgraph._float32 import HALF_TYPES
from sdgraph.reporting.faults import EAGERLY, ON_HOST, WORKAROUNDS, BisectionResult, Conclusion, Failure, Fault
from sdgraph.runtime.trace.work import multiplications_of

from .graphs import Subgraph, extract, module_of, operands_of, operator_of, patterns_of, suspects_in, with_producers
from .rewrites import replacement_for
from .trials import SIMPLEST_OPERATORS, OutOfTimeError, Trials

MOST_FAULTS = 8  # in one graph
_LARGEST_PART = 4  # operators
_REPEATS = 2  # a part is blamed only if it fails this many more times
_OTHER_CALLS_TRIED = 8


class _Concluded(Exception):
    def __init__(self, conclusion: Conclusion) -> None:
        self.conclusion = conclusion


class Search:
    """Searches a graph that has failed. Each trial applies the workarounds of the `known` faults and of new ones."""

    def __init__(
        self, trials: Trials, known: Sequence[Fault], path: str, write_reproducer: Callable[[Fault, Subgraph], str]
    ) -> None:
        """`path` goes in front of the module paths. It is set if the graph is that of one block of a network."""
        self._path = path
        self._trials, self._known, self._write_reproducer = trials, known, write_reproducer
        self._suspects = suspects_in(trials.trace.graph)
        self._found: list[Fault] = []
        self._outcomes: dict[tuple[frozenset[fx.Node], int], Failure | None] = {}

    def run(self, fails_again: Callable[[], bool] | None = None) -> BisectionResult:
        """A caller that has the model passes `fails_again`, which repeats the build that failed.

        Such a caller gets one fault, and builds again itself. Without the model, a new build would cost a restart. So
        the search then goes on until the whole graph passes a trial.
        """
        conclusion = Conclusion.WORKED_AROUND
        try:
            self._rule_out_general_faults()
            self._work_around(self._locate(fails_again))
            while not fails_again and self._fails(self._suspects):
                if len(self._found) == MOST_FAULTS:
                    raise _Concluded(Conclusion.NO_WORKAROUND)
                self._work_around(self._locate(None))
        except _Concluded as end:
            conclusion = end.conclusion
        except OutOfTimeError:
            conclusion = Conclusion.OUT_OF_TIME
        return BisectionResult(conclusion, self._found, self._trials.count)

    def _rule_out_general_faults(self) -> None:
        """No operator is to blame if the simplest ones fail too, either in float32 or in the graph's half type."""
        types = {node.meta["info"].dtype for node in self._suspects if "info" in node.meta}
        for dtype in (torch.float32, *(half for half in HALF_TYPES if half in types)):
            if all(self._trials.failure_of_one_operator(operator, dtype) for operator in SIMPLEST_OPERATORS):
                raise _Concluded(Conclusion.INSTALLATION if dtype == torch.float32 else Conclusion.UNSUPPORTED_TYPE)

    @property
    def _faults(self) -> list[Fault]:
        return [*self._known, *self._found]

    def _fails(self, nodes: Sequence[fx.Node]) -> Failure | None:
        if (key := (frozenset(nodes), len(self._found))) not in self._outcomes:
            self._outcomes[key] = self._trials.failure_of(nodes, self._faults)
        return self._outcomes[key]

    def _locate(self, fails_again: Callable[[], bool] | None) -> list[fx.Node]:
        """Return a set of operators that fails, and that passes without any one of them."""
        remaining = failing = self._suspects  # `failing` is the smallest range that a trial has seen fail
        while len(remaining) > 1:  # if the first half passes, the second is presumed to fail
            first, second = remaining[: len(remaining) // 2], remaining[len(remaining) // 2 :]
            remaining, failing = (first, first) if self._fails(with_producers(first)) else (second, failing)
        if remaining and self._fails(remaining):
            return remaining
        if remaining and self._fails(neighbours := with_producers(remaining)):
            return self._minimise(neighbours)
        # The operators that fail together are far apart, or the fault has gone.
        has_no_half_failed = failing is self._suspects
        if has_no_half_failed and fails_again and not fails_again():
            raise _Concluded(Conclusion.INTERMITTENT)
        if not (failing and self._fails(with_producers(failing))):
            raise _Concluded(Conclusion.NOT_LOCATED if fails_again else Conclusion.INTERMITTENT)
        return self._minimise(with_producers(failing))

    def _minimise(self, others: list[fx.Node]) -> list[fx.Node]:
        """These nodes fail together. Return those that it takes, by finding the last such node, then the one before."""
        needed: list[fx.Node] = []
        while others and not (needed and self._fails(needed)):
            if len(needed) == _LARGEST_PART:
                raise _Concluded(Conclusion.NOT_LOCATED)
            last = self._end_of_shortest_failing_prefix(others, needed)
            needed, others = [others[last], *needed], others[:last]
        return needed

    def _end_of_shortest_failing_prefix(self, nodes: list[fx.Node], needed: list[fx.Node]) -> int:
        ends = range(len(nodes) - 1)  # the longest prefix needs no trial: it is known to fail
        return bisect.bisect_left(ends, True, key=lambda end: bool(self._fails([*nodes[: end + 1], *needed])))

    def _work_around(self, part: list[fx.Node]) -> None:
        failure = self._fails(part)
        if not (failure and all(self._trials.failure_of(part, self._faults) for _ in range(_REPEATS))):
            raise _Concluded(Conclusion.INTERMITTENT)
        node = min(reversed(part), key=multiplications_of)  # the cheapest one to move off the backend
        partners = [other for other in part if other is not node]
        fault = Fault(
            operator=operator_of(node),
            operands=operands_of(node),
            module=module_of(node, self._path),
            partners=" and ".join(patterns_of(other).exact for other in partners),
            symptom=failure.symptom,
            error=failure.error,
            details=failure.details,
            pattern=patterns_of(node).exact,
        )
        try:
            fault = replace(fault, workaround=self._first_workaround_that_passes(fault, node, part))
            with contextlib.suppress(OutOfTimeError):
                fault = replace(fault, pattern=self._widest_failing_pattern(fault, node, partners))
        finally:
            reproducer = self._write_reproducer(fault, extract(self._trials.trace, part))
            self._found.append(replace(fault, reproducer=reproducer))

    def _first_workaround_that_passes(self, fault: Fault, node: fx.Node, part: list[fx.Node]) -> str:
        device = self._trials.device
        for workaround in WORKAROUNDS:
            if workaround in (EAGERLY, ON_HOST):
                applies = workaround == EAGERLY or not device.is_host
            else:
                applies = replacement_for(node, workaround, device.torch_device) is not None
            faults = [*self._faults, replace(fault, workaround=workaround)]
            if applies and self._trials.failure_of(part, faults, compares=True) is None:
                return workaround
        raise _Concluded(Conclusion.NO_WORKAROUND)

    def _widest_failing_pattern(self, fault: Fault, node: fx.Node, partners: list[fx.Node]) -> str:
        """Choose the calls that get the workaround, by trying the operator's other calls in this graph.

        A trial may miss a call that fails. So an operator's second fault is widened to any shape without a trial, and
        its third to any call.
        """
        exact, any_shape, any_call = patterns_of(node)
        earlier_faults = sum(other.operator == fault.operator for other in self._faults)
        calls = {patterns_of(one).exact: one for one in reversed(self._suspects) if operator_of(one) == any_call}
        others = [one for pattern, one in calls.items() if pattern != exact]

        def fail(nodes: list[fx.Node]) -> bool:
            nodes = sorted(nodes, key=_operand_bytes)[:_OTHER_CALLS_TRIED]  # the trial holds all of them in memory
            nodes = [*with_producers(nodes), *partners] if partners and nodes else nodes
            return bool(nodes and self._trials.failure_of(nodes, [*self._faults, fault]))

        if earlier_faults > 1 or fail([one for one in others if patterns_of(one).any_shape != any_shape]):
            return any_call
        if earlier_faults or fail([one for one in others if patterns_of(one).any_shape == any_shape]):
            return any_shape
        return exact


def _operand_bytes(node: fx.Node) -> int:
    return sum(source.meta["info"].nbytes for source in node.all_input_nodes)
