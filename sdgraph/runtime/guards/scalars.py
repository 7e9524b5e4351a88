"""Makes Python floats inputs of a graph, so that a new LoRA strength needs no new graph.

During a trace, a SymbolicFloat stands in for each float. Arithmetic on it builds an expression, which the host
evaluates on every call. Anything else that the code learns about the float, such as that it isn't 0, becomes a guard.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

Expression = Sequence[Any]  # ("number", index), ("constant", value), or an operator's name and its operands

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def evaluate(expression: Expression, scalars: Sequence[Any]) -> Any:
    name, *operands = expression
    if name in ("number", "constant"):
        return scalars[operands[0]] if name == "number" else operands[0]
    if name not in (*_ARITHMETIC, *_COMPARISONS, "kind"):
        raise ValueError(f"unknown operator {name}")
    values = [evaluate(operand, scalars) for operand in operands]
    return type(values[0]).__name__ if name == "kind" else getattr(operator, name)(*values)


@dataclass
class ScalarUse:
    """What one trace did with the scalars."""

    guards: list[tuple[Expression, str]] = field(default_factory=list)  # each with the repr that it must evaluate to
    inputs: list[Expression] = field(default_factory=list)  # the graph's last input holds their values
    writes: list[tuple[int, Expression]] = field(default_factory=list)  # float attributes' indices and new values

    def broken_guard(self, scalars: Sequence[Any]) -> Expression | None:
        for expression, wanted in self.guards:
            try:
                if repr(evaluate(expression, scalars)) != wanted:
                    return expression
            except ArithmeticError:
                return expression
        return None


def indices_in(expression: Expression) -> list[int]:
    if expression[0] in ("number", "constant"):
        return [expression[1]] if expression[0] == "number" else []
    return [index for operand in expression[1:] for index in indices_in(operand)]


class SymbolicFloat:
    """It doesn't subclass float, or C functions could read it without a guard. `isinstance` still takes it for one."""

    __slots__ = ("_value", "expression", "_use")

    def __init__(self, value: Any, expression: Expression, use: ScalarUse) -> None:
        self._value, self.expression, self._use = value, expression, use

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def pinned(self) -> Any:
        """Return the real value, and add a guard that it stays the same."""
        self._use.guards.append((self.expression, repr(self._value)))
        return self._value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pinned(), name) if hasattr(self._value, name) else object.__getattribute__(self, name)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return _combine("mul", self, -1)

    def __deepcopy__(self, memo: object = None) -> SymbolicFloat:
        return self

    __copy__ = __deepcopy__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented  # with this method torch accepts the class as an argument; `ScalarMode` does the rest


def real_value(value: Any) -> Any:
    return value.pinned() if type(value) is SymbolicFloat else value


def expression_of(value: Any) -> Expression:
    return value.expression if type(value) is SymbolicFloat else ("constant", value)


def _combine(name: str, *operands: Any) -> Any:
    if not all(type(operand) in (SymbolicFloat, int, float, bool) for operand in operands):
        if any(hasattr(operand, "__torch_function__") and type(operand) is not SymbolicFloat for operand in operands):
            return NotImplemented  # the tensor's own method takes over
        return getattr(operator, name)(*map(real_value, operands))
    value = getattr(operator, name)(*(part._value if type(part) is SymbolicFloat else part for part in operands))
    use = next(part._use for part in operands if type(part) is SymbolicFloat)
    result = SymbolicFloat(value, (name, *map(expression_of, operands)), use)
    return result.pinned() if name in _COMPARISONS else result


def _method(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda self, other: _combine(name, other, self) if is_reflected else _combine(name, self, other)


def _pinning(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.pinned(), name)(*map(real_value, others))


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(SymbolicFloat, f"__{_name}__", _method(_name))
for _name in _ARITHMETIC:
    setattr(SymbolicFloat, f"__r{_name}__", _method(_name, is_reflected=True))
for _name in "float int index hash repr str format round abs floor ceil trunc floordiv rfloordiv mod rmod".split():  # noqa: SIM905
    setattr(SymbolicFloat, f"__{_name}__", _pinning(f"__{_name}__"))
