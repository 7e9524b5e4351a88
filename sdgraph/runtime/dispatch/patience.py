"""When a capture is not worth trying yet: after one that can't be replayed, or among many that never paid."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sdgraph.runtime.rungs import EAGER

from .capture import Account

_FREE_ATTEMPTS = 3
_LONGEST_PAUSE = 4096
_STEADY_CALLS = 2

_UNPAID_CAPTURES = 6
_PAYS_AT = 4  # times its cost, in replays
_EARNS_AT = 20  # the same, in eager calls
_RECENT_CALLS = 400


@dataclass
class Policy:
    capture: str = "blocking"
    economises: bool = False  # also when it blocks
    answers: set[tuple[str, str]] | None = None  # within `one_batch`: each stage that ran, and its arithmetic
    keeps_backends: bool = False

    @contextlib.contextmanager
    def one_batch(self, keeps_backends: bool) -> Iterator[set[tuple[str, str]]]:
        """With `keeps_backends`, a stage that has run takes no new program from the background until the end."""
        self.answers, self.keeps_backends = set(), keeps_backends
        try:
            yield self.answers
        finally:
            self.answers, self.keeps_backends = None, False

    def note(self, stage: str, arithmetic: str) -> None:
        if self.answers is not None:
            self.answers.add((stage, arithmetic))

    def may_switch(self, stage: str) -> bool:
        return not (self.keeps_backends and (stage, EAGER) in (self.answers or ()))


class Pause:
    """Attempts come ever more seldom, unless the caller changes something."""

    def __init__(self) -> None:
        self.attempts = 0
        self.mode = ""  # the capture mode that it holds for
        self._calls_left = self._steady_calls = 0
        self._mark: int | None = None

    def extend(self, mode: str) -> None:
        self.attempts, self.mode = self.attempts + 1, mode
        self._calls_left = 0 if self.attempts < _FREE_ATTEMPTS else min(2**self.attempts, _LONGEST_PAUSE)
        self._steady_calls, self._mark = 0, None

    def holds(self, mode: str, mark: Callable[[], int]) -> bool:
        """Ask once for each call. `mark` gives a number that changes with the source."""
        if not self._calls_left or mode != self.mode:
            return False
        self._calls_left -= 1
        if self._mark in (None, mark()):
            self._steady_calls += 1
        elif self._steady_calls > _STEADY_CALLS:  # else the caller changes it before every call
            self._calls_left = 0
            return False
        else:
            self._steady_calls = 0
        return True

    def after_call(self, mark: Callable[[], int]) -> None:
        if self._calls_left:
            self._mark = mark()


class Economy:
    """One source's. Where shapes change faster than captures pay, a shape must show that it is here to stay."""

    def __init__(self) -> None:
        self._accounts: deque[Account] = deque(maxlen=_UNPAID_CAPTURES)
        self._callers: deque[int] = deque(maxlen=_RECENT_CALLS)

    def add(self, account: Account) -> None:
        self._accounts.append(account)

    def holds_back(self, caller: int, eager_seconds: float) -> bool:
        """Ask once for each call that has no program. `caller` stands for its key."""
        if len(self._accounts) < _UNPAID_CAPTURES or any(map(_has_paid, self._accounts)):
            return False
        self._callers.append(caller)
        if self._callers.count(caller) >= _RECENT_CALLS // 3:
            self._callers.clear()
            return False
        return eager_seconds < _EARNS_AT * self._accounts[-1].seconds


def _has_paid(account: Account) -> bool:
    return account.replays * account.seconds_a_run >= _PAYS_AT * account.seconds
