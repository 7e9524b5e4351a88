"""A prompt file. A line is a prompt, a JSON object, or flags as in A1111's "prompts from file".

A file that is one JSON document, such as an array of objects, is rewritten with one object on each line.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sdgraph._errors import InputError
from sdgraph.api.fields import check_range
from sdgraph.api.request import LONGEST_PROMPT
from sdgraph.host.text import read_lines

from .changes import NAMES, Changes

_MOST_MEGABYTES = 256
_COUNTS = ("batch_size", "n_iter")
_JSON = re.compile(r"""\{\s*["'“]\w+["'”]\s*:""")  # and not a wildcard, such as {red|blue}
_FLAG_NAMES = "|".join(sorted({*NAMES, *_COUNTS})).replace("_", "[-_]")
_FLAGS = re.compile(rf"^--\w|\s--(?:{_FLAG_NAMES})(?:\s|$)")


class Line(NamedTuple):
    number: int
    changes: Changes
    pictures: int = 1


def clean_lines(path: Path) -> list[str]:
    lines = _json_as_lines([line.strip() for line in read_lines(path, _MOST_MEGABYTES, "prompt file")], path)
    for number, line in enumerate(lines, 1):
        if len(line) > LONGEST_PROMPT:
            raise bad_line(path, number, f"longer than the limit of {LONGEST_PROMPT:,} characters")
    return lines


def _json_as_lines(lines: list[str], path: Path) -> list[str]:
    """Return a line for each entry of a file that is one JSON document, and any other file's lines as they are."""
    first = next(filter(None, lines), "")
    if not first.startswith("[") and first != "{":
        return lines
    try:
        document = json.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        if first in ("[", "{") or _JSON.match(first[1:].lstrip()):
            raise InputError(f"{path} begins as JSON, but isn't: {error}") from None
        return lines  # its first prompt begins with a bracket, as "[red|blue] fox" does
    rewritten = []
    for number, entry in enumerate(document if isinstance(document, list) else [document], 1):
        if not isinstance(entry, (str, dict)):
            raise InputError(f"{path}, entry {number}: it must be a prompt or an object, not {entry!r:.60}")
        line = json.dumps({"prompt": entry} if isinstance(entry, str) else {"prompt": None} | entry, ensure_ascii=False)
        rewritten.append(line.encode(errors="backslashreplace").decode())  # `parse_lines` refuses half a surrogate pair
    return rewritten


def bad_line(name: object, number: int, why: object) -> InputError:
    return InputError(f"{name}, line {number}: {why}")


def parse_lines(lines: Iterable[str], name: object, has_settings: bool = True) -> Iterator[Line]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        if not (has_settings and (_JSON.match(line) or _FLAGS.search(line))):
            yield Line(number, Changes({"prompt": line}))
            continue
        try:
            given = _from_json(line) if _JSON.match(line) else _from_flags(line)
            pictures = _count(given.pop("batch_size", 1), "batch_size") * _count(given.pop("n_iter", 1), "n_iter")
            yield Line(number, Changes.read(given), pictures)
        except InputError as error:
            raise bad_line(name, number, error) from None


def _count(value: Any, name: str) -> int:
    value = int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value) else value
    check_range(name, value, 1, 10_000)
    return value


def _from_json(line: str) -> dict[str, Any]:
    try:
        given = json.loads(line.removesuffix(","))
        json.dumps(given, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise InputError(f"it isn't JSON, with straight double quotes: {getattr(error, 'msg', error)}") from None
    return {key: value for key, value in given.items() if value is not None}


def _from_flags(line: str) -> dict[str, Any]:
    words = shlex.shlex(line.translate({0x201C: '"', 0x201D: '"'}), posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""  # a backslash or # belongs to the prompt
    words.quotes = "\"'" if re.search(r"--[\w-]+\s+'", line) else '"'  # else ' is an apostrophe
    given: dict[str, list[str]] = {}
    name = "prompt"
    try:
        for word in words:
            if re.fullmatch(r"--\w[\w-]*", word):
                given[name := word[2:].replace("-", "_")] = []
            else:
                given.setdefault(name, []).append(word)
    except ValueError:
        raise InputError("a quotation mark isn't closed") from None
    return {name: " ".join(values) if values else True for name, values in given.items()}
