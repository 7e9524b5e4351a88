"""Tells the tracer which submodule is calling an operator, so that a fault can be reported with its module's path."""

import sys
from types import FrameType

from torch import nn

_CALL_OF_A_MODULE = nn.Module._call_impl.__code__


class ModulePaths:
    """It reads Python's stack, since a hook on the modules would change what the traced code can see."""

    def __init__(self) -> None:
        self._paths: dict[int, tuple[nn.Module, str]] = {}  # by id; holding the module keeps its id unique
        self._outer_calls = len(_modules_on_the_stack())  # of the code that has started the trace

    def add_root(self, root: object) -> None:
        for path, module in root.named_modules() if isinstance(root, nn.Module) else ():
            self._paths.setdefault(id(module), (module, path))

    def current(self) -> str:
        """The path of the innermost running module. A traced function's outermost module is named like a root."""
        modules = _modules_on_the_stack()[self._outer_calls :]
        for module in modules:
            if id(module) not in self._paths:
                self.add_root(module)
        return self._paths[id(modules[-1])][1] if modules else ""


def _modules_on_the_stack() -> list[nn.Module]:
    """The outermost comes first."""
    modules = []
    caller: FrameType | None = sys._getframe(1)
    while caller:
        if caller.f_code is _CALL_OF_A_MODULE:
            modules.append(caller.f_locals["self"])
        caller = caller.f_back
    return modules[::-1]
