"""What `GraphRunner.wrap` returns."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from .dispatch import Dispatcher

_RETURN_SELF = ("to", "cpu", "cuda", "xpu", "type", "float", "double", "half", "bfloat16", "train", "eval")


class Wrapped:
    """Reading, setting or deleting an attribute reaches the function or module itself."""

    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Dispatcher  # a slot, so that a call goes straight to the dispatcher

    def __init__(self, dispatcher: Dispatcher) -> None:
        object.__setattr__(self, "__call__", dispatcher)

    @property
    def sdgraph_target(self) -> Callable[..., Any]:
        return self.__call__.module.target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.sdgraph_target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.sdgraph_target, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.sdgraph_target, name)


class WrappedAsModule(Wrapped, nn.Module):  # type: ignore[misc]
    """Can take the module's place in its parent. It has no state of its own, so the `state_dict` keys stay the same."""

    def __getattribute__(self, name: str) -> Any:
        if name == "sdgraph_target" or name.startswith("__"):
            return object.__getattribute__(self, name)
        value = getattr(self.sdgraph_target, name)  # the module's class may override any method of nn.Module
        return functools.partial(_returning_wrapper, self, value) if name in _RETURN_SELF else value

    def __repr__(self) -> str:
        return repr(self.sdgraph_target)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self.sdgraph_target],)  # a copy or a pickle is of the module alone


def _returning_wrapper(wrapper: Wrapped, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    return wrapper if result is wrapper.sdgraph_target else result
