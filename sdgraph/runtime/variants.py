"""A module that is given callables as arguments runs different code for each set of them.

So each set has its own `Dispatcher`, the object that holds a module's graphs and answers its calls.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from .arguments import identity_of, is_users_callable

_MOST_VARIANTS = 8
_MOST_WASTED_CAPTURES = 3  # of sets that were captured at first sight, and never came again


class Variants:
    """Keeps the dispatchers of the sets that were most recently used. It holds the callables, so no id recurs."""

    def __init__(self, make_dispatcher: Callable[[list[Any]], Any]) -> None:
        self._make_dispatcher = make_dispatcher
        self._known: OrderedDict[Hashable, tuple[list[Any], Any]] = OrderedDict()
        self._seen_once: set[Hashable] = set()  # the keys of the wasted captures
        self._wasted_and_evicted = 0  # counted apart, since the ids in their keys may recur

    def dispatcher_for(self, callables: list[Any]) -> Any:
        """Return None if the call should run eagerly, because the caller seems to make a new function for each call."""
        key = tuple(map(identity_of, callables))
        is_new = key not in self._known
        _, dispatcher = self._known.pop(key, (None, None))
        if not is_new:
            self._seen_once.discard(key)
        may_waste_more = len(self._seen_once) + self._wasted_and_evicted < _MOST_WASTED_CAPTURES
        if dispatcher is None and (may_waste_more or not is_new):
            dispatcher = self._make_dispatcher(callables)
            self._seen_once |= {key} if is_new else set()
        self._known[key] = callables, dispatcher
        if len(self._known) > _MOST_VARIANTS:
            old_key, (_, oldest) = self._known.popitem(last=False)
            self._wasted_and_evicted += old_key in self._seen_once
            self._seen_once.discard(old_key)
            if oldest:
                oldest.drop_programs()
        return dispatcher

    def drop(self, keeps_library_functions: bool) -> None:
        """Forget the sets, and so free the tensors in their closures. Sets of library functions hold no tensors."""
        self._seen_once, self._wasted_and_evicted = set(), 0
        for key, (callables, dispatcher) in list(self._known.items()):
            if not keeps_library_functions or any(map(is_users_callable, callables)):
                del self._known[key]
                if dispatcher:
                    dispatcher.drop_programs()
