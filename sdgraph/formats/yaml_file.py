"""Reads a yaml within stated limits, and gives typed access that names the key at fault."""

from __future__ import annotations

import math
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sdgraph._errors import InputError
from sdgraph.host.text import read_lines

_MOST_MEGABYTES = 1
DEEPEST_NESTING = 32
MOST_VALUES = 20_000
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_REQUIRED: Any = object()


def read_yaml(path: Path) -> Section:
    lines = read_lines(path, _MOST_MEGABYTES, "yaml")
    text = textwrap.dedent("\n".join(lines).replace("\xa0", " "))
    try:
        _check_size(text, path)
        data = OmegaConf.to_container(OmegaConf.create(text), resolve=False)
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, AssertionError, TypeError) as error:
        raise InputError(f"{path} is not a valid yaml: {' '.join(str(error).split())[:200]}") from error
    return Section(data, str(path), "", data)


def _check_size(text: str, path: Path) -> None:
    """Count values as aliases would expand them, before anything is built."""
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
            sizes[event.anchor] = MOST_VALUES  # an alias inside its own anchor would expand forever
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > DEEPEST_NESTING or count > MOST_VALUES:
            raise InputError(f"{path} passes the limits for a yaml: {DEEPEST_NESTING} levels, {MOST_VALUES:,} values")


class Section:
    """One mapping in a yaml file. `where` is its dotted path, for error messages."""

    def __init__(self, data: Any, file: str, where: str, root: Any) -> None:
        self.file, self._where, self._root = file, where, root
        if not isinstance(data, dict):
            raise InputError(f"{file}: {where.rstrip('.') or 'the file'} must hold keys and values")
        self._data = data

    def __contains__(self, key: str) -> bool:
        return self._data.get(key) is not None

    def invalid(self, key: str, wanted: str) -> InputError:
        return InputError(f"{self.file}: {self._where}{key} must be {wanted}, not {str(self._data.get(key))[:60]!r}")

    def value(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise InputError(f"{self.file} has no {self._where}{key}; pass the model's inference yaml")
            return default
        value = self._data[key]
        # Plain ${a.b} references only: OmegaConf's resolvers would read the environment.
        if isinstance(value, str) and (match := _REFERENCE.fullmatch(value)):
            value = self._root
            for part in match[1].split("."):
                value = value.get(part) if isinstance(value, dict) else None
        return value

    def section(self, key: str, optional: bool = False) -> Section:
        return Section(self.value(key, {} if optional else _REQUIRED), self.file, f"{self._where}{key}.", self._root)

    def sections(self, key: str) -> list[Section]:
        if not isinstance(items := self.value(key), list):
            raise self.invalid(key, "a list")
        return [Section(item, self.file, f"{self._where}{key}.{i}.", self._root) for i, item in enumerate(items)]

    def target(self) -> str:
        """Return the class name in `target:`, without its module.

        It is only compared with known names, never imported.
        """
        return str(self.value("target")).strip().rpartition(".")[2]

    def flag(self, key: str, default: bool) -> bool:
        word = str(self.value(key, default)).strip().lower()
        if word not in ("true", "false", "yes", "no", "on", "off", "1", "0"):
            raise self.invalid(key, "true or false")
        return word in ("true", "yes", "on", "1")

    def number(self, key: str, default: Any = _REQUIRED, below: float = math.inf) -> float:
        number = _as_float(self.value(key, default))
        if not 0 < number < below:
            raise self.invalid(key, "a number above 0" + (f" and below {below:g}" if below < math.inf else ""))
        return number

    def integer(self, key: str, default: Any = _REQUIRED, low: int = 1, high: int = 1 << 16) -> int:
        return self._integer(key, self.value(key, default), low, high)

    def integers(
        self, key: str, default: Any = _REQUIRED, low: int = 1, high: int = 1 << 16, each: int = 1
    ) -> list[int]:
        """Read a list of integers. A single number is repeated `each` times."""
        value = self.value(key, default)
        return [self._integer(key, item, low, high) for item in (value if isinstance(value, list) else [value] * each)]

    def _integer(self, key: str, value: Any, low: int, high: int) -> int:
        number = _as_float(value)
        if not (low <= number <= high and number.is_integer()):
            raise self.invalid(key, f"an integer from {low} to {high}")
        return int(number)


def _as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
