"""A module that is given callables has one dispatcher for each set of them, since each set is other code."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from .arguments import identity_of, is_users_callable

_MOST_VARIANTS = 8
_MOST_USED_ONCE = 2


class Variants:
    """Keeps the dispatchers of the sets that were most recently used. It holds the callables, so no id recurs."""

    def __init__(self, make_dispatcher: Callable[[list[Any]], Any]) -> None:
        self._make_dispatcher = make_dispatcher
        self._known: OrderedDict[Hashable, tuple[list[Any], Any]] = OrderedDict()
        self._new_in_a_row = 0

    def dispatcher_for(self, callables: list[Any]) -> Any:
        """Return None for a new set if the latest sets were all new, as with a new lambda for each call."""
        key = identity_of(callables)
        self._new_in_a_row = 0 if key in self._known else self._new_in_a_row + 1
        _, dispatcher = self._known.pop(key, (None, None))
        if dispatcher is None and self._new_in_a_row <= _MOST_USED_ONCE:
            dispatcher = self._make_dispatcher(callables)
        self._known[key] = callables, dispatcher
        if len(self._known) > _MOST_VARIANTS and (oldest := self._known.popitem(last=False)[1][1]):
            oldest.drop_programs()
        return dispatcher

    def drop(self, keeps_library_functions: bool) -> None:
        """A user's callable may hold tensors, which must not outlive their owner here."""
        for key, (callables, dispatcher) in list(self._known.items()):
            if not keeps_library_functions or any(map(is_users_callable, callables)):
                del self._known[key]
                if dispatcher:
                    dispatcher.drop_programs()
