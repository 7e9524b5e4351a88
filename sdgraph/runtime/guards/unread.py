"""Stands in for an item of an options dict that a module is not known to read, and notices if it does read it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NoReturn


class OptionReadError(Exception):
    """A clone of the module has used options that were left out of the call's signature."""

    def __init__(self, paths: list[str]) -> None:
        super().__init__(f"it reads the option {paths[0]}, which its next signature will include")
        self.paths = paths


class _Reads(threading.local):
    paths: list[str] | None = None


_reads = _Reads()


class Unread:
    """Code may move this object from one container to another. Any other use of it raises OptionReadError."""

    __slots__ = ("path",)

    def __init__(self, path: str) -> None:
        self.path = path  # the keys that lead to the option, such as "['patches']['attn1']"

    def __getattribute__(self, name: str) -> NoReturn:  # `isinstance` comes here too, for `__class__`
        report_read(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        report_read(*_unread_in([args, list((kwargs or {}).values())]))


def report_read(*options: Unread) -> NoReturn:
    paths = [object.__getattribute__(option, "path") for option in options]
    if _reads.paths is not None:
        _reads.paths += paths
    raise OptionReadError(paths)


@contextlib.contextmanager
def noticing_reads() -> Iterator[None]:
    """Raise OptionReadError at the end if an option was read, even if the module's code has caught that error."""
    outer, _reads.paths = _reads.paths, (paths := list[str]())
    try:
        yield
    except Exception:
        if not paths:
            raise
    finally:
        _reads.paths = outer
    if paths:
        raise OptionReadError(paths)


def _unread_in(value: Any) -> list[Unread]:
    if type(value) in (list, tuple):
        return [option for item in value for option in _unread_in(item)]
    return [value] if type(value) is Unread else []


# Python looks these methods up on the class, without calling `__getattribute__`.
_UNARY = "bool int float index hash repr str format len iter reversed next neg abs invert round enter exit call"
_COMPARISONS = "eq ne lt le gt ge contains getitem setitem delitem"
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
for _name in (*_UNARY.split(), *_COMPARISONS.split(), *_BINARY, *(f"r{name}" for name in _BINARY)):
    setattr(Unread, f"__{_name}__", lambda self, *args, **kwargs: report_read(self))
